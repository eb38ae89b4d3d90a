"""A temporary folder that only this user can enter, and that goes however the launcher ends."""

import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shard.types import SetupError

MAKE_ROOM = "free some space there, or set TMPDIR to another folder."
_PREFIX = "served-model-"
_MARK = ".made-by-neuron-shard"  # holds the host's name, as another host may not see our lock
# Its pipe closes when the launcher dies, even by SIGKILL.
_SWEEPER = """exec 3<&0; (trap '' TERM INT HUP; read -r _ <&3; command -p rm -rf -- "$1") &"""


@contextmanager
def private_folder(parent: str | None = None) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            _remove_leftovers(parent or tempfile.gettempdir())
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).absolute()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(_locked(folder))  # which also keeps systemd-tmpfiles from clearing it
            (folder / _MARK).touch(0o600)
            (folder / _MARK).write_text(socket.gethostname())
            if os.getpid() != 1:  # nothing outlives a container's first process
                stack.callback(os.close, _start_sweeper(folder))
        except OSError as error:
            raise SetupError(f"Cannot make a temporary folder: {error}", MAKE_ROOM) from error
        yield folder


def _start_sweeper(folder: Path) -> int:
    """Returns the descriptor that holds it back."""
    read_end, write_end = os.pipe()
    with open(read_end) as pipe:
        subprocess.run(
            ["/bin/sh", "-c", _SWEEPER, "sweeper", folder],
            stdin=pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={},
            start_new_session=True,
        )
    return write_end


def _remove_leftovers(parent: str) -> None:
    """Those of launchers that were killed together with their container."""
    for folder in Path(parent).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            is_ours = folder.lstat().st_uid == os.getuid()
            if is_ours and (folder / _MARK).read_text() == socket.gethostname():
                with _locked(folder):
                    shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
