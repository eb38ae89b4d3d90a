"""The back end that a configuration names. Each is imported only when it is chosen."""

import os

from shard.backends.base import Backend
from shard.config import ShardConfig
from shard.models.spec import ModelSpec


def load_backend(config: ShardConfig) -> Backend:
    # By default torch's threads spin so long that they starve each other beside any busy process.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # read when torch is imported
    spec = ModelSpec.read(config.model_dir)
    if config.backend == "neuron":
        from shard.backends.neuron import load_neuron

        return load_neuron(config, spec)
    from shard.backends.cpu import load_cpu

    return load_cpu(config, spec)
