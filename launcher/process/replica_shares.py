"""Each replica's share of the NeuronCores and of the CPU, as variables of its environment."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from shard.config import ShardConfig
from shard.environment import tidy
from shard.processor import thread_count
from shard.types import SetupError

_VISIBLE, _COUNT, _THREADS = "NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES", "OMP_NUM_THREADS"


def share_of(number: int, count: int, config: ShardConfig, environ: Mapping[str, str]) -> dict[str, str]:
    cpus = thread_count(_physical_cores())
    threads = max(1, cpus // count + (number < cpus % count))
    share = {_THREADS: tidy(environ.get(_THREADS, "")) or str(threads)}
    if config.backend == "neuron":
        share |= _neuron_cores(number, count, config.num_cores, environ)
    return share


def _physical_cores() -> int:
    """What torch counts, since two threads of one core compute no faster than one."""
    siblings = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
    return len({file.read_text() for file in siblings}) or os.cpu_count() or 1


def _neuron_cores(number: int, count: int, cores: int, environ: Mapping[str, str]) -> dict[str, str]:
    # The checks at start-up have made sure that these are consecutive.
    visible = [int(core) for core in re.findall(r"[0-9]+", environ.get(_VISIBLE, ""))]
    if not visible and tidy(environ.get(_COUNT, "")).strip("0"):
        return {_COUNT: str(cores)}  # a count leaves it to the runtime to find cores that nobody holds
    lowest = min(visible, default=0)
    if visible and lowest + count * cores - 1 > max(visible):
        raise SetupError(
            f"{count} replicas of {cores} cores do not fit in {_VISIBLE}={environ[_VISIBLE]}",
            "widen that range, or lower --replicas or --num-cores",
        )
    first = lowest + number * cores
    return {_VISIBLE: f"{first}-{first + cores - 1}" if cores > 1 else str(first), _COUNT: str(cores)}
