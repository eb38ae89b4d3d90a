"""Loading the CPU back end in the shape that the contract suite expects."""

from shard.backends.cpu import load_cpu
from shard.config import ShardConfig
from shard.models.spec import ModelSpec
from tests.backends.contract import MAX_PROMPT, SLOT_LENGTH, SLOTS


def cpu_backend(model_dir, **fields):
    shape = {"max_batch_size": SLOTS, "max_input_tokens": MAX_PROMPT, "max_total_tokens": SLOT_LENGTH}
    return load_cpu(ShardConfig(str(model_dir), **{**shape, **fields}), ModelSpec.read(model_dir))
