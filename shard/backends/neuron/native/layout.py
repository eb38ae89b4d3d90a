"""How a decoder is split over the cores: the name, type and sizes of every tensor that one core holds.

It all follows from the blocks' own weights and states. A matrix is [hidden size, the core's features], and
those of experts are [experts, the core's features, hidden size].
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from shard.backends.base import BLOCK, SCORED_ROWS
from shard.backends.pool import Pool
from shard.config import ShardConfig
from shard.model.architecture import Architecture, Layer
from shard.model.blocks.router import Router
from shard.model.splits import Even, Heads, Run
from shard.model.weights import Matrix, Norm, Projection, Vector

# Raise it whenever an earlier release would give the graphs the wrong weights or inputs.
REVISION = 3
# Raise this too if the host can no longer feed earlier graphs. Their artifacts are then compiled anew.
OLDEST_LOADED = 3
# Of an encoder's graphs, which keep each matrix whole, as the checkpoint has it.
ENCODER_REVISION, ENCODER_REVISION_KEY = 1, "encoder_revision"

HLO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_BYTES = {"f32": 4, "bf16": 2, "f16": 2, "s32": 4, "s8": 1}
INT8_MAX = 127
FIRST_TOKEN = "first_token"  # the weight that tells a core where its share of the vocabulary starts


class TensorSpec(NamedTuple):
    dtype: str  # XLA's name for it
    sizes: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return _BYTES[self.dtype] * math.prod(self.sizes)


Role = Literal["host", "weight", "state"]


class Port(NamedTuple):
    """An input or output of a NEFF.

    A `host` port is fed or read at each call. A `weight` is loaded from the checkpoint. A `state` starts as
    zeros and stays on the device; graphs that name it share it, each from its first row on.
    """

    name: str
    role: Role
    spec: TensorSpec


class Joined(NamedTuple):
    """One matrix on the cores: some of a projection's, side by side."""

    name: str
    projection: Projection
    matrices: tuple[Matrix, ...]

    @classmethod
    def of(cls, projection: Projection) -> list["Joined"]:
        """Queries, keys and values are one."""
        matrices = projection.matrices
        is_by_heads = isinstance(matrices[0].split, Heads)
        groups = [matrices] if is_by_heads else [(matrix,) for matrix in matrices]
        return [cls("".join(matrix.role for matrix in group), projection, group) for group in groups]

    def features(self, cores: int) -> int:
        return sum(matrix.split.share(cores) for matrix in self.matrices)

    def placement(self, cores: int) -> dict[str, list[Run]]:
        """Where the features of each role in the checkpoint go."""
        placed, start = {}, 0
        for role, _, split, _ in self.matrices:
            placed[role] = [run._replace(target=start + run.target) for run in split.runs(cores)]
            start += split.share(cores)
        return placed


@dataclass(frozen=True)
class Layout:
    model: Architecture
    config: ShardConfig

    @property
    def cores(self) -> int:
        return self.config.num_cores

    @property
    def slots(self) -> int:
        return self.config.max_batch_size

    @property
    def slot_length(self) -> int:
        return self.config.max_total_tokens

    @property
    def dtype(self) -> str:
        return HLO_TYPES[self.config.dtype]

    @cached_property
    def vocabulary(self) -> Even:
        """In whole blocks, so that each core can sum its own."""
        return Even(self.model.vocab_size, BLOCK)

    @cached_property
    def vocab(self) -> int:
        return self.vocabulary.share(self.cores)

    @property
    def table(self) -> TensorSpec:
        """Of the shortlist head's penalties, with a spare row and some spare columns."""
        return TensorSpec("f32", (self.slots + 1, self.vocab + 8))

    @property
    def depth(self) -> int:
        """The tokens of a step's span: its own, and the drafts."""
        return self.config.speculate + 1

    @cached_property
    def pool(self) -> Pool:
        return Pool.of(self.model, self.config)

    @property
    def groups(self) -> range:
        return range(len(self.pool.groups))

    @cached_property
    def caches(self) -> dict[str, tuple[int, TensorSpec]]:
        """Each layer's keys and values, with the number of their group."""
        caches: dict[str, tuple[int, TensorSpec]] = {}
        pool = self.pool
        for layer, (heads, window) in self.model.states().items():
            group = pool.group_of(window)
            sizes = (
                pool.groups[group].blocks + 1,
                pool.block_size,
                heads.share(self.cores) // heads.size,
                heads.size,
            )
            caches |= dict.fromkeys(
                (f"{layer}.keys", f"{layer}.values"), (group, TensorSpec(self.dtype, sizes))
            )
        return caches

    @cached_property
    def has_chunks(self) -> bool:
        return any(mixer.is_chunked for mixer in self.model.attentions.values())

    @cached_property
    def kept_inputs(self) -> int:
        """The earlier tokens that a convolution reads. 0 without recurrent layers."""
        return max((state.convolution.kept for state in self.model.recurrent().values()), default=0)

    @cached_property
    def has_recurrence(self) -> bool:
        return any(state.recurrence for state in self.model.recurrent().values())

    @property
    def relay_states(self) -> tuple[int, int]:
        """After the pool's. They carry a span that is cut from one call to the next."""
        return self.pool.states + 1, self.pool.states + 2

    @property
    def spare_state(self) -> int:
        """The last, which takes the writes of padding."""
        return self.relay_states[1] + 1

    @cached_property
    def recurrent(self) -> dict[str, TensorSpec]:
        """Each recurrent layer's part of the states."""
        rows, specs = self.spare_state + 1, {}
        for layer, (convolution, recurrence) in self.model.recurrent().items():
            features = convolution.kept * convolution.weight.split.share(self.cores)
            specs[f"{layer}.inputs"] = TensorSpec(self.dtype, (rows, features))
            if recurrence:
                specs[f"{layer}.matrices"] = TensorSpec("f32", (rows, recurrence.features(self.cores)))
        return specs

    @property
    def states(self) -> TensorSpec:
        """What the trunks of one forward leave for a head, after a spare row."""
        return TensorSpec(self.dtype, (1 + max(self.slots * self.depth, SCORED_ROWS), self.model.hidden_size))

    def norms(self, layer: int | None) -> list[Norm]:
        """A trunk's. None is for the one before the layers."""
        weights = [self.model.embedding.norm] if layer is None else self.model.layers[layer].weights()
        return [weight for weight in weights if isinstance(weight, Norm)]

    def vectors(self, layer: int) -> list[Vector]:
        return [weight for weight in self.model.layers[layer].weights() if isinstance(weight, Vector)]

    def matrices(self, layer: int) -> list[Joined]:
        blocks = self.model.layers[layer].blocks
        return [joined for block in blocks for each in block.projections() for joined in Joined.of(each)]

    def ranks(self, joined: Joined) -> int:
        """Of all adapters together, for each of the joined matrices in turn. 0 where none can change it."""
        room = self.config.max_loras * self.config.max_lora_rank
        return len(joined.matrices) * room if joined.projection.is_adaptable else 0

    @property
    def head_weights(self) -> dict[str, TensorSpec]:
        hidden, norm = self.model.hidden_size, self.model.head.norm
        norms = {norm.role: TensorSpec("f32", (hidden,))} if norm else {}
        return norms | {"head": TensorSpec(self.dtype, (hidden, self.vocab))}

    @cached_property
    def layer_weights(self) -> dict[str, TensorSpec]:
        """A matrix may come with "<name>_scale", for int8, "<name>_bias", and two for adapters. A norm that
        is split comes with "<name>_groups", which has a 1 for each feature and its group.
        """
        weights = {norm.role: TensorSpec("f32", (norm.size,)) for norm in self.norms(None)}
        by_kind: dict[Layer, dict[str, TensorSpec]] = {}
        for layer, kind in enumerate(self.model.layers):
            own = by_kind[kind] = by_kind.get(kind) or dict(self._of_layer(layer))
            weights |= {f"{layer}.{name}": spec for name, spec in own.items()}
        return weights

    @cached_property
    def weights(self) -> dict[str, TensorSpec]:
        """All of them, by the names that graphs know them by."""
        return self.layer_weights | self.head_weights | {FIRST_TOKEN: TensorSpec("s32", (1,))}

    def matrix_bytes(self, is_active: bool = False) -> float:
        """Of all layers, or only what one token uses."""
        total = 0.0
        for layer, times in Counter(self.model.layers).items():
            routers = (part for block in layer.blocks for part in block.parts() if isinstance(part, Router))
            used = min((each.experts_per_token / each.experts for each in routers if is_active), default=1)
            for joined in self.matrices(self.model.layers.index(layer)):
                own = sum(spec.nbytes for _, spec in self._parts(joined))
                total += times * own * (used if joined.projection.stacks else 1)
        return total

    def _of_layer(self, layer: int) -> Iterator[tuple[str, TensorSpec]]:
        for norm in self.norms(layer):
            features = norm.split.share(self.cores) if norm.split else norm.size
            yield norm.role, TensorSpec("f32", (features,))
            if norm.split:
                yield f"{norm.role}_groups", TensorSpec("f32", (features, norm.features // norm.size))
        for vector in self.vectors(layer):
            features = vector.split.share(self.cores)
            yield vector.role, TensorSpec("f32", (vector.taps, features) if vector.taps else (features,))
        for joined in self.matrices(layer):
            yield from ((joined.name + suffix, spec) for suffix, spec in self._parts(joined))

    def _parts(self, joined: Joined) -> Iterator[tuple[str, TensorSpec]]:
        projection, features = joined.projection, joined.features(self.cores)
        hidden, experts = projection.hidden_size, projection.experts
        outputs = hidden if projection.is_output else features
        dtype = "s8" if self.config.quantize and not projection.is_small else self.dtype
        yield "", TensorSpec(dtype, (experts, features, hidden) if experts else (hidden, features))
        if dtype == "s8":
            yield "_scale", TensorSpec("f32", (experts, features) if experts else (outputs,))
        if projection.is_biased:
            yield "_bias", TensorSpec(self.dtype, (experts, outputs) if experts else (outputs,))
        if ranks := self.ranks(joined):
            whole, split = TensorSpec(self.dtype, (hidden, ranks)), TensorSpec(self.dtype, (ranks, features))
            yield from zip(
                ("_lora_a", "_lora_b"),
                (split, whole) if projection.is_output else (whole, split),
                strict=True,
            )
