"""A temporary folder that only this user can enter, and that goes however the launcher ends."""

import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shard.types import SetupError

MAKE_ROOM = "free some space there, or set TMPDIR to another folder."
# Its stdin closes when the launcher is done with the folder or dies, even by SIGKILL.
_SWEEPER = """trap '' TERM INT HUP; read -r _; command -p rm -rf -- "$1" """


@contextmanager
def private_folder() -> Iterator[Path]:
    try:
        folder = os.path.abspath(tempfile.mkdtemp(prefix="served-model-"))
    except OSError as error:
        raise SetupError(f"Cannot make a temporary folder: {error}", MAKE_ROOM) from error
    with subprocess.Popen(
        ["/bin/sh", "-c", _SWEEPER, "sweeper", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={},
        start_new_session=True,
    ):
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_SH)  # systemd-tmpfiles clears old files only from unlocked folders
            yield Path(folder)
        finally:
            os.close(lock)
