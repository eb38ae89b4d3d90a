"""The compiler and the runtime that a config asks for."""

from collections.abc import Callable
from functools import partial

from loguru import logger

from shard import emulator
from shard.backends.neuron.failures import broken_import
from shard.backends.neuron.native.sdk.libnrt import Libnrt
from shard.backends.neuron.native.sdk.libnrt_api import Api
from shard.backends.neuron.native.sdk.neuronx_cc import open_neuronx_cc
from shard.backends.neuron.native.sdk.seam import Compiler, Runtime
from shard.backends.neuron.native.sdk.torch_neuronx import TorchNeuronx, missing_entry_points
from shard.config import ShardConfig
from shard.emulator import memory
from shard.emulator.compiler import compile_hlo
from shard.system import neuron_device
from shard.system.neuron_packages import check_no_sdk, real_package
from shard.types import SetupError

_OTHER_ROUTE = "--neuron-runtime libnrt does without torch-neuronx."


def open_compiler(config: ShardConfig) -> Compiler:
    if not config.emulate:
        return open_neuronx_cc()
    check_no_sdk()
    return compile_hlo


def find_runtime(config: ShardConfig) -> Callable[[], Runtime]:
    """What starts the runtime. One that lacks anything that we call is refused, with no core claimed."""
    asked, cores = config.neuron_runtime, config.num_cores
    if config.emulate:
        emulator.activate(library=False)
        return partial(TorchNeuronx, "the emulator", cores, memory.memory_in_use)
    if asked == "torch-neuronx" or (asked == "auto" and real_package("torch_neuronx")):
        try:
            missing = missing_entry_points()
        except Exception as error:  # native libraries fail to load with OSError, RuntimeError and more
            broken = broken_import(error, "torch-neuronx")
            raise SetupError(broken.cause, f"{broken.fix} {_OTHER_ROUTE}") from error
        if not missing:
            return partial(TorchNeuronx, "torch-neuronx", cores, neuron_device.memory_in_use)
        lack = f"This torch-neuronx lacks {', '.join(missing)}"
        if asked != "auto":
            raise SetupError(f"{lack}, which the native engine calls", _OTHER_ROUTE)
        logger.info(f"{lack}, so the graphs run through libnrt")
    return partial(Libnrt, Api(), cores, config.device_timeout)
