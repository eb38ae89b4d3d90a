"""What was loaded and unloaded, kept for the server's next start."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from shard.system.files import read_optional_json
from shard.types import SetupError


class Change(BaseModel, extra="forbid"):
    """The last change to one name."""

    src: str | None = None  # as its client gave it. None: an adapter of --lora-adapters was unloaded
    sha256: str = ""  # of its files
    overrides: str | None = None  # the entry of that name in --lora-adapters, at the time


_CHANGES = TypeAdapter(dict[str, Change])


class Record:
    """Servers may share one. Each writes only the names that it changes."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def check(self) -> None:
        with self._locked():
            self._write(self.read())

    def read(self) -> dict[str, Change]:
        fix = "delete it to start with only --lora-adapters, or name another file with --adapter-record."
        try:
            return _CHANGES.validate_python(read_optional_json(self.path))
        except (ValidationError, SetupError) as error:
            raise SetupError(f"{self.path} cannot be read as a record of adapters", fix) from error

    def note(self, name: str, change: Change | None) -> None:
        """None forgets the name."""
        with self._locked():
            others = {other: each for other, each in self.read().items() if other != name}
            self._write(others | {name: change} if change else others)

    def _write(self, changes: dict[str, Change]) -> None:
        replace_file(self.path, _CHANGES.dump_json(changes, indent=2))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(f"{self.path}.lock", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise SetupError(
                f"The record of adapters cannot be written to {self.path}: {error.strerror}",
                "free some space there, or name another file with --adapter-record.",
            ) from error


def replace_file(path: Path, content: bytes) -> None:
    """A reader finds the old content or the new, also after a power cut."""
    draft = path.with_name(f"{path.name}.partial")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
