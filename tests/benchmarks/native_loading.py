"""The resident memory that the native engine adds to the host while it reads a checkpoint.

    python -m tests.benchmarks.native_loading [MODEL_FOLDER]

Unlike the tests' count of tensors, this includes mapped files and what the allocator keeps.
"""

import resource
import sys
from pathlib import Path

from shard.backends.neuron.native.profile import checked_layout
from shard.backends.neuron.native.weights import Splitter
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from tests.support.models import SMOLLM2, real_model


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main():
    folder = sys.argv[1] if len(sys.argv) > 1 else real_model(SMOLLM2)
    layout = checked_layout(ModelSpec.read(folder), ShardConfig(str(folder), dtype="bfloat16", num_cores=2))
    weights = Splitter(layout)
    before = resident_bytes()
    for _, shards in weights.for_cores():
        del shards
    embedding = weights.tables()["embeddings"].nbytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    layers = layout.cores * sum(weight.nbytes for weight in layout.layer_weights.values())
    layer = layers / layout.model.num_layers
    print(f"peak {peak / 1e6:.0f} MB; the embedding and three layers {(embedding + 3 * layer) / 1e6:.0f} MB")
    print(f"all weights {(2 * embedding + layers) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
