"""What a decoder's compiled graphs are bound to, as `graphs.json` stores it. These names must not change."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

from shard.backends.neuron.native.layout import Layout
from shard.config import GRAPH_SETTINGS
from shard.model.architecture import Architecture, Head
from shard.model.blocks.base import Block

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
_NORMS = ("norm", "post_norm", "sum_norm")
_ALWAYS_LISTED = {"window": "sliding_windows", "rope": "rope_of_layers"}


def bindings(layout: Layout) -> dict[str, Setting]:
    """By flag, or by name in the model. The rest of an Architecture only changes what the host feeds."""
    model, by_layer = layout.model, defaultdict(list)
    for index, layer in enumerate(model.layers):
        norms, blocks = layout.norms(index), _with_inner(layer.blocks)
        own = _by_name(blocks) | {
            "blocks": " ".join(type(block).__name__ for block in blocks),
            "norm_epsilon": max((norm.epsilon for norm in norms), default=None),
            "sandwich_norms": any(block.post_norm for block in layer.blocks),
        }
        for name, value in own.items():
            by_layer[name].append(value)
    return {
        **{_flag(name): getattr(layout.config, name) for name in _FLAGS},
        "--block-size": layout.pool.block_size,
        **{name: getattr(model, name) for name in ("vocab_size", "num_layers", "residual_scale")},
        "logit_scale": model.head.scale,
        "logit_cap": model.head.cap,
        "rope_tables": len(model.ropes),
        **{stored: by_layer.pop(name) for name, stored in _ALWAYS_LISTED.items()},
        **{name: values if len(set(values)) > 1 else values[0] for name, values in by_layer.items()},
    }


def implied(layout: Layout, stored: Mapping[str, Setting]) -> dict[str, Setting]:
    """What a record means by lacking an entry: the value from before the entry existed.

    That is the default of its flag or of its field. Any other new entry must have its value added here.
    """
    blocks = _with_inner([block for layer in layout.model.layers for block in layer.blocks])
    return {
        **{_flag(name): setting.default for name, setting in GRAPH_SETTINGS.items()},
        **{name: default for _, name, default in _plain_fields(blocks) if default is not MISSING},
        "residual_scale": Architecture.residual_scale,
        "logit_scale": Head.scale,
        "logit_cap": Head.cap,
        "blocks": "Attention Experts GatedMlp" if stored.get("experts") else "Attention GatedMlp",
    }


def _with_inner(blocks: Sequence[Block]) -> list[Block]:
    parts = (each for block in blocks for each in (block, *(getattr(block, f.name) for f in fields(block))))
    return [each for each in parts if isinstance(each, Block)]


def _by_name(blocks: Sequence[Block]) -> dict[str, _Plain]:
    """A field in which the blocks differ has all their values, as one text."""
    found = defaultdict(list)
    for block, name, _ in _plain_fields(blocks):
        found[name].append(getattr(block, name))
    return {
        name: each[0] if len(set(each)) == 1 else " ".join(map(str, each)) for name, each in found.items()
    }


def _plain_fields(blocks: Sequence[Block]) -> Iterator[tuple[Block, str, Any]]:
    """Each one's block, name and default. Norms have entries of their own."""
    for block in blocks:
        for field in fields(block):
            if isinstance(getattr(block, field.name), _Plain) and field.name not in _NORMS:
                yield block, field.name, field.default


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
