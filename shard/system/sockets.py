"""Whether a Unix socket is live, and who may take its path."""

import os
import socket
import stat

from shard.types import SetupError

_MAX_PATH_BYTES = 103  # sun_path on macOS; Linux has four more
_OTHER_PATH = "choose another --shard-uds-path."


def ensure_unused(path: str, remove_stale: bool = True) -> None:
    """Make `path` free to bind. A stale socket is removed; a live one, or any other file, never."""
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise SetupError(f"The socket path {path} is longer than {_MAX_PATH_BYTES} bytes", _OTHER_PATH)
    folder = os.path.dirname(path) or "."
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise SetupError(f"The socket's folder {folder} is missing or not writable", _OTHER_PATH)
    try:
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise SetupError(f"{path} exists and is not a socket", f"move it away, or {_OTHER_PATH}")
        if _is_live(path):
            raise SetupError(f"Another server is listening on {path}", f"stop it, or {_OTHER_PATH}")
        if remove_stale:
            os.unlink(path)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise SetupError(f"Cannot take over the socket {path}: {error.strerror}", _OTHER_PATH) from error


def is_listening(socket_path: str) -> bool:
    try:
        return _is_live(socket_path)
    except OSError:
        return False


def _is_live(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            return False
        except BlockingIOError:  # a listener whose backlog is full
            pass
        return True
