"""Where a model's files are: a local folder, or a hub repository or S3 prefix that is fetched as needed."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shard.checkpoint.hub import HubAccess, Snapshot, open_snapshot
from shard.checkpoint.s3 import Prefix, is_s3, open_prefix
from shard.system.files import ARCHIVES, read_json
from shard.types import SetupError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    folder: Path
    snapshot: Snapshot | Prefix | None = field(default=None, repr=False)  # None: every file is already here

    @classmethod
    def open(cls, model_id: str, revision: str | None, access: HubAccess) -> "Source":
        if is_s3(model_id):
            if revision not in (None, "main"):
                raise SetupError(
                    f"S3 has no revisions, and {revision!r:.200} was asked for",
                    "leave the revision out, and name the prefix that holds that version.",
                )
            prefix = open_prefix(model_id)
            return cls(prefix.bucket.url(prefix.prefix).rstrip("/"), prefix.folder, prefix)
        path = Path(os.path.expanduser(model_id))
        if os.path.isdir(path):
            return cls(model_id, path.resolve())
        if os.path.isfile(path):
            if path.name == "config.json":
                return cls(str(path.parent), path.parent.resolve())
            fix = "unpack it and pass the folder." if path.name.endswith(ARCHIVES) else "pass its folder."
            raise SetupError(f"{model_id} is a file, and a model is a folder with a config.json", fix)
        if "://" in model_id:
            raise SetupError(
                f"{model_id} is a URL",
                "pass a hub id such as owner/name or an s3:// prefix, or copy the model to a folder.",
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

    @property
    def on_hub(self) -> Snapshot | None:
        return self.snapshot if isinstance(self.snapshot, Snapshot) else None

    def inside(self, subfolder: str) -> "Source":
        return replace(self, name=f"{self.name.rstrip('/')}/{subfolder}", folder=self.folder / subfolder)

    def names(self) -> list[str]:
        """The files and folders directly inside, hidden ones left out."""
        if self.snapshot:
            start = "".join(f"{part}/" for part in self.folder.relative_to(self.snapshot.folder).parts)
            inside = (name for name in self.snapshot.files if name.startswith(start))
            found = {name.removeprefix(start).partition("/")[0] for name in inside}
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
        return self.snapshot is None or all(map(self.snapshot.holds, map(self.in_repository, names)))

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
