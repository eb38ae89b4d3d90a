"""The order in which requests waste the least work."""

import json
from collections.abc import Mapping

_TEXT_KEYS = ("tools", "system", "instructions", "messages", "prompt", "inputs", "input")


def sort_key(path: str, body: Mapping[str, object]) -> tuple[str, str]:
    """Puts prompts that start alike together, so that a prefix is still cached when the next one needs it."""
    return path, json.dumps([body.get("model"), *map(body.get, _TEXT_KEYS)], default=str)
