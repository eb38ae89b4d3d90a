"""What the passes of a decoder work on: its weights, its adapters and the memory of its cache."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.base import ForwardSpan
from shard.backends.cpu.adapters import AdapterForm
from shard.backends.cpu.attention import LayerCache
from shard.backends.cpu.recurrence import LayerStates
from shard.backends.cpu.weights import Loader, Part
from shard.backends.pool import Pool
from shard.config import ShardConfig
from shard.lora.adapter import LoraAdapter
from shard.lora.factors import read_factors
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention


class Loaded:
    def __init__(
        self, config: ShardConfig, model: Architecture, adapters: Sequence[LoraAdapter], pool: Pool
    ) -> None:
        self.model = model
        loader = Loader(config, model)
        self.row_dtype, self._padded_rows = loader.row_dtype, loader.kind.padded_rows
        self.adapter_form = form = AdapterForm(loader) if adapters or config.max_loras else None
        # By place, up to the last that is taken.
        self.adapters = [form.of(read_factors(adapter)) for adapter in adapters] if form else []
        # The largest tensors go first, while there is room for their temporary copies.
        self.embedding, head = loader.embedding_and_head()
        if model.embedding.by_layer:
            self.layer_embedding = loader.table("layer_embedding")
        self.layers, self.ends = loader.layers(), Part({"head": head})
        if model.head.norm:  # it is not folded, since the head may be the embedding
            loader.add_norm(self.ends, None, model.head.norm, times=model.head.scale)
        if model.embedding.norm:
            loader.add_norm(self.ends, None, model.embedding.norm)
        width, dtype = pool.blocks_for(config.max_total_tokens), getattr(torch, config.dtype)
        tables = [torch.zeros(config.max_batch_size, width, dtype=torch.int64) for _ in pool.groups]
        self.lenders = {at: model.keys_of(at) for at, mixer in model.attentions.items() if mixer.shares_keys}
        self.caches = {at: LayerCache(pool, tables, model.attentions[at], dtype) for at in model.states()}
        self.caches |= {at: self.caches[lender] for at, lender in self.lenders.items()}
        self.states = {at: LayerStates(pool.states, state) for at, state in model.recurrent().items()}
        self.tables, self._length = [each.numpy() for each in tables], config.max_total_tokens
        rotations = functools.cache(functools.partial(_rotations, model, self._length, pool.short_length))
        self.rotations = {
            at: rotations(m.rope, m.head_dim, m.query_scale) for at, m in model.attentions.items()
        }
        # Whether only the wanted rows go on from the last layer's attention.
        self.narrows_early = type(model.layers[-1].mixer) is Attention and not model.embedding.by_layer
        self.has_kernels = loader.has_panels

    def embedded(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].to(self.row_dtype).mul_(self.model.embedding.scale)

    def first_angle(self, span: ForwardSpan) -> int:
        """The row of the rotations for its position 0."""
        return self._length if span.is_long else 0

    def padded(self, indices: Sequence[int]) -> Tensor:
        return torch.tensor(
            [*indices, *[0] * (self._padded_rows(len(indices)) - len(indices))], dtype=torch.int64
        )


def _rotations(
    model: Architecture, length: int, short_length: int, rope: int | None, head_dim: int, scale: float
) -> Tensor:
    """[positions, head_dim / 2], complex: what multiplies each pair of a head's dimensions.

    If sequences can be long, their positions follow the others'.
    """
    ways = [False, True] if short_length else [False]
    if rope is None:
        return torch.ones(len(ways) * length, head_dim // 2, dtype=torch.complex64) * scale**0.5
    by_way = (map(torch.from_numpy, model.ropes[rope].cos_sin(range(length), way)) for way in ways)
    cos, sin = map(torch.cat, zip(*by_way, strict=True))
    still = (0, head_dim // 2 - cos.shape[1])
    return torch.complex(functional.pad(cos, still, value=1.0), functional.pad(sin, still)) * scale**0.5
