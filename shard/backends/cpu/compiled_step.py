"""A decode step through all the layers as one table of kernel calls, with no Python between them.

It fuses across blocks, so it is a second copy of the usual dense layer, and is tested against `forward`.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import cast

import numpy as np
import torch
from torch import Tensor

from shard.backends.base import Span
from shard.backends.cpu.adapters import AdapterWeights, runs_of
from shard.backends.cpu.attention import LayerCache
from shard.backends.cpu.kernels import heads, rows
from shard.backends.cpu.kernels.runtime import FIRST_ROW, ROW_COUNT, Call, compiled, run, table_of
from shard.backends.cpu.linear import Linear, PanelLinear
from shard.backends.cpu.weights import Part
from shard.model.architecture import Architecture, Layer
from shard.model.blocks.attention import Attention
from shard.model.blocks.mlp import GatedMlp
from shard.model.weights import Norm

# The fields of the two blocks that the kernels follow. Any other must have its default.
_FOLLOWED = {
    *("hidden_size", "norm", "post_norm", "modules", "intermediate_size", "activation", "mlp_bias"),
    *("num_heads", "num_kv_heads", "head_dim", "query_scale", "window", "rope", "rotary_dim", "score_cap"),
    *("qkv_bias", "output_bias", "qk_norms"),
}


def takes(model: Architecture) -> bool:
    """Whether the kernels compute these very blocks, with one size for all layers."""
    sizes = set()
    for mixer, mlp in model.layers:
        if type(mixer) is not Attention or type(mlp) is not GatedMlp or mlp.activation not in rows.SIGMOID_OF:
            return False
        for block in (mixer, mlp):
            norms = [weight for weight in block.weights() if isinstance(weight, Norm)]
            others = (each for each in fields(block) if each.name not in _FOLLOWED)
            if block.norm is None or any(getattr(block, each.name) != each.default for each in others):
                return False
            epsilons = frozenset(norm.epsilon for norm in norms)
            sizes.add((mixer.query_heads, mlp.intermediate_size, epsilons))
    return len(sizes) == 1 == len(epsilons)


class CompiledStep:
    """The table holds addresses, so it works on buffers of its own and keeps every tensor that it names."""

    def __init__(
        self,
        model: Architecture,
        layers: Sequence[Part],
        adapters: Sequence[AdapterWeights],
        caches: Sequence[LayerCache],
        rotations: Sequence[Tensor],
        most_rows: int,
    ) -> None:
        self._model, self._layers, self._adapters = model, layers, adapters
        self._caches, self._rotations, self._head_norms = (
            caches,
            rotations,
            list(map(_head_norms, model.layers, layers)),
        )
        mixer, mlp = model.layers[0].mixer, cast(GatedMlp, model.layers[0].feed_forward)
        self._epsilon = cast(Norm, mixer.norm).epsilon
        self._places = torch.empty(most_rows, 2, dtype=torch.int64)
        self._x, self._normed, self._result = torch.empty(3, most_rows, model.hidden_size)
        self._qkv = torch.empty(most_rows, mixer.query_heads.features + 2 * mixer.kv_heads.features)
        self._attended = torch.empty(most_rows, mixer.query_heads.features)
        self._gate_up = torch.empty(most_rows, 2 * mlp.intermediate_size)
        self._activated = torch.empty(most_rows, mlp.intermediate_size)
        ranks = [update.rank for adapter in adapters for layer in adapter for update in layer.values()]
        self._narrow = torch.empty(most_rows, max(ranks, default=0))

        self._phases: list[list[Call]] = []
        self._owners: list[int] = []  # for each call, the adapter whose rows it takes, or 0 for all rows
        self._add_and_norm(None, layers[0].products[mixer.qkv.name])
        for index in range(model.num_layers):
            self._layer(index)
        self._table, self._owner_of = table_of(self._phases), np.array(self._owners)

    def __call__(self, x: Tensor, spans: Sequence[Span], adapters: dict[int, int]) -> Tensor:
        """The last layer's output, good until the next call, for single tokens sorted by adapter."""
        count = len(spans)
        self._x[:count], self._result[:count] = x, 0
        self._places.numpy()[:count] = [span[:2] for span in spans]
        stretches = np.zeros((1 + len(self._adapters), 2), np.int64)
        stretches[0] = 0, count
        for adapter, stretch in runs_of(adapters[span.slot] for span in spans):
            stretches[adapter] = stretch.start, stretch.stop - stretch.start
        needed = stretches[self._owner_of, 1] > 0
        table = self._table[needed]
        table[:, FIRST_ROW : ROW_COUNT + 1] = stretches[self._owner_of[needed]]
        run(table)
        return self._x[:count]

    def _layer(self, index: int) -> None:
        layer, cache, part = self._model.layers[index], self._caches[index], self._layers[index]
        mixer, mlp = layer.mixer, cast(GatedMlp, layer.feed_forward)
        shape = heads.Heads(
            mixer.num_heads, cache.kv_heads, cache.head_dim, cache.keys.dtype, cache.values.dtype, cache.size
        )
        operands = (self._places, self._qkv, cache.keys, cache.values, cache.tables, cache.tables.shape[1])
        turn = compiled(heads.turn_and_store, shape, self._epsilon if mixer.qk_norms else None)
        attend = compiled(heads.attend, shape, mixer.score_cap)
        activate = compiled(rows.activate, mlp.intermediate_size, mlp.activation)
        after_mixer, after_mlp = (
            part.rms_norms[each.role].scale if each else None for each in (mixer.post_norm, mlp.post_norm)
        )
        following = self._layers[(index + 1) % len(self._layers)]  # the last layer's goes unused

        self._project(index, mixer.qkv.name, self._normed, self._qkv)
        self._then(Call(turn, (*operands, self._rotations[index], self._head_norms[index])))
        self._then(
            Call(attend, (*operands, cache.window or cache.tables.shape[1] * cache.size, self._attended))
        )
        self._project(index, mixer.output.name, self._attended, self._result)
        self._add_and_norm(after_mixer, part.products[mlp.up.name])
        self._project(index, mlp.up.name, self._normed, self._gate_up)
        self._then(Call(activate, (self._gate_up, self._activated)))
        self._project(index, mlp.down.name, self._activated, self._result)
        self._add_and_norm(after_mlp, following.products[mixer.qkv.name])

    def _add_and_norm(self, result_norm: Tensor | None, reader: Linear) -> None:
        settings = (
            self._model.hidden_size,
            self._epsilon,
            self._model.residual_scale,
            result_norm is not None,
        )
        arguments = (self._x, self._result, result_norm, self._normed, _panel_linear(reader).input_scale)
        self._then(Call(compiled(rows.add_and_norm, *settings), arguments))

    def _project(self, index: int, name: str, x: Tensor, y: Tensor) -> None:
        base = _panel_linear(self._layers[index].products[name])
        self._then(base.panels.call(x, y, base.bias))
        updates = [(n, each[index][name]) for n, each in enumerate(self._adapters, 1) if name in each[index]]
        for adapter, update in updates:
            self._beside(_panel_linear(update.down).panels.call(x, self._narrow[:, : update.rank]), adapter)
        self._phases.append([])
        for adapter, update in updates:
            for band, columns, up in update.ups:
                self._beside(
                    _panel_linear(up).panels.call(self._narrow[:, band], y[:, columns], y[:, columns]),
                    adapter,
                )

    def _then(self, call: Call) -> None:
        self._phases.append([])
        self._beside(call, 0)

    def _beside(self, call: Call, owner: int) -> None:
        self._phases[-1].append(call)
        self._owners.append(owner)


def _head_norms(layer: Layer, part: Part) -> Tensor | None:
    """[query heads + kv heads, head_dim]"""
    if not layer.mixer.qk_norms:
        return None
    query, key = (cast(Tensor, part.rms_norms[norm.role].scale) for norm in layer.mixer.head_norms)
    return torch.stack([query] * layer.mixer.num_heads + [key] * layer.mixer.num_kv_heads)


def _panel_linear(linear: Linear) -> PanelLinear:
    return cast(PanelLinear, linear)
