"""One shard as a child of the launcher, which may be started more than once, and its claim to a socket."""

import contextlib
import fcntl
import os
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from launcher.process.children import Child, ChildFailed, python_module
from launcher.process.pinned_model import PinnedModel
from shard.config import ShardConfig
from shard.replicas.held_files import HeldFile, as_environment
from shard.system.sockets import ensure_unused, is_listening
from shard.types import SetupError

_OTHER_PATH = "stop it, or choose another --shard-uds-path."


class ShardProcess:
    """It is started when it is made."""

    def __init__(self, name: str, env: Mapping[str, str], config: ShardConfig) -> None:
        self.name = name
        self.longest_load_seconds = 0.0
        self._env, self._config = env, config
        self._held: Sequence[HeldFile] = ()
        self._claim = SocketClaim(config.socket_path)
        self.start()

    def reload_from(self, pinned: PinnedModel) -> None:
        """Later starts read these files."""
        self._config, self._held = replace(pinned.config, socket_path=self._config.socket_path), pinned.held
        self._env = {**self._env, "HF_HUB_OFFLINE": "1"}  # or a model's own code could come anew from the hub

    def start(self) -> None:
        from launcher.process.shard_watch import ShardWatch  # gRPC is slow to import

        if is_listening(self._config.socket_path):
            raise SetupError(f"Something still listens on {self._config.socket_path}", "end that process")
        argv, env = (
            python_module("shard", self._config.to_json()),
            {**self._env, **as_environment(self._held)},
        )
        self.child = Child(self.name, argv, env, descriptors=[file.descriptor for file in self._held])
        self._watch = ShardWatch(self.child, self._config)
        self._started_at, self._has_loaded = time.monotonic(), False

    def is_ready(self) -> bool:
        """A shard binds its socket once its model is loaded."""
        if not self.child.running:
            return False
        if not self._has_loaded and is_listening(self._config.socket_path):
            self._has_loaded = True
            self.longest_load_seconds = max(self.longest_load_seconds, time.monotonic() - self._started_at)
            self._watch.expect_answers()
            self.child.expect_requests()
        return self._has_loaded

    def free_slots(self) -> None:
        """Returns at once. The shard `is_freeing_slots` until it has answered."""
        if self.is_ready():
            self._watch.free_slots()

    @property
    def is_freeing_slots(self) -> bool:
        return self._watch.is_freeing_slots

    def stop(self, timeout: float) -> None:
        self.child.stop(timeout)
        self._watch.close()
        self._claim.keep_place()

    def close(self, timeout: float) -> None:
        """Stops it for good."""
        self.stop(timeout)
        self._claim.release()

    def failure(self) -> ChildFailed:
        """Why it has ended. A frozen shard cannot log: either its own alarm kills it, or the watch does."""
        failure = self.child.failure()
        if verdict := self._watch.verdict:
            fix = "find out what stopped it, and restart the server"
        elif failure.returncode == -signal.SIGALRM:
            verdict = "was stuck in a device call for longer than --device-timeout"
            fix = "restart the server; if the model is merely that slow, raise --device-timeout"
        else:
            return failure
        return ChildFailed(f"The {self.name} process {verdict}", fix, failure.returncode)


class SocketClaim:
    """Keeps a shard's socket path for this server, also while no shard listens on it.

    The front sends prompts to whatever answers there, which must be neither another model nor another user.
    """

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
