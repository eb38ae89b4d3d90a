"""The Neuron compiler and runtime on a CPU, beneath the unmodified transformers-neuronx.

`scribe` records the graphs that the library writes, `compiler` packs them into stand-in NEFFs, and
`runtime` runs those through `interpreter`. `sdk` puts these parts where the library looks for them.
"""

import importlib
import sys

from loguru import logger

from shard.emulator import sdk
from shard.models.neuron_support import library_source, peers_folder, real_package
from shard.types import SetupError

_LIBRARY_URL = "https://github.com/aws-neuron/transformers-neuronx"


def activate() -> None:
    """Make `import transformers_neuronx` work on the emulator, for the rest of this process."""
    for package in sdk.PACKAGES:
        if folder := real_package(package):
            raise SetupError(
                f"--emulate would hide the real {package} in {folder}",
                "leave --emulate out, or emulate in an environment without the Neuron SDK.",
            )
    source = library_source()
    if source is None:
        raise SetupError(
            "--emulate runs the source of transformers-neuronx, which is not here "
            "(PyPI's package of that name is an empty placeholder)",
            f"git clone {_LIBRARY_URL} {peers_folder() / 'transformers-neuronx'}",
        )
    if not real_package("transformers_neuronx"):
        sys.path.insert(0, str(source))  # ahead of any placeholder
        importlib.invalidate_caches()
    sdk.install()
    logger.warning(
        f"Emulating Neuron on the CPU beneath the transformers-neuronx in {source}: no device is used"
    )
