"""Keeps the shard and the HTTP side alive together, and stops them in the right order."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from loguru import logger

from launcher.process.child_output import LineParser
from launcher.process.children import STOP_SECONDS, Child, ChildFailed, python_module
from launcher.process.signals import UNWIND_SECONDS, Interrupted, StopSignals
from launcher.settings.table import TABLE
from shard.config import ShardConfig
from shard.logs import parse_line, phase
from shard.types import SetupError
from shard.wire.sockets import ensure_unused, is_listening

if TYPE_CHECKING:
    from launcher.process.shard_watch import ShardWatch

SHARD_STOP_SECONDS = 4.0
LAST_EVENT_SECONDS = 1.5  # after the drain, for the built-in front to tell its clients that they are cut off
_POLL_SECONDS = 0.05
_REMINDER_SECONDS = 30.0
_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    """Leaving the `with` block stops every child. After a signal, running requests may finish first."""

    def __init__(self, signals: StopSignals, drain_seconds: float = 0.0) -> None:
        self._signals = signals
        self._drain_seconds = drain_seconds
        self._shard: Child | None = None
        self._http: Child | None = None
        self._watch: ShardWatch | None = None
        self._outlives_http = False
        self._socket_path = ""

    def __enter__(self) -> "Supervisor":
        _adopt_orphans()
        return self

    def __exit__(self, _: object, reason: BaseException | None, __: object) -> None:
        self._signals.hold()
        try:
            if self._http and isinstance(reason, Interrupted):
                self._drain(self._http, reason)
            elif self._http:
                self._http.stop(STOP_SECONDS)
        finally:
            if self._shard:
                self._shard.stop(SHARD_STOP_SECONDS)
                if self._watch:
                    self._watch.close()
                with contextlib.suppress(SetupError):
                    ensure_unused(self._socket_path)  # a killed shard leaves its socket behind
        self._reap_orphans()

    def start_shard(self, config: ShardConfig) -> None:
        """Returns once the model is loaded, which is when the shard binds its socket."""
        from launcher.process.shard_watch import ShardWatch  # gRPC is slow to import

        self._socket_path = config.socket_path
        ensure_unused(config.socket_path)  # again: another server may have come up during a long compile
        with phase("Starting the shard"):
            self._shard = Child(
                "shard", python_module("shard", config.to_json()), without_secrets(os.environ)
            )
            self._watch = ShardWatch(self._shard, config)
            self.wait_until(lambda: is_listening(config.socket_path), "the shard to load")
            self._watch.expect_answers()

    def start_http(
        self,
        name: str,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: Path | None = None,
        parse: LineParser = parse_line,
    ) -> Child:
        stopping = self._drain_seconds + LAST_EVENT_SECONDS + SHARD_STOP_SECONDS
        self._signals.patience = max(UNWIND_SECONDS, stopping + 1)
        self._http = Child(name, argv, env, cwd, parse)
        return self._http

    def outlive_http(self) -> None:
        """From now on, the caller deals with a death of the HTTP side."""
        self._outlives_http = True

    def free_slots(self) -> None:
        if self._watch:
            self._watch.free_slots()

    def wait_until(self, is_done: Callable[[], object], waiting_for: str | None = None) -> None:
        """Raises ChildFailed if a child ends first."""
        started = reminded = time.monotonic()
        while True:
            self.check()
            if is_done():
                return
            if waiting_for and time.monotonic() - reminded > _REMINDER_SECONDS:
                reminded = time.monotonic()
                logger.info(f"Still waiting for {waiting_for}, after {reminded - started:.0f} s")
            time.sleep(_POLL_SECONDS)

    def wait_for_ever(self) -> NoReturn:
        while True:
            self.wait_until(lambda: False)

    def check(self) -> None:
        # The shard comes first: when it dies, the HTTP side may follow.
        if self._shard and not self._shard.running:
            self._signals.hold()
            raise _explained(self._shard.failure(), self._watch.verdict if self._watch else None)
        if self._http and not self._http.running and not self._outlives_http:
            self._signals.hold()
            raise self._http.failure()
        self._reap_orphans()

    def _children(self) -> list[Child]:
        return [child for child in (self._shard, self._http) if child]

    def _drain(self, http: Child, reason: Interrupted) -> None:
        logger.info(f"Received {reason}; running requests have {self._drain_seconds:g} s to finish")
        if not http.stop(self._drain_seconds + (LAST_EVENT_SECONDS if http.name == "front" else 0)):
            logger.warning(f"Requests that were still running after {self._drain_seconds:g} s were cut off")

    def _reap_orphans(self) -> None:
        """As PID 1 or a subreaper, we inherit the processes that our children leave behind."""
        if sys.platform != "linux":
            return
        ours = {child.pid for child in self._children()}
        with contextlib.suppress(ChildProcessError):
            # WNOWAIT only looks, so that a child of our own keeps its exit status for its owner.
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if dead.si_pid in ours:
                    return
                os.waitpid(dead.si_pid, 0)


def _explained(shard_failure: ChildFailed, verdict: str | None) -> ChildFailed:
    """A shard that is frozen cannot log. Either its own alarm kills it, or the watch does."""
    if verdict:
        fix = "find out what stopped it, and restart the server"
    elif shard_failure.returncode == -signal.SIGALRM:
        verdict = "was stuck in a device call for longer than --device-timeout"
        fix = "restart the server; if the model is merely that slow, raise --device-timeout"
    else:
        return shard_failure
    return ChildFailed(f"The shard process {verdict}", fix, shard_failure.returncode)


def without_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    """A loaded model needs no token, and remote code that it brings should find none."""
    secret = {name for row in TABLE if row.secret for name in row.variables + row.fallbacks}
    return {name: value for name, value in environ.items() if name not in secret}


def _adopt_orphans() -> None:
    """A container's first process is often one that reaps nobody."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
