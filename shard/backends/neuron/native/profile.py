"""What the native engine serves, and what that costs, from a config alone and without torch."""

import math

from shard.backends.neuron.native import shapes
from shard.backends.neuron.native.layout import ENCODER_REVISION, ENCODER_REVISION_KEY, REVISION, Layout
from shard.backends.profile import Features, GraphPlan, MemoryNeeds, Profile
from shard.checkpoint.spec import ModelSpec
from shard.config import DTYPE_BYTES, ShardConfig
from shard.families import describe
from shard.families.catalogue import FAMILIES
from shard.tasks import ANSWER
from shard.types import SetupError

ENGINE = "neuron-shard's native engine"  # in messages

_FLOAT32_BYTES = 4


def checked_layout(spec: ModelSpec, config: ShardConfig) -> Layout:
    """The layout of a model that the engine can serve. Any other is refused."""
    model = spec.architecture
    if model is None or model.unimplemented:
        model = describe(spec.raw)  # names what is malformed, or what we lack
    if model is None:
        raise SetupError(
            f"The native Neuron engine has no model family {spec.model_type!r}; it has {', '.join(FAMILIES)}",
            "choose a model of one of those families, or try --neuron-engine library or --backend cpu.",
        )
    if spec.task.generates:
        model.check_length(config.max_total_tokens)
        shapes.check_buckets(config)
    return Layout(model, config)


class NativeProfile:
    def check(self, spec: ModelSpec, config: ShardConfig) -> None:
        checked_layout(spec, config)

    def capabilities(self, spec: ModelSpec, config: ShardConfig) -> Features:
        return Features(
            appends=True,
            prompt_logits=True,
            max_drafts=config.speculate,
            max_slot_length=spec.outline.max_length,
        )

    def graphs(self, spec: ModelSpec, config: ShardConfig) -> GraphPlan:
        if not spec.task.generates:
            # The head is the task's. The first encoders all answered questions, and do not say so.
            task = {} if spec.task is ANSWER else {spec.task.name: 1}
            return GraphPlan(
                shapes.window_widths(config), (), {ENCODER_REVISION_KEY: ENCODER_REVISION, **task}
            )
        parameters = {"layout_revision": REVISION, "drafts": config.speculate}
        return GraphPlan(shapes.widths(config), shapes.extents(config), parameters)

    def memory(self, spec: ModelSpec, config: ShardConfig) -> MemoryNeeds | None:
        if spec.architecture is None or not spec.task.generates:
            return None
        layout = Layout(spec.architecture, config)
        cache = sum(each.nbytes for each in layout.caches(layout.slot_length).values())
        return MemoryNeeds(
            weights=layout.cores * sum(weight.nbytes for weight in layout.weights.values()),
            slot=layout.cores * cache // layout.slots,
            scratch=layout.cores * _scratch(layout),
            host=_host_peak(layout),
            trunks=sum(shape.kind in shapes.TRUNKS for shape in shapes.plan_shapes(layout)),
        )


def _scratch(layout: Layout) -> int:
    """On one core: the logits and penalties of the heads, and the attention scores of the largest call."""
    planned = shapes.plan_shapes(layout)
    listed = max((shape.rows for shape in planned if shape.kind == "shortlist"), default=0)
    logits = (listed + sum(shape.rows for shape in planned if shape.kind in ("head", "pick"))) * layout.vocab
    tokens = max(shape.rows * shape.width for shape in planned if shape.kind in shapes.TRUNKS)
    # Attention and the shortlist head, which has three float32 numbers for each logit, never run together.
    mixers = (layer.mixer for layer in layout.model.layers)
    heads = max(mixer.query_heads.share(layout.cores) // mixer.head_dim for mixer in mixers)
    working = max(tokens * heads * layout.slot_length, 3 * listed * layout.vocab)
    tables = 2 * layout.table.nbytes if listed else 0
    return logits * DTYPE_BYTES[layout.config.dtype] + tables + working * _FLOAT32_BYTES


def _host_peak(layout: Layout) -> int:
    """The embedding or the head, and one matrix both as stored and as split, each at most in float32.

    The adapters are read together, in float32.
    """
    model, room = layout.model, layout.config.max_loras * layout.config.max_lora_rank
    largest = max(math.prod(weight.sizes) for weight in layout.layer_weights.values())
    matrices = (
        joined for layer in range(model.num_layers if room else 0) for joined in layout.matrices(layer)
    )
    adapted = sum(
        layout.ranks(joined) * model.hidden_size + room * layout.cores * joined.features(layout.cores)
        for joined in filter(layout.ranks, matrices)
    )
    base = layout.cores * (layout.head_weights["head"].nbytes + 2 * largest * _FLOAT32_BYTES)
    return base + adapted * _FLOAT32_BYTES


PROFILE: Profile = NativeProfile()
