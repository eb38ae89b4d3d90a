"""The back end that a configuration names. Each is imported only when it is chosen."""

from shard.backends.base import Backend
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig


def load_backend(config: ShardConfig) -> Backend:
    spec = ModelSpec.read(config.model_dir)
    if config.backend == "neuron" and config.neuron_engine == "native":
        from shard.backends.neuron.native.loading import load_native

        return load_native(config, spec)
    if config.backend == "neuron":
        from shard.backends.neuron.library.loading import load_neuron

        return load_neuron(config, spec)
    from shard.backends.cpu.loading import load_cpu

    return load_cpu(config, spec)
