"""Where a model's files are: a local folder, or a hub repository that is fetched as files are needed."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shard.checkpoint.hub import HubAccess, Snapshot, open_snapshot
from shard.system.files import read_json
from shard.types import SetupError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    folder: Path
    snapshot: Snapshot | None = field(default=None, repr=False)  # None: every file is already here

    @classmethod
    def open(cls, model_id: str, revision: str | None, access: HubAccess) -> "Source":
        path = Path(os.path.expanduser(model_id))
        if os.path.isdir(path):
            return cls(model_id, path.resolve())
        if os.path.isfile(path):
            if path.name == "config.json":
                return cls(str(path.parent), path.parent.resolve())
            fix = "unpack it and pass the folder." if path.name.endswith(_ARCHIVES) else "pass its folder."
            raise SetupError(f"{model_id} is a file, and a model is a folder with a config.json", fix)
        if "://" in model_id:
            raise SetupError(
                f"{model_id} is a URL", "pass a hub id such as owner/name, or copy the model to a folder."
            )
        if not _HUB_ID.fullmatch(model_id):
            raise SetupError(
                f"There is no folder {model_id}, and that is not a hub id",
                "check the path, and in a container that the folder is mounted.",
            )
        snapshot = open_snapshot(model_id, revision, access)
        return cls(model_id, snapshot.folder, snapshot)

    @property
    def sha(self) -> str | None:
        return self.snapshot.sha if self.snapshot else None

    def inside(self, subfolder: str) -> "Source":
        return replace(self, name=f"{self.name.rstrip('/')}/{subfolder}", folder=self.folder / subfolder)

    def names(self) -> list[str]:
        """The files and folders directly inside, hidden ones left out."""
        if self.snapshot:
            paths = (self.snapshot.folder / name for name in self.snapshot.files)
            inside = (path.relative_to(self.folder) for path in paths if self.folder in path.parents)
            found = {path.parts[0] for path in inside}
        else:
            try:
                found = set(os.listdir(self.folder)) if os.path.isdir(self.folder) else set()
            except OSError as error:
                raise SetupError(f"Cannot list {self.folder}: {error.strerror}", "check its mode.") from error
        return sorted(name for name in found if not name.startswith("."))

    def has(self, name: str) -> bool:
        if self.snapshot:
            return self.in_repository(name) in self.snapshot.files
        return os.path.lexists(self.folder / name) and not os.path.isdir(self.folder / name)

    def is_fetched(self, names: Iterable[str]) -> bool:
        return self.snapshot is None or all((self.folder / name).exists() for name in names)

    def fetch(self, names: Iterable[str]) -> list[Path]:
        """Local paths for the files, downloading those that are not here yet."""
        names = list(names)
        if self.snapshot:
            self.snapshot.download([self.in_repository(name) for name in names])
        return [self.folder / name for name in names]

    def path(self, name: str) -> Path:
        return self.fetch([name])[0]

    def code(self) -> list[Path]:
        return self.fetch(name for name in self.names() if name.endswith(".py"))

    def json(self, name: str) -> dict[str, Any]:
        """The file's content; empty where there is no such file."""
        return read_json(self.path(name)) if self.has(name) else {}

    def in_repository(self, name: str) -> str:
        assert self.snapshot is not None
        return (self.folder / name).relative_to(self.snapshot.folder).as_posix()
