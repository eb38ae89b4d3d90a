"""The keys and values of every slot, laid out for `attention.DecodeAttention`."""

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.cpu.kernels import BLOCK as BLOCK
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig


class SlotCache:
    """Memory is reserved at once, and becomes resident as positions are written.

    Past a slot's end lies whatever an earlier request left, perhaps a NaN. A block of keys is read whole,
    so attention overwrites the scores of those positions. Their values are never read.
    """

    def __init__(self, config: ShardConfig, spec: ModelSpec, biased_keys: bool) -> None:
        self.blocks = -(-config.max_total_tokens // BLOCK)
        self.kv_heads, self.head_dim = spec.num_kv_heads, spec.head_dim
        heads = (spec.num_layers, config.max_batch_size, self.kv_heads)
        dtype = getattr(torch, config.dtype)
        # Scores take the keys' dtype. A bias can lift them all so high that 16 bits lose their differences.
        key_dtype = torch.float32 if biased_keys else dtype
        self.keys = torch.empty(*heads, self.blocks, self.head_dim, BLOCK, dtype=key_dtype)
        self.values = torch.empty(*heads, self.blocks * BLOCK, self.head_dim, dtype=dtype)
        # Each layer as a table of short rows.
        self.key_rows = self.keys.view(spec.num_layers, -1, BLOCK).unbind()
        self.value_rows = self.values.view(spec.num_layers, -1, self.head_dim).unbind()

    def clear_block(self, slot: int, position: int) -> None:
        """Zero the block of keys that holds this position."""
        self.keys[:, slot, :, position // BLOCK] = 0

    def write(self, layer: int, slot: int, start: int, keys: Tensor, values: Tensor) -> None:
        """Store [kv heads, positions, head_dim] from `start`. The rest of the last block is lost."""
        self.values[layer, slot, :, start : start + values.shape[1]] = values
        block, kept = divmod(start, BLOCK)
        if kept:
            first, keys = keys[:, : BLOCK - kept], keys[:, BLOCK - kept :]
            self.keys[layer, slot, :, block, :, kept : kept + first.shape[1]] = first.transpose(1, 2)
            block += 1
        if spare := -keys.shape[1] % BLOCK:
            keys = functional.pad(keys, (0, 0, 0, spare))
        count = keys.shape[1] // BLOCK
        self.keys[layer, slot, :, block : block + count] = keys.unflatten(1, (count, BLOCK)).transpose(2, 3)

    def copy(self, source: int, target: int, length: int) -> None:
        blocks = -(-length // BLOCK)
        self.keys[:, target, :, :blocks] = self.keys[:, source, :, :blocks]
        self.values[:, target, :, :length] = self.values[:, source, :, :length]

    def read(self, layer: int, slot: int, start: int, end: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys and values of these positions, each [kv heads, positions, head_dim]."""
        first, skipped = divmod(start, BLOCK)
        blocks = self.keys[layer, slot, :, first : -(-end // BLOCK)].transpose(2, 3)
        keys = blocks.new_empty(blocks.shape, dtype=dtype).copy_(blocks).flatten(1, 2)
        return keys[:, skipped : skipped + end - start], self.values[layer, slot, :, start:end].to(dtype)
