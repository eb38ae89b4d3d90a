"""What doctor, the engines and the emulator know of a NeuronCore and of the runtime's library."""

import contextlib
import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from shard.system.environment import path_variable
from shard.system.files import GIB

LIBNRT, LIBNRT_FOLDER = "libnrt.so.1", "/opt/aws/neuron/lib"

CORE_MEMORY = 16 * GIB
MICROCODE = 96 << 20  # on each core
SCRATCH_PAGE = 512 << 20  # a core's graphs share their scratchpad, which grows by such pages
# A graph's code and DMA rings, as a share of the weights that it reads. AWS publishes no figure, and this
# one is from a user's report of Llama 3 70B on 12 cores.
GRAPH_SHARE = 0.015
EXACT_INTEGERS = 1 << 24  # a core's vector engine computes in float32

CORES_PER_DEVICE = 2
VISIBLE_CORES = "NEURON_RT_VISIBLE_CORES"

_USAGE = "sys/devices/virtual/neuron_device/neuron{}/neuron_core{}/stats/memory_usage/device_mem/total"


def host_root() -> Path:
    return Path(path_variable("NEURON_SHARD_HOST_ROOT") or "/")


def device_numbers() -> list[int]:
    """In a container they are the host's numbers."""
    names = (re.fullmatch(r"neuron(\d+)", path.name) for path in host_root().glob("dev/neuron*"))
    return sorted(int(name[1]) for name in names if name)


def visible_cores(environ: Mapping[str, str]) -> list[int]:
    """Those named in VISIBLE_CORES, among which are the ends of its range."""
    return [int(core) for core in re.findall(r"[0-9]+", environ.get(VISIBLE_CORES, ""))]


def memory_in_use() -> int | None:
    """Bytes on the fullest of the cores that this process may use, by the driver's counters."""
    visible = visible_cores(os.environ)
    used = []
    for device, core in itertools.product(device_numbers(), range(CORES_PER_DEVICE)):
        if not visible or min(visible) <= device * CORES_PER_DEVICE + core <= max(visible):
            with contextlib.suppress(OSError, ValueError):
                used.append(int((host_root() / _USAGE.format(device, core)).read_text()))
    return max(used, default=None)
