"""The Neuron compiler and runtime on a CPU, beneath the unmodified transformers-neuronx.

`scribe` records the graphs that the library writes, `compiler` packs them into stand-in NEFFs, and
`runtime` runs those through `interpreter`. `sdk` puts these parts where the library looks for them.
"""

import importlib
import sys

from loguru import logger

from shard.emulator import sdk
from shard.models.neuron_support import real_package, source_to_emulate


def activate() -> None:
    """Make `import transformers_neuronx` work on the emulator, for the rest of this process."""
    source = source_to_emulate()
    if not real_package("transformers_neuronx"):
        sys.path.insert(0, str(source))  # ahead of any placeholder
        importlib.invalidate_caches()
    sdk.install()
    logger.warning(
        f"Emulating Neuron on the CPU beneath the transformers-neuronx in {source}: no device is used"
    )
