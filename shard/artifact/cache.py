"""Our cache of derived folders. An entry appears whole or not at all, and one process builds it.

A caller's key covers the inputs. The code and the libraries that make an entry are added to it here.
"""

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

from shard.artifact.provenance import Maker
from shard.artifact.readers import OWNER
from shard.system.environment import path_variable
from shard.system.files import some
from shard.types import SetupError

_CONTENTS = ".contents"
MAKE_ROOM = "free some space, or set NEURON_SHARD_CACHE to another folder."
DISK_IS_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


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


def _folder_for(kind: str) -> Path:
    """Where new entries go. In a cache that users share, the first of them may own this folder."""
    folder = cache_root() / kind
    return folder if not os.path.lexists(folder) or is_writable(folder) else _stand_in(folder) / kind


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


def private_folder(kind: str) -> Path:
    """For a library that keeps copies of a model's files, and would let every user read them."""
    folder = _folder_for(kind) / f"u{os.getuid()}"
    folder.mkdir(OWNER.folder_mode, parents=True, exist_ok=True)
    return folder


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def identity(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """What tells that any of the files has changed, without reading them."""
    # ctime too: archives and `cp -p` put new content under an old modification time.
    stats = ((path, path.stat()) for path in paths)
    return [
        (f"{path} {path.resolve()}", stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats
    ]


def _has_nothing_added(folder: Path) -> bool:
    """Loaders take whatever they find. Hidden files are those of NFS and of file managers."""
    return all(name.startswith(".") for name in _files(folder).keys() - _listed(folder).keys())


def find(kind: str, key: str, maker: Maker, is_sound: Callable[[Path], bool] = Path.is_dir) -> Path | None:
    return _find(kind, _names(key, maker), is_sound)


def entry(
    kind: str,
    key: str,
    build: Callable[[Path], None],
    is_sound: Callable[[Path], bool] = _has_nothing_added,
    maker: Maker | None = None,
    is_public: bool = False,
) -> Path:
    """The folder cached under the key. `build` fills an empty one where there is none, or a damaged one.

    The maker is by default the module of `build`. Only this user can read a new entry, unless `is_public`.
    """
    maker = maker or Maker((getattr(build, "func", build).__module__,))
    public, private = names = _names(key, maker)
    if found := _find(kind, names, is_sound):
        return found
    parent = _folder_for(kind)
    is_public = is_public and not _is_another_users(parent / public)
    folder = parent / (public if is_public else private)
    staging = folder.with_name(f"{folder.name}.partial")
    try:
        parent.mkdir(exist_ok=True)
        lock_file = folder.with_name(f"{folder.name}.lock")
        lock_file.touch(0o666 if is_public else OWNER.file_mode)
        with lock_file.open("a") as lock:
            _acquire(lock.fileno(), folder)
            if found := _find(kind, names, is_sound):
                return found
            if os.path.lexists(folder):
                logger.warning(f"The cache entry {folder} is damaged and will be built again")
                _discard(folder)
            shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
            staging.mkdir(0o777 if is_public else OWNER.folder_mode)
            try:
                build(staging)
                if _names(key, maker) != names:
                    raise SetupError(
                        f"neuron-shard or one of its libraries was changed while {folder} was being built",
                        "start again, now that the installation is over.",
                    )
                _seal(staging, is_public)
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except Exception as error:
        # Libraries and child processes report a full disk in errors of their own, with the system's words.
        full = next((words for words in DISK_IS_FULL if words in str(error)), None)
        if not (full or isinstance(error, OSError)):
            raise
        # Its scratch files may lie on another disk.
        if isinstance(error, SetupError) and "TMPDIR" in error.fix:
            raise SetupError(
                error.cause, f"{error.fix} If the disk of {folder} is full, {MAKE_ROOM}"
            ) from error
        raise SetupError(f"Cannot build {folder}: {full or error}", MAKE_ROOM) from error
    return folder


def _names(key: str, maker: Maker) -> tuple[str, str]:
    """That of an entry for all who share the cache, and that of one for this user alone."""
    name = f"{key}-{digest(maker.state())}"
    return name, f"{name}-u{os.getuid()}"


def _find(kind: str, names: Iterable[str], is_sound: Callable[[Path], bool]) -> Path | None:
    """A cache that cannot be written, such as one baked into an image, is still read."""
    parents = dict.fromkeys((preferred_root() / kind, _folder_for(kind)))
    folders = (parent / name for parent in parents for name in names)
    return next((folder for folder in folders if _is_whole(folder) and is_sound(folder)), None)


def _is_another_users(folder: Path) -> bool:
    return os.path.lexists(folder) and folder.lstat().st_uid != os.getuid()


def _files(folder: Path) -> dict[str, Path]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _seal(folder: Path, is_public: bool) -> None:
    sizes = {name: path.stat().st_size for name, path in _files(folder).items()}
    (folder / _CONTENTS).write_text(json.dumps(sizes))
    for path in folder.rglob("*"):
        if path.is_symlink():  # to a file of the user's
            continue
        if not is_public:
            OWNER.admit(path)
        if path.is_file():  # after a power cut, a file can have its size and not its content
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _listed(folder: Path) -> dict[str, int]:
    """The size of each file that was built; none if the list is lost."""
    try:
        return dict(json.loads((folder / _CONTENTS).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def _is_whole(folder: Path) -> bool:
    """A cleaner of old files or a power cut can take any part of an entry."""
    sizes = _listed(folder)
    try:
        return bool(sizes) and all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError:
        return False


def _discard(folder: Path) -> None:
    """Remove the files that are as we built them. Any other may be someone's work, and is moved aside."""
    if folder.is_symlink():
        folder.unlink()
        return
    sizes, files = _listed(folder), _files(folder)
    built_at = files.pop(_CONTENTS).stat().st_mtime_ns if sizes else 0
    for name in files.keys() & sizes.keys():
        status = files[name].lstat()
        if files[name].is_symlink() or (status.st_size == sizes[name] and status.st_mtime_ns <= built_at):
            files.pop(name).unlink()
    if not files:
        shutil.rmtree(folder)
        return
    aside = Path(tempfile.mkdtemp(prefix=f"{folder.name}.damaged-", dir=folder.parent))
    folder.rename(aside / "files")
    logger.warning(f"What had changed in it ({some(sorted(files))}) is now in {aside}, which you may delete")


def _acquire(lock: int, folder: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logger.info(f"Waiting for another process that is building {folder}")
        fcntl.flock(lock, fcntl.LOCK_EX)
