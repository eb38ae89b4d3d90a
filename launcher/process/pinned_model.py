"""The files that a shard loads, kept as the server started with them for children that start again."""

import fcntl
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from launcher.process.private_folder import MAKE_ROOM
from shard.artifact.integrity import SEAL
from shard.artifact.manifest import MANIFEST, Manifest
from shard.checkpoint.adapter import adapter_files
from shard.checkpoint.sentence_files import flat_name
from shard.config import ShardConfig
from shard.replicas.held_files import HASHED_AT_ONCE, HeldFile, sha256_of, stamp
from shard.system.files import some
from shard.types import SetupError

_LARGE = (".safetensors", ".neff")
_OF_A_MODULE = flat_name("/model.safetensors")  # such as a dense layer's, which the front looks for too
_LOWEST_DESCRIPTOR = 10  # the shell that starts a child uses lower ones


class PinnedModel:
    """Make it before the first load, and `confirm` it after the last. `config` then names its folders.

    Small files and adapters are copied. Weights and graphs are only held open, which outlasts deleting or
    replacing them, and hashed, which shows an overwrite. Unless `reloads`, it has just what HTTP needs.
    """

    def __init__(self, config: ShardConfig, folder: Path, reloads: bool) -> None:
        self.held: list[HeldFile] = []
        self._folder, self._reloads = folder, reloads
        self._stamps = Stamps(config)
        self._opened: list[tuple[int, str]] = []
        try:
            self.config = self._pin(config)
        except OSError as error:
            self._close()
            raise SetupError(f"Cannot keep the model's files in {folder}: {error}", MAKE_ROOM) from error
        self._pool = ThreadPoolExecutor(HASHED_AT_ONCE)  # beside the first load, which reads the same pages
        self._digests: list[Future[str]] = [self._pool.submit(sha256_of, each) for each, _ in self._opened]

    def __enter__(self) -> "PinnedModel":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._close()  # a hash that is still running fails at its next read

    def confirm(self) -> None:
        """Raises SetupError unless what was loaded is what is pinned."""
        digests = [each.result() for each in self._digests]
        self._stamps.check()
        self.held = [HeldFile(*file, digest) for file, digest in zip(self._opened, digests, strict=True)]

    def _pin(self, config: ShardConfig) -> ShardConfig:
        # transformers files a model's own code under its folder's name, in a cache that servers share.
        model_dir = self._mirror(config.model_dir, f"model-{self._folder.name}")
        tokenizers = tuple(
            (name, self._mirror(source, f"tokenizer-{number}"))
            for number, (name, source) in enumerate(config.adapter_tokenizers)
        )
        config = replace(config, model_dir=model_dir, adapter_tokenizers=tokenizers)
        if not (self._reloads or config.adapter_root):  # a change of adapters that fails loads one again
            return config
        adapters = tuple(
            (name, str(self._copy(adapter_files(source), f"adapter-{number}")))
            for number, (name, source) in enumerate(config.lora_adapters)
        )
        if not self._reloads:
            return replace(config, lora_adapters=adapters)
        compiled_dir = config.compiled_dir and self._mirror(config.compiled_dir, "compiled")
        return replace(config, lora_adapters=adapters, compiled_dir=compiled_dir)

    def _mirror(self, source: str, name: str) -> str:
        paths = files_in(source)
        large = [path for path in paths if path.suffix in _LARGE and not path.name.endswith(_OF_A_MODULE)]
        target = self._copy([path for path in paths if path not in large], name)
        for path in large if self._reloads else ():
            (target / path.name).symlink_to(f"/dev/fd/{self._hold(path)}")
        return str(target)

    def _copy(self, paths: list[Path], name: str) -> Path:
        (target := self._folder / name).mkdir(0o700)
        for path in paths:
            (target / path.name).touch(0o600)
            shutil.copyfile(path, target / path.name)
        return target

    def _hold(self, path: Path) -> int:
        with path.open("rb") as file:
            descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR)
        self._opened.append((descriptor, os.path.realpath(path)))
        return descriptor

    def _close(self) -> None:
        for descriptor, _ in self._opened:
            os.close(descriptor)


def files_in(folder: str) -> list[Path]:
    """Those that a loader may read. A user's artifact can hold others, such as a log."""
    root = Path(folder)
    if (root / SEAL).exists():
        listed = Manifest.read(root / MANIFEST).files
        return [root / name for name in (MANIFEST, *listed) if "/" not in name]
    return sorted(path for path in root.glob("[!.]*") if not path.is_dir())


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
