"""Ends a shard that is stopped or frozen, as such a shard cannot notice it by itself."""

import contextlib
import threading
import time

import grpc

from launcher.process.children import Child
from shard.config import ShardConfig
from shard.wire.client import ShardClient, ShardError

_PAUSE_SECONDS = 0.5
_PROBE_SECONDS = 2.0
# A running shard has a watchdog of its own, which knows more about the cause and so must come first.
_WATCHDOG_LEAD_SECONDS = 6.0
_NO_ANSWER = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE)


class ShardWatch:
    """Kills the shard once it has shown no sign of life for --device-timeout, and sets `verdict`."""

    def __init__(self, shard: Child, config: ShardConfig) -> None:
        self.verdict: str | None = None
        self._shard = shard
        self._config = config
        self._client: ShardClient | None = None
        self._freeing: threading.Thread | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="shard watch", daemon=True)
        self._thread.start()

    def expect_answers(self) -> None:
        """The shard has bound its socket. While it loads, only a stopped process counts as frozen."""
        self._client = ShardClient(self._config.socket_path)

    def free_slots(self) -> None:
        """Has every request dropped. The call has no deadline, so a frozen shard obeys it if it thaws."""
        self._freeing = threading.Thread(target=self._clear, name="freeing slots", daemon=True)
        self._freeing.start()

    @property
    def is_freeing_slots(self) -> bool:
        return self._freeing is not None and self._freeing.is_alive()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self._client:
            self._client.close()

    def _watch(self) -> None:
        timeout, silent_for, looked = self._config.device_timeout, 0.0, time.monotonic()
        while not self._closed.wait(_PAUSE_SECONDS) and self._shard.running:
            is_alive = not self._shard.is_suspended and self._answers()
            # The cap leaves out time in which the launcher was frozen too, as by `docker pause`.
            elapsed = min(time.monotonic() - looked, _PAUSE_SECONDS + _PROBE_SECONDS)
            silent_for, looked = 0.0 if is_alive else silent_for + elapsed, time.monotonic()
            if silent_for > timeout and self._shard.is_suspended:
                self.verdict = f"was stopped by a signal for longer than --device-timeout ({timeout:g} s)"
            elif silent_for > timeout + _WATCHDOG_LEAD_SECONDS:
                self.verdict = f"was frozen for longer than --device-timeout ({timeout:g} s)"
            if self.verdict:
                self._shard.kill()
                return

    def _clear(self) -> None:
        """A shard that cannot do so is about to be reported as failed."""
        if self._client:
            with contextlib.suppress(ShardError, ValueError):  # the latter for a closed channel
                self._client.clear(None)

    def _answers(self) -> bool:
        try:
            if self._client:
                self._client.health(_PROBE_SECONDS)
        except ShardError as error:
            return error.code not in _NO_ANSWER
        return True
