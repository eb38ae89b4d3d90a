"""The folder that an export fills. It loads only once it is whole, and loses no file that is not ours."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shard.artifact.integrity import COMPILED, UNFINISHED
from shard.artifact.manifest import FileRecord
from shard.artifact.readers import OWNER
from shard.system.files import some
from shard.types import SetupError

_DRAFT = f"{UNFINISHED}.part"  # the one file that is being written


class Output:
    """The marker lists each file before it takes its name, so what a killed export wrote is known."""

    def __init__(self, folder: Path, marker: BinaryIO) -> None:
        self.folder, self._marker = folder, marker
        self.readers = OWNER

    def copy(self, source: Path, name: str) -> FileRecord:
        """A real copy: with a link, changing the artifact would change the checkpoint."""
        draft, path, digest = self.folder / _DRAFT, self.folder / name, hashlib.sha256()
        with source.open("rb") as reader, open(draft, "xb", opener=_privately) as writer:
            while block := reader.read(1 << 22):
                digest.update(block)
                writer.write(block)
            _sync(writer)
        self.readers.admit(draft)
        self._marker.write(_line(name, draft))
        _sync(self._marker)
        if not path.parent.exists():
            path.parent.mkdir(OWNER.folder_mode)
            self.readers.admit(path.parent)
        if os.path.lexists(path):
            raise _not_vacant(self.folder, [name])
        draft.rename(path)
        return FileRecord(path.stat().st_size, digest.hexdigest())

    def survey(self) -> tuple[list[str], list[str]]:
        """The files that are as an export left them, and all the others."""
        self._marker.seek(0)
        listed = set(self._marker.readlines())
        names = set(os.listdir(self.folder)) - {UNFINISHED, "lost+found"}
        if (compiled := self.folder / COMPILED).is_dir() and not compiled.is_symlink():
            names = names - {COMPILED} | {f"{COMPILED}/{name}" for name in os.listdir(compiled)}
        ours = {name for name in names if name == _DRAFT or _line(name, self.folder / name) in listed}
        return sorted(ours), sorted(names - ours)

    def clear(self) -> None:
        for name in self.survey()[0]:
            (self.folder / name).unlink()
        with contextlib.suppress(OSError):  # it is absent, or holds someone's file
            (self.folder / COMPILED).rmdir()
        self._marker.truncate(0)


@contextlib.contextmanager
def whole_or_absent(output: Path) -> Iterator[Output]:
    """A folder to fill, marked so that nothing loads it until the block has ended well."""
    # One that exists may be a mount point, which cannot be renamed over, so it is filled in place.
    in_place = output.exists()
    folder = output if in_place else output.with_name(f".{output.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir(OWNER.folder_mode)
        with _claim(folder, output) as made:
            try:
                yield made
                if not in_place:
                    made.readers.admit(folder)
                    folder.rename(output)
            except BaseException:
                # What cannot be removed must not hide the real cause. NFS keeps a file that is still open.
                with contextlib.suppress(OSError):
                    made.clear()
                    (folder / UNFINISHED).unlink()
                    if not in_place:
                        folder.rmdir()
                raise
            (output / UNFINISHED).unlink()
    except OSError as error:
        raise SetupError(
            f"Cannot write {output}: {error}", "choose another --output, or free some space."
        ) from error


@contextlib.contextmanager
def _claim(folder: Path, output: Path) -> Iterator[Output]:
    """The folder, locked and empty. One that holds another's file is left as it is."""
    names = sorted(set(os.listdir(folder)) - {"lost+found"})
    if names and UNFINISHED not in names:
        raise _not_vacant(folder, names)
    with open(folder / UNFINISHED, "a+b", opener=_privately) as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # An export that has ended since we opened its marker has removed it, and its files are final.
            is_free = os.path.samestat(os.fstat(marker.fileno()), (folder / UNFINISHED).stat())
        except (BlockingIOError, FileNotFoundError):
            is_free = False
        if not is_free:
            raise SetupError(f"Another export is writing {output}", "wait for it.")
        made = Output(folder, marker)
        if others := made.survey()[1]:
            if not names:
                (folder / UNFINISHED).unlink()
            raise _not_vacant(folder, others)
        made.clear()
        yield made


def _not_vacant(folder: Path, names: list[str]) -> SetupError:
    return SetupError(
        f"{folder} is not empty ({some(names)}), and export overwrites nothing",
        "choose another --output, or move those files away.",
    )


def _line(name: str, path: Path) -> bytes:
    """A file that someone saves under one of our names has another time."""
    status = path.lstat()
    return f"{json.dumps([name, status.st_size, status.st_mtime_ns])}\n".encode()


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, OWNER.file_mode)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
