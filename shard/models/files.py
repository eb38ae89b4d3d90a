"""Reading a model's small text files, however they were saved."""

import json
from pathlib import Path
from typing import Any

from shard.types import SetupError


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from a file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}", "check the path and its mode.") from error
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}", "mend it or download it again.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} does not hold a JSON object", "download it again.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
