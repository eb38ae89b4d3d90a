"""One shard as a child of the launcher, which may be started more than once."""

import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from launcher.process.children import Child, ChildFailed, python_module
from launcher.process.pinned_model import PinnedModel
from launcher.process.socket_claim import SocketClaim
from shard.config import ShardConfig
from shard.replicas.held_files import HeldFile, as_environment
from shard.types import SetupError
from shard.wire.sockets import is_listening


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
