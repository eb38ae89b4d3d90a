"""A layer's keys and values for every slot, laid out for `attention.DecodeAttention`."""

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.cpu.kernels import BLOCK
from shard.config import ShardConfig
from shard.model.blocks.attention import Attention


class LayerCache:
    """Memory is reserved at once, and becomes resident as positions are written.

    Past a slot's end lies whatever an earlier request left, perhaps a NaN. A block of keys is read whole,
    so attention overwrites the scores of those positions. Their values are never read.
    """

    def __init__(self, config: ShardConfig, block: Attention) -> None:
        self.blocks = -(-config.max_total_tokens // BLOCK)
        self.kv_heads, self.head_dim = block.num_kv_heads, block.head_dim
        # It counts only if a slot is long enough to feel it.
        self.window = block.window if block.window and block.window < config.max_total_tokens else None
        heads, dtype = (config.max_batch_size, self.kv_heads), getattr(torch, config.dtype)
        # Scores take the keys' dtype. A bias can lift them all so high that 16 bits lose their differences.
        key_dtype = torch.float32 if block.qkv_bias else dtype
        self.keys = torch.empty(*heads, self.blocks, self.head_dim, BLOCK, dtype=key_dtype)
        self.values = torch.empty(*heads, self.blocks * BLOCK, self.head_dim, dtype=dtype)
        # Each as a table of short rows.
        self.key_rows, self.value_rows = self.keys.view(-1, BLOCK), self.values.view(-1, self.head_dim)

    def write(self, slot: int, start: int, keys: Tensor, values: Tensor) -> None:
        """Store [kv heads, positions, head_dim] from `start`. The rest of the last block is lost."""
        self.values[slot, :, start : start + values.shape[1]] = values
        block, kept = divmod(start, BLOCK)
        if kept:
            first, keys = keys[:, : BLOCK - kept], keys[:, BLOCK - kept :]
            self.keys[slot, :, block, :, kept : kept + first.shape[1]] = first.transpose(1, 2)
            block += 1
        if spare := -keys.shape[1] % BLOCK:
            keys = functional.pad(keys, (0, 0, 0, spare))
        count = keys.shape[1] // BLOCK
        self.keys[slot, :, block : block + count] = keys.unflatten(1, (count, BLOCK)).transpose(2, 3)

    def copy(self, source: int, target: int, length: int) -> None:
        blocks = -(-length // BLOCK)
        self.keys[target, :, :blocks] = self.keys[source, :, :blocks]
        self.values[target, :, :length] = self.values[source, :, :length]

    def read(self, slot: int, start: int, end: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys and values of these positions, each [kv heads, positions, head_dim]."""
        first, skipped = divmod(start, BLOCK)
        blocks = self.keys[slot, :, first : -(-end // BLOCK)].transpose(2, 3)
        keys = blocks.new_empty(blocks.shape, dtype=dtype).copy_(blocks).flatten(1, 2)
        return keys[:, skipped : skipped + end - start], self.values[slot, :, start:end].to(dtype)
