"""What the native engine serves, and what that costs, from a config alone and without torch."""

import math
import os

from shard.backends.neuron.native import shapes
from shard.backends.neuron.native.layout import REVISION, Layout
from shard.backends.profile import Features, GraphPlan, MemoryNeeds, Profile
from shard.checkpoint.spec import ModelSpec
from shard.config import DTYPE_BYTES, ShardConfig
from shard.families import FAMILIES, Architecture, describe, outline
from shard.types import SetupError

ENGINE = "neuron-shard's native engine"  # in messages

_SKIPS_COMPILING = "NEURON_EXTRACT_GRAPHS_ONLY"
_FLOAT32_BYTES = 4


def checked_layout(spec: ModelSpec, config: ShardConfig) -> Layout:
    """The layout of a model that the engine can serve. Any other is refused."""
    model = describe(spec.raw)
    if model is None:
        raise SetupError(
            f"The native Neuron engine has no model family {spec.model_type!r}; it has {', '.join(FAMILIES)}",
            "choose a model of one of those families, or try --neuron-engine library or --backend cpu.",
        )
    model.check_length(config.max_total_tokens)
    shapes.check_buckets(config)
    if os.environ.get(_SKIPS_COMPILING, "0") != "0":
        raise SetupError(
            f"{_SKIPS_COMPILING} is set, which makes the SDK skip compiling", f"unset {_SKIPS_COMPILING}."
        )
    return Layout(model, config)


class NativeProfile:
    def check(self, spec: ModelSpec, config: ShardConfig) -> None:
        checked_layout(spec, config)

    def capabilities(self, spec: ModelSpec, config: ShardConfig) -> Features:
        model = _outline(spec)
        longest = model.max_length if model else None
        return Features(
            appends=True, prompt_logits=True, max_drafts=config.speculate, max_slot_length=longest
        )

    def graphs(self, spec: ModelSpec, config: ShardConfig) -> GraphPlan:
        parameters = {"layout_revision": REVISION, "drafts": config.speculate}
        return GraphPlan(shapes.widths(config), shapes.extents(config), parameters)

    def memory(self, spec: ModelSpec, config: ShardConfig) -> MemoryNeeds | None:
        model = _outline(spec)
        if model is None:
            return None
        layout = Layout(model, config)
        cache = len(layout.cache_names) * layout.cache(layout.slot_length).nbytes
        return MemoryNeeds(
            weights=layout.cores * sum(weight.nbytes for weight in layout.weights.values()),
            slot=layout.cores * cache // layout.slots,
            scratch=layout.cores * _scratch(layout),
            host=_host_peak(layout),
        )


def _outline(spec: ModelSpec) -> Architecture | None:
    try:
        return outline(spec.raw)
    except SetupError:  # `check` reports it
        return None


def _scratch(layout: Layout) -> int:
    """On one core: the logits and penalties of the heads, and the attention scores of the largest call."""
    planned = shapes.plan_shapes(layout.config)
    listed = max(shape.rows for shape in planned if shape.kind == "shortlist")
    logits = (listed + sum(shape.rows for shape in planned if shape.kind in ("head", "pick"))) * layout.vocab
    tokens = max(shape.rows * shape.width for shape in planned if shape.kind in shapes.TRUNKS)
    # Attention and the shortlist head, which has three float32 numbers for each logit, never run together.
    working = max(tokens * layout.query_heads * layout.slot_length, 3 * listed * layout.vocab)
    return logits * DTYPE_BYTES[layout.config.dtype] + 2 * layout.table.nbytes + working * _FLOAT32_BYTES


def _host_peak(layout: Layout) -> int:
    """The embedding or the head, and one matrix both as stored and as split, each at most in float32.

    The adapters are read together, in float32.
    """
    model, matrices = layout.model, layout.layer_weights
    largest = max(math.prod(weight.sizes) for weight in matrices.values())
    adapted = sum(
        layout.ranks(role) * model.hidden_size
        + layout.config.max_loras * layout.config.max_lora_rank * layout.cores * matrices[role].sizes[1]
        for role in layout.adapted
    )
    base = layout.cores * (layout.head_weights["head"].nbytes + 2 * largest * _FLOAT32_BYTES)
    return base + model.num_layers * adapted * _FLOAT32_BYTES


PROFILE: Profile = NativeProfile()
