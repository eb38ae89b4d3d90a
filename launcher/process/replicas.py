"""Each replica's share of the machine, and its restart when it dies, which holds up no other."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loguru import logger

from launcher.process.children import ChildFailed
from launcher.process.shard_process import ShardProcess
from shard.backends.neuron.runtime import MEETING_POINT
from shard.config import ShardConfig
from shard.replicas.held_files import OVERWRITTEN_STATUS
from shard.system.environment import tidy
from shard.system.neuron_device import VISIBLE_CORES, device_numbers, visible_cores
from shard.system.processor import thread_count
from shard.types import SetupError

PAUSES = (0.5, 2.0, 8.0, 30.0, 60.0)  # before each restart in a row; after the last, the replica stays down
STEADY_SECONDS = 600.0  # of serving, after which a replica's earlier deaths no longer count
# A load that hangs would keep TGI's router down, and any replica whose turn to load comes next.
LOAD_ALLOWANCE = 5  # times the longest load that any replica has finished
LEAST_LOAD_SECONDS = 600.0
_WHY_SO_SLOW = "check the storage that holds the model and, on Neuron, whether its cores were released"
_COUNT, _THREADS = "NEURON_RT_NUM_CORES", "OMP_NUM_THREADS"


@dataclass
class _Replica:
    process: ShardProcess
    state: Literal["serving", "pausing", "loading", "given up"]
    since: float
    deaths: int = 0


class ReplicaRestarts:
    """For replicas that are all serving when it is made."""

    def __init__(self, processes: Sequence[ShardProcess], one_at_a_time: bool, needs_all: bool) -> None:
        self._replicas = [_Replica(process, "serving", time.monotonic()) for process in processes]
        self._one_at_a_time = one_at_a_time
        self._needs_all = needs_all

    @property
    def all_serve(self) -> bool:
        return all(replica.state == "serving" for replica in self._replicas)

    def tend(self) -> None:
        """Takes whatever step is due. Raises ChildFailed once too few replicas are left to serve."""
        for replica in self._replicas:
            if replica.state in ("serving", "loading") and not replica.process.child.running:
                self._after_death(replica, replica.process.failure())
            elif replica.state == "pausing" and self._may_start(replica):
                self._start(replica)
            elif replica.state == "loading" and replica.process.is_ready():
                replica.state, replica.since = "serving", time.monotonic()
                logger.info(f"The {replica.process.name} process is serving again")
            elif replica.state == "loading" and time.monotonic() - replica.since > self._load_limit():
                cause = f"The {replica.process.name} process had not loaded after {self._load_limit():.0f} s"
                self._after_death(replica, ChildFailed(cause, _WHY_SO_SLOW, -signal.SIGKILL))

    def _start(self, replica: _Replica) -> None:
        replica.state, replica.since = "loading", time.monotonic()
        try:
            replica.process.start()
        except (SetupError, OSError) as error:  # as when the old process is stuck in a driver with its socket
            cause = error.cause if isinstance(error, SetupError) else error
            cause = f"The {replica.process.name} process cannot be started: {cause}"
            self._after_death(replica, ChildFailed(cause, "mend that, and restart the server", 1))

    def _load_limit(self) -> float:
        longest = max(replica.process.longest_load_seconds for replica in self._replicas)
        return max(LEAST_LOAD_SECONDS, LOAD_ALLOWANCE * longest)

    def _may_start(self, replica: _Replica) -> bool:
        must_wait = self._one_at_a_time and any(each.state == "loading" for each in self._replicas)
        return not must_wait and time.monotonic() - replica.since >= PAUSES[replica.deaths - 1]

    def _after_death(self, replica: _Replica, failure: ChildFailed) -> None:
        replica.process.stop(0)
        now = time.monotonic()
        if replica.state == "serving" and now - replica.since >= STEADY_SECONDS:
            replica.deaths = 0
        replica.deaths += 1
        is_hopeless = failure.returncode == OVERWRITTEN_STATUS
        if replica.deaths <= len(PAUSES) and not is_hopeless:
            replica.state, replica.since = "pausing", now
            logger.warning(f"{failure.cause}. Starting it again in {PAUSES[replica.deaths - 1]:g} s")
            return
        replica.state = "given up"
        cause = failure.cause.rstrip(".") + (
            "" if is_hopeless else f", after {len(PAUSES)} restarts in a row"
        )
        if self._needs_all or all(each.state == "given up" for each in self._replicas):
            raise ChildFailed(cause, failure.fix, failure.returncode)
        logger.error(f"{cause}. It stays down, and the other replicas go on. Fix: {failure.fix}")


def share_of(number: int, count: int, config: ShardConfig, environ: Mapping[str, str]) -> dict[str, str]:
    """Each replica's share of the NeuronCores and of the CPU, as variables of its environment."""
    cpus = thread_count(_physical_cores())
    threads = max(1, cpus // count + (number < cpus % count))
    share = {_THREADS: tidy(environ.get(_THREADS, "")) or str(threads)}
    if config.backend == "neuron":
        share |= _neuron_cores(number, count, config.num_cores, environ)
        if environ.get(MEETING_POINT):  # each replica then chooses a port of its own, whenever it starts
            share[MEETING_POINT] = ""
            if not number:
                logger.warning(f"{MEETING_POINT} is not used, since replicas must not meet at one port")
    return share


def _physical_cores() -> int:
    """What torch counts, since two threads of one core compute no faster than one."""
    siblings = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
    return len({file.read_text() for file in siblings}) or os.cpu_count() or 1


def _neuron_cores(number: int, count: int, cores: int, environ: Mapping[str, str]) -> dict[str, str]:
    # The checks at start-up have made sure that these are consecutive.
    visible = visible_cores(environ)
    # In a container, cores keep the numbers that they have on its host.
    counts_from_zero = all(at == device for at, device in enumerate(device_numbers()))
    if not visible and (tidy(environ.get(_COUNT, "")).strip("0") or not counts_from_zero):
        return {_COUNT: str(cores)}  # a count leaves it to the runtime to find cores that nobody holds
    lowest = min(visible, default=0)
    if visible and lowest + count * cores - 1 > max(visible):
        raise SetupError(
            f"{count} replicas of {cores} cores do not fit in {VISIBLE_CORES}={environ[VISIBLE_CORES]}",
            "widen that range, or lower --replicas or --num-cores",
        )
    first = lowest + number * cores
    return {VISIBLE_CORES: f"{first}-{first + cores - 1}" if cores > 1 else str(first), _COUNT: str(cores)}
