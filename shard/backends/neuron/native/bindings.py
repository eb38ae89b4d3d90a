"""What a decoder's compiled graphs are bound to, as `graphs.json` stores it. These names must not change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields
from typing import Any

from shard.backends.neuron.native.layout import Layout
from shard.config import GRAPH_SETTINGS
from shard.model.architecture import Architecture, Head, Layer
from shard.model.blocks.base import Block
from shard.model.weights import Norm

_Plain = bool | int | float | str | None
Setting = _Plain | list[_Plain]  # a list has an entry for each layer

_FLAGS = (
    "num_cores",
    "max_batch_size",
    "max_total_tokens",
    "dtype",
    "quantize",
    "max_loras",
    "max_lora_rank",
)
_NORMS = ("norm", "post_norm", "sum_norm", "sum_scale")
_ALWAYS_LISTED = {"window": "sliding_windows", "rope": "rope_of_layers"}


def bindings(layout: Layout) -> dict[str, Setting]:
    """By flag, or by name in the model. The rest of an Architecture only changes what the host feeds."""
    model, kinds = layout.model, {layer: _of_layer(layer) for layer in set(layout.model.layers)}
    names = dict.fromkeys([*_ALWAYS_LISTED, *sorted(name for own in kinds.values() for name in own)])
    each_layer = [kinds[layer] for layer in model.layers]
    by_layer = {name: [own.get(name) for own in each_layer] for name in names}
    return {
        **{_flag(name): getattr(layout.config, name) for name in _FLAGS},
        "--block-size": layout.pool.block_size,
        **{name: getattr(model, name) for name in ("vocab_size", "num_layers", "residual_scale")},
        "logit_scale": model.head.scale,
        "logit_cap": model.head.cap,
        "embedding_epsilon": model.embedding.norm.epsilon if model.embedding.norm else None,
        "rope_tables": len(model.ropes),
        **{stored: by_layer.pop(name) for name, stored in _ALWAYS_LISTED.items()},
        **{name: values if len(set(values)) > 1 else values[0] for name, values in by_layer.items()},
    }


def implied(layout: Layout) -> dict[str, Setting]:
    """What a record means by lacking an entry: the value from before the entry existed.

    That is the default of its flag or of its field. Any other new entry must have its value added here.
    """
    blocks = [part for layer in set(layout.model.layers) for block in layer.blocks for part in block.parts()]
    return {
        **{_flag(name): setting.default for name, setting in GRAPH_SETTINGS.items()},
        **{name: default for _, name, default in _plain_fields(blocks) if default is not MISSING},
        "residual_scale": Architecture.residual_scale,
        "logit_scale": Head.scale,
        "logit_cap": Head.cap,
        "embedding_epsilon": None,
    }


def _of_layer(layer: Layer) -> dict[str, _Plain]:
    blocks = [part for block in layer.blocks for part in block.parts()]
    norms = [weight for weight in layer.weights() if isinstance(weight, Norm)]
    return _by_name(blocks) | {
        "blocks": " ".join(type(block).__name__ for block in blocks),
        "norms": " ".join(norm.role for norm in norms),
        "norm_epsilon": _as_one([norm.epsilon for norm in norms] or [None]),
    }


def _as_one(values: Sequence[_Plain]) -> _Plain:
    """Values that differ become one text."""
    return values[0] if len(set(values)) == 1 else " ".join(map(str, values))


def _by_name(blocks: Sequence[Block]) -> dict[str, _Plain]:
    found = defaultdict(list)
    for block, name, _ in _plain_fields(blocks):
        found[name].append(getattr(block, name))
    return {name: _as_one(values) for name, values in found.items()}


def _plain_fields(blocks: Sequence[Block]) -> Iterator[tuple[Block, str, Any]]:
    """Each one's block, name and default. Norms have entries of their own."""
    for block in blocks:
        for field in fields(block):
            if isinstance(getattr(block, field.name), _Plain) and field.name not in _NORMS:
                yield block, field.name, field.default


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
