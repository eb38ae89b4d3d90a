"""Who may read a copy: nobody who cannot read every file that it was made from."""

import contextlib
import os
import stat
import struct
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_ACL = "system.posix_acl_access"
_READ, _ENTER = 0o4, 0o1


@dataclass(frozen=True)
class Readers:
    file_mode: int
    folder_mode: int
    group: int | None = None  # the one group that the modes are meant for, where they shut others out

    @classmethod
    def of(cls, sources: Iterable[Path], destination: Path) -> "Readers":
        """For a copy at `destination`. As with `cp`, the umask applies too."""
        # A folder that holds the copy as well guards it as it guards the source.
        shared = {destination.resolve(), *destination.resolve().parents}
        files = {path for source in sources for path in (source.absolute(), source.resolve())}
        needs = {folder: _ENTER for file in files for folder in file.parents if folder not in shared}
        needs |= dict.fromkeys(files, _READ)

        file_mode, folder_mode = 0o666 & ~_umask(), 0o777 & ~_umask()
        for file in files:
            file_mode &= file.stat().st_mode
            if file.parent not in shared:
                folder_mode &= file.parent.stat().st_mode

        groups = {_group_let_in(path, need) for path, need in needs.items() if not _lets_all_in(path, need)}
        group = next(iter(groups)) if len(groups) == 1 else None
        # Only the owner may write: the copy's group need not be the one that may write the source.
        allowed = 0o755 if not groups else 0o700 if group is None else 0o750
        if not file_mode & allowed & 0o044:
            allowed, group = 0o700, None
        return cls(file_mode & allowed | 0o400, folder_mode & allowed | 0o700, group)

    @property
    def is_everyone(self) -> bool:
        return bool(self.file_mode & stat.S_IROTH and self.folder_mode & stat.S_IXOTH)

    def admit(self, path: Path) -> None:
        """Open to them a file or folder of ours that was made private."""
        mode = self.folder_mode | path.stat().st_mode & stat.S_ISGID if path.is_dir() else self.file_mode
        # A group that we are not in, or a file system without modes, leaves it as it was made.
        with contextlib.suppress(OSError):
            if self.group is not None:
                os.chown(path, -1, self.group)
                if _acl(path):  # from the folder above; the group's bits would let in all whom it names
                    os.removexattr(path, _ACL)
            path.chmod(mode)


OWNER = Readers(0o600, 0o700)


def _lets_all_in(path: Path, need: int) -> bool:
    mode = path.stat().st_mode
    return all(rights & need for rights in (mode, mode >> 3, *_acl(path)))


def _group_let_in(path: Path, need: int) -> int | None:
    """With an access list, the group's bits are only a bound on those whom it names."""
    status = path.stat()
    return status.st_gid if status.st_mode >> 3 & need and not _acl(path) else None


def _acl(path: Path) -> list[int]:
    """The rights of each entry in the path's access list."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return [rights for _, rights, _ in struct.iter_unpack("<HHI", os.getxattr(path, _ACL)[4:])]
    return []


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask
