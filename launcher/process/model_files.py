"""The files that a shard loads, and whether they stay the same while it does."""

import os
from pathlib import Path

from shard.artifact.integrity import SEAL
from shard.artifact.manifest import MANIFEST, Manifest
from shard.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from shard.config import ShardConfig
from shard.files import some
from shard.replicas.held_files import stamp
from shard.types import SetupError


def files_in(folder: str) -> list[Path]:
    """Those that a loader may read. A user's artifact can hold others, such as a log."""
    root = Path(folder)
    if (root / SEAL).exists():
        listed = Manifest.read(root / MANIFEST).files
        return [root / name for name in (MANIFEST, *listed) if "/" not in name]
    return sorted(path for path in root.glob("[!.]*") if not path.is_dir())


def adapter_files(folder: str) -> list[Path]:
    return [Path(folder, name) for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if Path(folder, name).exists()]


class Stamps:
    """Made before the first load, and checked after the last."""

    def __init__(self, config: ShardConfig) -> None:
        self._config = config
        self._first = self._take()

    def check(self) -> None:
        """Otherwise two replicas could hold different models, or one shard half of each."""
        if changed := {name for name, _ in self._first ^ self._take()}:
            raise SetupError(
                f"{some(sorted(changed))} changed while the model was loading, so it may be a mix of two",
                "start the server again once the files are written.",
            )

    def _take(self) -> set[tuple[str, object]]:
        config = self._config
        folders = [config.model_dir, config.compiled_dir, *(each for _, each in config.adapter_tokenizers)]
        paths = [path for folder in filter(None, folders) for path in files_in(folder)]
        paths += [path for _, folder in config.lora_adapters for path in adapter_files(folder)]
        return {(os.path.realpath(path), stamp(path)) for path in paths if path.exists()}
