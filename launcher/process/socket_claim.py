"""Keeps a shard's socket path for this server, also while no shard listens on it.

The front sends prompts to whatever answers there, which must be neither another model nor another user.
"""

import contextlib
import fcntl
import os
import socket

from shard.types import SetupError
from shard.wire.sockets import ensure_unused

_OTHER_PATH = "stop it, or choose another --shard-uds-path."


class SocketClaim:
    def __init__(self, path: str) -> None:
        ensure_unused(path, remove_stale=False)  # a dead socket may be keeping another server's place
        self._path, self._lock_path = path, f"{path}.lock"
        try:
            self._lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise SetupError(f"Another user's server may have {path}: {error}", _OTHER_PATH) from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise SetupError(f"Another server has {path} for a shard that is not up", _OTHER_PATH) from None
        ensure_unused(path)

    def keep_place(self) -> None:
        """Leaves a dead socket there, which in a folder such as /tmp no other user can replace."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as placeholder:
            placeholder.bind(self._path)

    def release(self) -> None:
        with contextlib.suppress(SetupError):
            ensure_unused(self._path)  # a killed shard leaves its socket behind
        with contextlib.suppress(OSError):
            os.unlink(self._lock_path)
        os.close(self._lock)


def ensure_unclaimed(path: str) -> None:
    SocketClaim(path).release()
