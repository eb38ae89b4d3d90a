"""Our cache of derived folders. An entry appears whole or not at all, and one process builds it."""

import errno
import fcntl
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from loguru import logger

from shard.environment import path_variable
from shard.types import SetupError

_CONTENTS = ".contents"
MAKE_ROOM = "free some space, or set NEURON_SHARD_CACHE to another folder."
_DISK_IS_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


def is_writable(folder: Path) -> bool:
    """Whether the folder exists or can be made, and takes a new file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def preferred_root() -> Path:
    chosen = path_variable("NEURON_SHARD_CACHE") or "~/.cache/neuron-shard"
    return Path(os.path.expanduser(chosen)).absolute()


def cache_root() -> Path:
    """The preferred root, or a private temporary folder where that cannot be written."""
    preferred = preferred_root()
    return preferred if is_writable(preferred) else _stand_in(preferred)


@functools.cache
def _stand_in(preferred: Path) -> Path:
    try:
        folder = Path(tempfile.gettempdir()) / f"neuron-shard-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():  # anyone could have made it, and we load what it holds
            folder = Path(tempfile.mkdtemp(prefix="neuron-shard-"))
    except OSError as error:
        raise SetupError(
            f"Neither {preferred} nor a temporary folder can be written",
            "set NEURON_SHARD_CACHE to a writable folder.",
        ) from error
    logger.warning(f"{preferred} cannot be written, so the cache is {folder}. NEURON_SHARD_CACHE moves it.")
    return folder


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def identity(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """What tells that any of the files has changed, without reading them."""
    # ctime too: archives and `cp -p` put new content under an old modification time.
    stats = ((path, path.stat()) for path in paths)
    return [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def find(kind: str, key: str, is_sound: Callable[[Path], bool] = Path.is_dir) -> Path | None:
    """A cache that cannot be written, such as one baked into an image, is still read."""
    for root in dict.fromkeys((preferred_root(), cache_root())):
        folder = root / kind / key
        if _is_whole(folder) and is_sound(folder):
            return folder
    return None


def entry(
    kind: str, key: str, build: Callable[[Path], None], is_sound: Callable[[Path], bool] = Path.is_dir
) -> Path:
    """The folder cached under the key. `build` fills an empty one where there is none, or a damaged one."""
    if found := find(kind, key, is_sound):
        return found
    folder = cache_root() / kind / key
    staging = folder.with_name(f"{key}.partial")
    try:
        folder.parent.mkdir(exist_ok=True)
        with folder.with_name(f"{key}.lock").open("w") as lock:
            _acquire(lock.fileno(), folder)
            if _is_whole(folder) and is_sound(folder):
                return folder
            if folder.exists():
                logger.warning(f"The cache entry {folder} is damaged and will be built again")
                shutil.rmtree(folder)
            shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
            staging.mkdir()
            try:
                build(staging)
                sizes = {path.name: path.stat().st_size for path in staging.iterdir()}
                (staging / _CONTENTS).write_text(json.dumps(sizes))
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except Exception as error:
        # Libraries and child processes report a full disk in errors of their own, with the system's words.
        full = next((words for words in _DISK_IS_FULL if words in str(error)), None)
        if not (full or isinstance(error, OSError)):
            raise
        raise SetupError(f"Cannot build {folder}: {full or error}", MAKE_ROOM) from error
    return folder


def _is_whole(folder: Path) -> bool:
    """A cleaner of old files or a power cut can take any part of an entry."""
    try:
        sizes = json.loads((folder / _CONTENTS).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, AttributeError):
        return False


def _acquire(lock: int, folder: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logger.info(f"Waiting for another process that is building {folder}")
        fcntl.flock(lock, fcntl.LOCK_EX)
