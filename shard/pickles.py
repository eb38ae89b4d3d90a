"""Reads weights that torch pickled, without running any code that they hold."""

from pathlib import Path
from typing import Any

import torch

from shard.files import read_bytes
from shard.types import SetupError


def load_pickle(path: Path) -> Any:
    is_zip = read_bytes(path, 2) == b"PK"
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:
        if not is_zip and "zipfile" in str(error):
            raise SetupError(
                f"{path} has the format from before torch 1.6, which torch {torch.__version__} "
                "does not load weights-only",
                "use a revision that has safetensors, or install torch 2.7, which loads it.",
            ) from error
        raise SetupError(
            f"{path} is truncated or damaged, or holds more than weights "
            f"({' '.join(str(error).split())[:200] or type(error).__name__})",
            "download or copy it again.",
        ) from error
