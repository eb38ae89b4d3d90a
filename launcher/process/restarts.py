"""Starts the HTTP side again when it dies, since loading the model again would take minutes."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from loguru import logger

from launcher.address import Address
from launcher.process.children import Child
from launcher.process.supervisor import Supervisor
from launcher.router.log import RouterLog
from shard.system.logs import parse_line
from shard.types import SetupError

MOST_RESTARTS = 10
WINDOW_SECONDS = 300.0
PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0)  # before the first restart in a window, the second, and so on
START_SECONDS = 120.0
SUSPENDED_SECONDS = 10.0
_NEEDS_ALL = "A replica is down, and TGI's router sends every call to all of them"


class Restarts:
    """How long to pause before a restart, and when to give up."""

    def __init__(self) -> None:
        self._recent: list[tuple[float, bool]] = []

    def pause_after(self, now: float, by_a_request: bool) -> float | None:
        """None means giving up. Deaths by a request never add up to that, or a client could end us."""
        self._recent = [death for death in self._recent if now - death[0] < WINDOW_SECONDS]
        self._recent.append((now, by_a_request))
        if sum(not excused for _, excused in self._recent) > MOST_RESTARTS:
            return None
        return PAUSES[min(len(self._recent), len(PAUSES)) - 1]


@dataclass(frozen=True)
class HttpCommand:
    name: str  # "router" or "front"
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: Path | None = None


class HttpSide:
    """`prepare` is called before each start, since the files that a command names may have gone."""

    def __init__(self, supervisor: Supervisor, prepare: Callable[[], HttpCommand], address: Address) -> None:
        self._supervisor = supervisor
        self._prepare = prepare
        self._address = address

    def start(self) -> None:
        """Returns once it is healthy. A failure before that is final."""
        self._launch()
        self._supervisor.wait_until(self._address.is_healthy, f"{self._address.url}/health")
        self._child.expect_requests()

    def keep_serving(self) -> NoReturn:
        """Ends only by raising: for a signal, a failure of the shard, or too many restarts."""
        self._supervisor.outlive_http()
        restarts, name = Restarts(), self._command.name
        cause = self._wait_for_trouble()
        while True:
            self._child.stop(0)
            self._supervisor.check()  # if the shard has died too, that is the cause
            if self._lacks_a_replica():
                logger.warning(f"{_NEEDS_ALL}. Its requests are lost, and it waits for that replica")
                self._supervisor.wait_until(self._supervisor.all_shards_serve, "a replica to load again")
                self._supervisor.free_slots(needs_all=name == "router")
                cause = self._start_again() or self._wait_for_trouble()
                continue
            pause = restarts.pause_after(time.monotonic(), self._log.has_overflowed)
            if pause is None:
                other = "; --router builtin needs no router" if name == "router" else ""
                raise SetupError(
                    f"{cause}, after {MOST_RESTARTS} restarts within {WINDOW_SECONDS:g} s",
                    f"the log above has the cause of each{other}",
                )
            logger.warning(
                f"{cause}. Its requests are lost and the model stays loaded; restarting in {pause:g} s"
            )
            self._supervisor.free_slots(needs_all=name == "router")
            self._supervisor.wait_until(_after(pause))
            cause = self._start_again() or self._wait_for_trouble()

    def _launch(self) -> None:
        self._command = self._prepare()
        name, self._log = self._command.name, RouterLog()
        parse = self._log.parse if name == "router" else parse_line
        self._child: Child = self._supervisor.start_http(
            name, self._command.argv, self._command.env, self._command.cwd, parse
        )

    def _start_again(self) -> str:
        """Empty once it is healthy; otherwise what went wrong."""
        try:
            self._launch()
        except OSError as error:
            return f"The {self._command.name} cannot be started: {error}"
        self._child.expect_requests()  # clients are waiting for it
        is_late = _after(START_SECONDS)
        self._supervisor.wait_until(lambda: self._trouble() or is_late() or self._address.is_healthy())
        if trouble := self._trouble():
            return trouble
        if is_late():
            return f"The {self._command.name} was not healthy {START_SECONDS:g} s after its restart"
        logger.info(f"The {self._command.name} is serving again on {self._address}")
        return ""

    def _wait_for_trouble(self) -> str:
        last_seen_running = time.monotonic()

        def trouble() -> str:
            nonlocal last_seen_running
            if not self._child.is_suspended:
                last_seen_running = time.monotonic()
            elif time.monotonic() - last_seen_running > SUSPENDED_SECONDS:
                return f"The {self._command.name} was stopped by a signal for {SUSPENDED_SECONDS:g} s"
            return self._trouble()

        self._supervisor.wait_until(trouble)
        return trouble() or self._wait_for_trouble()

    def _lacks_a_replica(self) -> bool:
        return self._command.name == "router" and not self._supervisor.all_shards_serve()

    def _trouble(self) -> str:
        if self._lacks_a_replica():
            return _NEEDS_ALL
        if not self._child.running:
            return self._child.failure().cause
        if self._log.fatal_panic:
            return f"The router can no longer batch requests: {self._log.fatal_panic}"
        return ""


def _after(seconds: float) -> Callable[[], bool]:
    """A condition that holds from `seconds` from now."""
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline
