"""One shard as a child of the launcher, which may be started more than once."""

import contextlib
import signal
import time
from collections.abc import Mapping, Sequence

from launcher.process.children import Child, ChildFailed
from shard.config import ShardConfig
from shard.types import SetupError
from shard.wire.sockets import ensure_unused, is_listening


class ShardProcess:
    """It is started when it is made."""

    def __init__(self, name: str, argv: Sequence[str], env: Mapping[str, str], config: ShardConfig) -> None:
        self.name = name
        self.longest_load_seconds = 0.0
        self._argv, self._env, self._config = argv, env, config
        self.start()

    def start(self) -> None:
        from launcher.process.shard_watch import ShardWatch  # gRPC is slow to import

        ensure_unused(self._config.socket_path)
        self.child = Child(self.name, self._argv, self._env)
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
        if self.is_ready():
            self._watch.free_slots()

    def stop(self, timeout: float) -> None:
        self.child.stop(timeout)
        self._watch.close()
        with contextlib.suppress(SetupError):
            ensure_unused(self._config.socket_path)  # a killed shard leaves its socket behind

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
