"""The back end that a configuration names. Each is imported only when it is chosen."""

import gc

from shard.backends.base import Backend, Encoder, ForwardBackend
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig


def load_backend(config: ShardConfig) -> Backend | ForwardBackend:
    spec = ModelSpec.of(config)
    import_torch()
    if config.engine == "native":
        from shard.backends.neuron.native.loading import load_native

        return load_native(config, spec)
    if config.engine == "library":
        from shard.backends.neuron.library.loading import load_neuron

        return load_neuron(config, spec)
    from shard.backends.cpu.loading import load_cpu

    return load_cpu(config, spec)


def load_encoder(config: ShardConfig) -> Encoder:
    spec = ModelSpec.of(config)
    import_torch()
    if config.engine == "native":
        from shard.backends.neuron.native.loading import load_native_encoder

        return load_native_encoder(config, spec)
    from shard.backends.cpu.loading import load_cpu_encoder

    return load_cpu_encoder(config, spec)


def import_torch() -> None:
    """It leaves no garbage, and looking for some takes a seventh of its time."""
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.enable()
