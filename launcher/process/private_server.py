"""`serve` as a child with no port, for one program's own use.

A launcher changes its environment, takes over signals and the log, and reaps any child. In a process of its
own it does none of that to the program. The two share a socket: the settings go one way, and `Served` or the
cause of a failure comes back. The server stops once that socket closes or its parent has gone.
"""

import json
import os
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, NamedTuple, TextIO

from launcher.process.children import python_module
from launcher.process.signals import UNWIND_SECONDS
from launcher.settings.flags import Typed
from shard.types import SetupError


class Served(NamedTuple):
    socket_path: str  # the built-in front's
    task: str
    slots: int  # of all replicas
    identity: str  # changes with the model, its adapters, its types and its lengths
    adapters: Sequence[str] = ()  # the names of --lora-adapters
    adapter_room: int = 0  # for all of them, if more can be loaded

    @property
    def width(self) -> int:
        """How many requests to keep open, so that a slot that comes free always finds one waiting."""
        return max(2 * self.slots, self.slots + 32)


class PrivateServer:
    """Making it starts it. Its log goes to `log`, or else to this process's own stdout and stderr."""

    def __init__(
        self, flags: Sequence[Typed], variables: Mapping[str, str] | None = None, log: TextIO | None = None
    ) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(None)  # the program may have set a default
        self._messages = self._channel.makefile("rb")
        self._failure: SetupError | None = None
        self._lock = threading.RLock()
        with theirs:
            self._process = subprocess.Popen(
                python_module("launcher.commands.private_server", str(theirs.fileno()), str(os.getpid())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if log else None,
                stderr=subprocess.STDOUT if log else None,
                env={**os.environ, **(variables or {})},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a Ctrl-C is for the program alone
            )
        if log:
            threading.Thread(target=_copy, args=(self._process.stdout, log), name="log", daemon=True).start()
        with suppress(ConnectionError):  # `wait_until_ready` reports it
            self._channel.sendall(json.dumps(flags).encode() + b"\n")

    def __enter__(self) -> "PrivateServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait_until_ready(self) -> Served:
        message = self._next_message()
        if "served" not in message:
            raise self._ended(message)
        return Served(*message["served"])

    def check(self) -> None:
        """Raises SetupError with the cause, once it has ended."""
        with self._lock:
            if not self._failure and self._process.poll() is not None:
                self._failure = self._ended(self._next_message())
            if self._failure:
                raise SetupError(self._failure.cause, self._failure.fix)

    def close(self) -> None:
        """Returns once the device is free."""
        with self._lock:
            self._failure = self._failure or SetupError("The model has been closed", "load it again")
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)  # unlike closing, it also ends a forked copy
            try:
                self._process.wait(UNWIND_SECONDS + 4)
            except subprocess.TimeoutExpired:
                self._process.kill()  # its children follow by themselves
                self._process.wait()
            self._messages.close()
            self._channel.close()

    def _next_message(self) -> dict[str, list]:
        with suppress(ConnectionError):
            return dict(json.loads(self._messages.readline() or "{}"))
        return {}

    def _ended(self, message: Mapping[str, list]) -> SetupError:
        if "failure" in message:
            return SetupError(*message["failure"])
        status = self._process.wait()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return SetupError(f"The model's launcher {ending}", "see the log above, and load the model again")


def _copy(pipe: IO[bytes], log: TextIO) -> None:
    with pipe:
        for line in pipe:
            with suppress(OSError, ValueError):  # a closed log must not block the server
                log.write(line.decode(errors="replace"))
                log.flush()
