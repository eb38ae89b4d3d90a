"""A server's private folder of adapters, which outlasts its front and its replicas."""

import os
import secrets
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, TypeAdapter

from launcher.adapters.record import replace_file
from launcher.process.children import Child, python_module
from shard.types import AdapterFiles, SetupError

CHECK_SECONDS = 300.0  # a pattern in an adapter's config can take for ever
_POLL_SECONDS = 0.02


class Version(NamedTuple):
    """One adapter's files, which never change. A name stands for one version after another."""

    name: str
    files: AdapterFiles  # their name is this version's alone
    src: str = ""  # as its client or --lora-adapters gave it
    sha256: str = ""  # empty for one of --lora-adapters


class Setup(BaseModel):
    record: str
    room: int
    at_start: list[Version]


class Verdict(BaseModel):
    """Of the process that checks an adapter."""

    sha256: str = ""
    refusal: tuple[str, str] | None = None  # its cause and its fix
    is_absent: bool = False


class NoAdapterError(SetupError):
    """The root has none at that path."""


class Copy(NamedTuple):
    """Where the parts of one version lie."""

    folder: Path

    @property
    def files(self) -> Path:
        return self.folder / "files"

    @property
    def tokenizer(self) -> Path:
        return self.folder / "tokenizer"

    @property
    def verdict(self) -> Path:
        return self.folder / "verdict.json"


_VERSIONS = TypeAdapter(list[Version])


class Store:
    """Every method blocks."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.setup_file, self.model_file = self.folder / "setup.json", self.folder / "model.pickle"
        self._served_file, self._copies = self.folder / "served.json", self.folder / "copies"

    def setup(self) -> Setup:
        return Setup.model_validate_json(self.setup_file.read_bytes())

    def served(self) -> list[Version] | None:
        """As the last front left them. None for the first."""
        return _VERSIONS.validate_json(self._served_file.read_bytes()) if self._served_file.exists() else None

    def note_served(self, versions: Iterable[Version]) -> None:
        replace_file(self._served_file, _VERSIONS.dump_json(list(versions)))

    def take_in(self, name: str, src: str) -> Version:
        """Copies and checks an adapter in a process of its own, so that no stream waits for that."""
        copy = Copy(self._copies / secrets.token_hex(8))
        copy.folder.mkdir(parents=True)
        # What it converts would otherwise pile up in the cache. A client must not make us call the hub.
        scratch = copy.folder / "cache"
        env = {**os.environ, "NEURON_SHARD_CACHE": str(scratch), "HF_HUB_OFFLINE": "1"}
        argv = python_module("launcher.adapters.check", str(self.folder), str(copy.folder), name, src)
        deadline = time.monotonic() + CHECK_SECONDS
        with Child("adapter check", argv, env) as child:
            while child.running:
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"Reading and checking it took over {CHECK_SECONDS:g} s",
                        "check the storage of --adapter-root, and the patterns in its adapter_config.json.",
                    )
                time.sleep(_POLL_SECONDS)
            if child.wait():
                raise child.failure()
        shutil.rmtree(scratch, ignore_errors=True)
        verdict = Verdict.model_validate_json(copy.verdict.read_bytes())
        if verdict.refusal:
            cause, fix = (text.replace(str(copy.files), src) for text in verdict.refusal)
            raise (NoAdapterError if verdict.is_absent else SetupError)(cause, fix)
        tokenizer_dir = str(copy.tokenizer) if copy.tokenizer.exists() else ""
        # No name in --lora-adapters has an @.
        files = AdapterFiles(f"{name}@{copy.folder.name}", str(copy.files), tokenizer_dir)
        return Version(name, files, src, verdict.sha256)

    def keep_only(self, versions: Iterable[Version]) -> None:
        kept = {Path(each.files.folder).parent for each in versions}
        for folder in set(self._copies.glob("*")) - kept:
            shutil.rmtree(folder, ignore_errors=True)
