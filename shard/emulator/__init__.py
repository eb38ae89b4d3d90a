"""The Neuron compiler and runtime on a CPU, beneath either engine's unmodified code.

`scribe` records the library's graphs and `hlo` reads ours. `compiler` packs them into stand-in NEFFs, and
`runtime` runs those through `interpreter`. `sdk` puts these parts under the SDK's names.
"""

import importlib
import os
import sys
from pathlib import Path

import torch
from loguru import logger

from shard.emulator import sdk
from shard.system.neuron_packages import check_no_sdk, real_package, source_to_emulate
from shard.system.processor import thread_count


def activate(library: bool = True) -> None:
    """Stand in for the SDK for the rest of this process, and with `library` find transformers-neuronx too."""
    check_no_sdk()
    beneath = f" beneath the transformers-neuronx in {_put_library_on_path()}" if library else ""
    sdk.install()
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(thread_count(torch.get_num_threads()))
    logger.warning(f"Emulating Neuron on the CPU{beneath}: no device is used")


def _put_library_on_path() -> Path:
    source = source_to_emulate()
    if not real_package("transformers_neuronx"):
        sys.path.insert(0, str(source))  # ahead of any placeholder
        importlib.invalidate_caches()
    return source
