"""Keeps the shards and the HTTP side alive together, and stops them in the right order."""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from loguru import logger

from launcher.process.child_output import LineParser
from launcher.process.children import STOP_SECONDS, Child
from launcher.process.pinned_model import PinnedModel, Stamps
from launcher.process.replicas import ReplicaRestarts, share_of
from launcher.process.shard_process import ShardProcess, ensure_unclaimed
from launcher.process.signals import UNWIND_SECONDS, Interrupted, StopSignals
from launcher.settings.table import TABLE
from shard.config import ShardConfig
from shard.replicas.identity import Identity, socket_paths
from shard.system.logs import before_last_line, parse_line, phase

SHARD_STOP_SECONDS = 4.0
LAST_EVENT_SECONDS = 1.5  # after the drain, for the built-in front to tell its clients that they are cut off
_STRAGGLER_SECONDS = 1.0  # for the other replicas to free their slots, before a front starts without them
_POLL_SECONDS = 0.05
_REMINDER_SECONDS = 30.0
_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    """Leaving the `with` block stops every child. After a signal, running requests may finish first."""

    def __init__(self, signals: StopSignals, drain_seconds: float = 0.0) -> None:
        self._signals = signals
        self._drain_seconds = drain_seconds
        self._shards: list[ShardProcess] = []
        self._http: Child | None = None
        self._replica_restarts: ReplicaRestarts | None = None
        self._outlives_http = False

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
            self._stop_shards()
        self._reap_orphans()
        before_last_line()

    def start_shard(self, config: ShardConfig) -> None:
        """Returns once the model is loaded, which is when the shard binds its socket."""
        stamps = Stamps(config)
        with phase("Starting the shard"):
            self._launch("shard", config, {})
            self.wait_until(self._have_loaded, "the shard to load")
            stamps.check()

    def start_replicas(self, config: ShardConfig, count: int, one_at_a_time: bool = False) -> None:
        """As `start_shard`, for shards whose files the caller pins. The first has the socket of `config`."""
        sockets = socket_paths(config.socket_path, count)
        shares = [share_of(number, count, config, os.environ) for number in range(count)]
        for path in sockets:
            ensure_unclaimed(path)
        with phase(f"Starting {count} replicas" + (", one after another" if one_at_a_time else "")):
            for number, (path, share) in enumerate(zip(sockets, shares, strict=True)):
                logger.info(f"Replica {number} has {' and '.join(map('='.join, share.items()))}")
                env = share | Identity(number, sockets).as_environment()
                self._launch(f"replica {number}", replace(config, socket_path=path), env)
                if one_at_a_time:
                    self.wait_until(self._have_loaded, f"replica {number} to load")
            self.wait_until(self._have_loaded, "the replicas to load")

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

    def outlive_replicas(self, pinned: PinnedModel, one_at_a_time: bool, needs_all: bool) -> None:
        """From now on, a shard that dies is started again."""
        for shard in self._shards:
            shard.reload_from(pinned)
        self._replica_restarts = ReplicaRestarts(self._shards, one_at_a_time, needs_all)

    def all_shards_serve(self) -> bool:
        return self._replica_restarts is None or self._replica_restarts.all_serve

    def free_slots(self, needs_all: bool) -> None:
        """Returns once a new HTTP side can start, which takes at least one shard that has no requests."""
        for shard in self._shards:
            shard.free_slots()
        started = time.monotonic()

        def can_start() -> bool:
            are_free = [not shard.is_freeing_slots for shard in self._shards if shard.is_ready()]
            is_late = not needs_all and time.monotonic() - started > _STRAGGLER_SECONDS
            return any(are_free) and (all(are_free) or is_late)

        self.wait_until(can_start, "a shard to be ready for new requests")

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
        # The shards come first: when one dies, the HTTP side may follow.
        if self._replica_restarts:
            self._replica_restarts.tend()
        elif dead := [shard for shard in self._shards if not shard.child.running]:
            self._signals.hold()
            raise dead[0].failure()
        if self._http and not self._http.running and not self._outlives_http:
            self._signals.hold()
            raise self._http.failure()
        self._reap_orphans()

    def _launch(self, name: str, config: ShardConfig, env: Mapping[str, str]) -> None:
        self._shards.append(ShardProcess(name, {**without_secrets(os.environ), **env}, config))

    def _have_loaded(self) -> bool:
        return all(shard.is_ready() for shard in self._shards)

    def _stop_shards(self) -> None:
        """All at once, or the time allowed for stopping would not suffice for many."""
        with ThreadPoolExecutor(max(1, len(self._shards))) as pool:
            list(pool.map(lambda shard: shard.close(SHARD_STOP_SECONDS), self._shards))

    def _children(self) -> list[Child]:
        return [shard.child for shard in self._shards] + ([self._http] if self._http else [])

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


def without_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    """A loaded model needs no token, and remote code that it brings should find none."""
    secret = {name for row in TABLE if row.secret for name in row.variables + row.fallbacks}
    secret |= {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}
    return {name: value for name, value in environ.items() if name not in secret}


def _adopt_orphans() -> None:
    """A container's first process is often one that reaps nobody."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
