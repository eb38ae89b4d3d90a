"""The Neuron compiler and runtime on a CPU, beneath the unmodified transformers-neuronx.

`scribe` records the graphs that the library writes, `compiler` packs them into stand-in NEFFs, and
`runtime` runs those through `interpreter`. `sdk` puts these parts where the library looks for them.
"""

import importlib
import os
import sys

import torch
from loguru import logger

from shard.backends.neuron.library.support import real_package, source_to_emulate
from shard.emulator import sdk
from shard.processor import thread_count


def activate() -> None:
    """Make `import transformers_neuronx` work on the emulator, for the rest of this process."""
    source = source_to_emulate()
    if not real_package("transformers_neuronx"):
        sys.path.insert(0, str(source))  # ahead of any placeholder
        importlib.invalidate_caches()
    sdk.install()
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(thread_count(torch.get_num_threads()))
    logger.warning(
        f"Emulating Neuron on the CPU beneath the transformers-neuronx in {source}: no device is used"
    )
