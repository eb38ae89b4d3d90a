"""Copies an adapter out of --adapter-root. Everything after that reads only the copy.

Each part of a path is opened from the folder before it, and the kernel follows no link. So nothing outside
the root is opened or even looked at, whatever is swapped meanwhile.
"""

import errno
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path, PurePosixPath

from launcher.adapters.store import NoAdapterError
from shard.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from shard.checkpoint.opening import GENERATION_CONFIG
from shard.checkpoint.tokenizer import MORE_TEMPLATES, TOKENIZER_NAMES
from shard.system.files import size
from shard.types import SetupError

MAX_SMALL_FILE_BYTES = 64 << 20  # the largest tokenizer.json of a published model has about half
MAX_TEMPLATES = 32
_MOST_LINKS = 40  # as Linux has it
_BLOCK_BYTES = 1 << 20
_COPY_IN = "copy the adapter into --adapter-root, with its links resolved (cp -rL)."
# A named pipe would block the opening.
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

Trail = list[int]  # the descriptors of the root, and of each part of a path from there


def copy_adapter(root: str, path: str, target: Path, most_weight_bytes: int) -> None:
    """The files that we read of the adapter at `path`, which is absolute or starts from the root."""
    with ExitStack() as descriptors:
        try:
            files = _open_files(_Walker(root, descriptors), path)
        except OSError as error:
            raise SetupError(f"It cannot be read: {error.strerror}", "check its files and links.") from error
        before = {name: os.fstat(file) for name, file in files.items()}
        for name, status in before.items():
            _check(name, status, most_weight_bytes if name in ADAPTER_WEIGHTS else MAX_SMALL_FILE_BYTES)
        for name, file in files.items():
            _copy(file, before[name].st_size, target / name)
        for name, file in files.items():
            if _stamp(os.fstat(file)) != _stamp(before[name]):
                raise SetupError(f"Its {name} changed while it was read", "load it once it is written.")


class _Walker:
    def __init__(self, root: str, descriptors: ExitStack) -> None:
        self._spellings, self._descriptors = (os.path.abspath(root), os.path.realpath(root)), descriptors
        self.root: Trail = [self._open(root, os.O_RDONLY | os.O_DIRECTORY)]

    def walk(self, start: Trail, path: str) -> Trail:
        """Empty where there is no such file."""
        trail, parts, links = list(start), deque(self._parts(path)), 0
        try:
            while parts:
                if (part := parts.popleft()) == os.pardir:
                    if len(trail) == 1:
                        raise _outside()
                    trail.pop()
                elif not stat.S_ISLNK(os.lstat(part, dir_fd=trail[-1]).st_mode):
                    trail.append(self._open(part, _FLAGS, trail[-1]))
                elif (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                else:
                    target = os.readlink(part, dir_fd=trail[-1])
                    parts.extendleft(reversed(self._parts(target)))
                    trail = trail[:1] if os.path.isabs(target) else trail
        except (FileNotFoundError, NotADirectoryError):
            if links and start is not self.root:  # to pass over a lost template would change the answers
                raise SetupError(f"Its {path} is a link to nothing", _COPY_IN) from None
            return []
        return trail

    def _open(self, name: str, flags: int, folder: int | None = None) -> int:
        descriptor = os.open(name, flags, dir_fd=folder)
        self._descriptors.callback(os.close, descriptor)
        return descriptor

    def _parts(self, text: str) -> tuple[str, ...]:
        """Those of an absolute path start from the root."""
        path = PurePosixPath(text)
        if not path.is_absolute():
            return path.parts
        for root in filter(path.is_relative_to, self._spellings):
            return path.relative_to(root).parts
        raise _outside()


def _open_files(walker: _Walker, path: str) -> dict[str, int]:
    """All come from one folder, even if a link to it is moved on meanwhile."""
    folder = walker.walk(walker.root, path)

    def opened(names: Iterable[str]) -> Iterator[tuple[str, int]]:
        return ((name, trail[-1]) for name in names if folder and (trail := walker.walk(folder, name)))

    if not (files := dict(opened([ADAPTER_CONFIG]))):
        raise NoAdapterError(
            f"--adapter-root has no such folder with an {ADAPTER_CONFIG}",
            "name the folder that peft's save_pretrained() wrote there, by its whole path or from the root. "
            "Nothing is downloaded from the hub or S3.",
        )
    listed = (name for _, more in opened([MORE_TEMPLATES]) for name in os.listdir(more))
    templates = [f"{MORE_TEMPLATES}/{name}" for name in listed if not name.startswith(".")]
    if len(templates) > MAX_TEMPLATES:
        raise SetupError(f"Its {MORE_TEMPLATES} has over {MAX_TEMPLATES} files", "remove those not in use.")
    files.update(opened([GENERATION_CONFIG, *TOKENIZER_NAMES, *templates]))
    return files | dict(islice(opened(ADAPTER_WEIGHTS), 1))


def _outside() -> SetupError:
    return SetupError("Its path, or a link in it, leads outside --adapter-root", _COPY_IN)


def _check(name: str, status: os.stat_result, most_bytes: int) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise SetupError(f"Its {name} is not a plain file", "use the files that peft saved.")
    if status.st_size > most_bytes:
        raise SetupError(
            f"Its {name} has {size(status.st_size)}, and the limit is {size(most_bytes)}",
            "save only the adapter there. The limit for its weights grows with --max-lora-rank.",
        )


def _copy(file: int, count: int, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy:
        while block := os.read(file, min(_BLOCK_BYTES, count - copy.tell())):
            copy.write(block)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
