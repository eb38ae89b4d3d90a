"""Each core's device memory, which buffers and loaded graphs hold for as long as they live."""

import gc
import weakref
from collections import Counter

from shard.system.neuron_device import CORE_MEMORY, MICROCODE, SCRATCH_PAGE

_held: Counter[int] = Counter()  # bytes, by core


def claim(owner: object, cores: int, size: int) -> None:
    """So many bytes on each of the first cores."""
    if memory_in_use() + size > CORE_MEMORY:
        gc.collect()  # an earlier model of this process may be waiting for it
    if memory_in_use() + size > CORE_MEMORY:
        raise RuntimeError(f"Failed to allocate {size} bytes beside {memory_in_use()} on a core: status=4")
    claimed = dict.fromkeys(range(cores), size)
    _held.update(claimed)
    weakref.finalize(owner, _held.subtract, claimed)


def memory_in_use() -> int:
    """On the fullest core."""
    return MICROCODE + SCRATCH_PAGE + max(_held.values(), default=0)
