"""The keys and values of every slot, laid out for `attention.DecodeAttention`."""

import torch
from torch import Tensor
from torch.nn import functional

from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig

BLOCK = 32  # positions


class SlotCache:
    """Memory is reserved at once, and becomes resident as positions are written.

    A block of keys is read whole, so it is cleared before its first position is used: a mask would not
    hide a NaN that the slot's last request left there. Values past a slot's end are never read.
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
        self.keys[:, slot, :, position // BLOCK] = 0

    def write(self, layer: int, slot: int, start: int, keys: Tensor, values: Tensor) -> None:
        """Store [kv heads, positions, head_dim] from `start`, the first position of a block."""
        count = keys.shape[1]
        if spare := -count % BLOCK:
            keys = functional.pad(keys, (0, 0, 0, spare))
        blocks = slice(start // BLOCK, (start + count + spare) // BLOCK)
        self.keys[layer, slot, :, blocks] = keys.unflatten(1, (-1, BLOCK)).transpose(2, 3)
        self.values[layer, slot, :, start : start + count] = values

    def read(self, layer: int, slot: int, start: int, end: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys and values of these positions, each [kv heads, positions, head_dim]."""
        first, skipped = divmod(start, BLOCK)
        blocks = self.keys[layer, slot, :, first : -(-end // BLOCK)].transpose(2, 3)
        keys = blocks.new_empty(blocks.shape, dtype=dtype).copy_(blocks).flatten(1, 2)
        return keys[:, skipped : skipped + end - start], self.values[layer, slot, :, start:end].to(dtype)
