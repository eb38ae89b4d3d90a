"""What the native engine serves, and what that costs, from a config alone and without torch."""

import math
from dataclasses import replace
from functools import lru_cache

from shard.backends.neuron.native import shapes
from shard.backends.neuron.native.layout import ENCODER_REVISION, ENCODER_REVISION_KEY, REVISION, Layout
from shard.backends.profile import Chats, Features, GraphPlan, MemoryNeeds, Profile
from shard.checkpoint.spec import ModelSpec
from shard.config import DTYPE_BYTES, ShardConfig
from shard.families import describe
from shard.families.catalogue import FAMILIES
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.blocks.experts import Experts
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
        shapes.check_buckets(Layout(model, config))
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
        reaches = shapes.reaches(Layout(spec.outline, config))
        return GraphPlan(shapes.pieces(config), reaches, parameters)

    def memory(self, spec: ModelSpec, config: ShardConfig) -> MemoryNeeds | None:
        if spec.architecture is None or not spec.task.generates:
            return None
        layout = Layout(spec.architecture, config)
        weights, host = _weights(
            spec.architecture, replace(config, max_batch_size=1, max_batch_total_tokens=0)
        )
        planned = shapes.plan_shapes(layout)
        states = layout.cores * sum(spec.nbytes for spec in layout.recurrent.values())
        return MemoryNeeds(
            weights=weights,
            cache=layout.cores * sum(spec.nbytes for _, spec in layout.caches.values()) + states,
            states=states,
            scratch=layout.cores * _scratch(layout, planned),
            host=host,
            trunks=sum(shape.kind == "trunk" for shape in planned),
        )

    def token_seconds(self, spec: ModelSpec, config: ShardConfig, chats: Chats) -> float | None:
        from shard.backends.neuron.native.estimates import token_seconds  # it loads protobuf

        return token_seconds(Layout(spec.architecture, config), chats) if spec.architecture else None


@lru_cache(16)
def _weights(model: Architecture, config: ShardConfig) -> tuple[int, int]:
    """Their bytes on the cores, and the host's peak. A search for the largest pool asks many times."""
    layout = Layout(model, config)
    return layout.cores * sum(weight.nbytes for weight in layout.weights.values()), _host_peak(layout)


def _scratch(layout: Layout, planned: list[shapes.Shape]) -> int:
    """On one core: the logits and penalties of the heads, and one block's values in the largest call."""
    listed = max((shape.rows for shape in planned if shape.kind == "shortlist"), default=0)
    logits = (listed + sum(shape.rows for shape in planned if shape.kind in ("head", "pick"))) * layout.vocab
    itemsize, size = DTYPE_BYTES[layout.config.dtype], layout.pool.block_size
    # Attention and the shortlist head, which has three float32 numbers for each logit, never run together.
    working = 3 * listed * layout.vocab * _FLOAT32_BYTES
    largest = shapes.essential(planned)[0]
    for mixer in layout.model.blocks(Attention):
        shared, flat = shapes.list_lengths(layout, largest, layout.pool.group_of(mixer.window))
        features = mixer.query_heads.share(layout.cores)
        scores = (
            size * (largest.rows * shared + layout.depth * flat) + (layout.slots + 1) * layout.depth * flat
        )
        gathered = (
            size * (shared + flat) * mixer.kv_heads.share(layout.cores) + layout.depth * flat * features
        )
        working = max(working, scores * features // mixer.head_dim * _FLOAT32_BYTES + 2 * gathered * itemsize)
    for block in layout.model.blocks(Experts):
        features = block.router.experts * block.expert.down.matrices[0].split.share(layout.cores)
        working = max(working, 3 * largest.rows * features * itemsize)
    lanes = layout.slots + shapes.long_lanes(layout, largest)[0]  # each reads a state, and makes one
    working = max(
        [working, *(2 * lanes * spec.nbytes // spec.sizes[0] for spec in layout.recurrent.values())]
    )
    tables = 2 * layout.table.nbytes if listed else 0
    return logits * itemsize + tables + layout.states.nbytes + working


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
        layout.ranks(joined) * joined.projection.hidden_size
        + room * layout.cores * joined.features(layout.cores)
        for joined in filter(layout.ranks, matrices)
    )
    base = layout.cores * (layout.head_weights["head"].nbytes + 2 * largest * _FLOAT32_BYTES)
    if table := model.embedding.by_layer:
        base += model.vocab_size * model.num_layers * table.width * DTYPE_BYTES[layout.config.dtype]
    return base + adapted * _FLOAT32_BYTES


PROFILE: Profile = NativeProfile()
