"""What doctor, the engines and the emulator know of a NeuronCore and of the runtime's library."""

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

_USAGE = "sys/devices/virtual/neuron_device/neuron*/neuron_core*/stats/memory_usage/device_mem/total"


def host_root() -> Path:
    return Path(path_variable("NEURON_SHARD_HOST_ROOT") or "/")


def memory_in_use() -> int | None:
    """Bytes on this host's fullest core, by the driver's counters."""
    try:
        return max(int(path.read_text()) for path in host_root().glob(_USAGE))
    except (OSError, ValueError):
        return None
