"""How a decoder is split over the cores: the name, type and sizes of every tensor that one core holds.

It all follows from the blocks' own weights and states. Every matrix is [hidden size, the core's features].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from shard.backends.base import BLOCK, SCORED_ROWS
from shard.backends.pool import Pool
from shard.config import ShardConfig
from shard.model.architecture import Architecture
from shard.model.splits import Even, Heads, Run
from shard.model.weights import Matrix, Norm, Projection

# Raise it whenever an earlier release would give the graphs the wrong weights or inputs.
REVISION = 2
# Raise this too if the host can no longer feed earlier graphs. Their artifacts are then compiled anew.
OLDEST_LOADED = 2
# Of an encoder's graphs, which keep each matrix whole, as the checkpoint has it.
ENCODER_REVISION, ENCODER_REVISION_KEY = 1, "encoder_revision"

HLO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_BYTES = {"f32": 4, "bf16": 2, "f16": 2, "s32": 4, "s8": 1}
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
    """One matrix on the cores: some of a projection's, side by side, each with all its experts."""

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
        return sum(matrix.split.share(cores) for matrix in self.matrices) * (self.projection.experts or 1)

    def placement(self, cores: int) -> dict[str, list[Run]]:
        """Where the features of each role in the checkpoint go."""
        placed, start = {}, 0
        for role, _, split in self.matrices:
            for source in [f"{role}.{expert}" for expert in range(self.projection.experts)] or [role]:
                placed[source] = [run._replace(target=start + run.target) for run in split.runs(cores)]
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

    @property
    def states(self) -> TensorSpec:
        """What the trunks of one forward leave for a head, after a spare row."""
        return TensorSpec(self.dtype, (1 + max(self.slots * self.depth, SCORED_ROWS), self.model.hidden_size))

    def norms(self, layer: int) -> list[Norm]:
        blocks = self.model.layers[layer].blocks
        return [weight for block in blocks for weight in block.weights() if isinstance(weight, Norm)]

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
        """A matrix may come with "<name>_scale", for int8, "<name>_bias", and two for adapters."""
        weights: dict[str, TensorSpec] = {}
        for layer in range(self.model.num_layers):
            weights |= {f"{layer}.{norm.role}": TensorSpec("f32", (norm.size,)) for norm in self.norms(layer)}
            for joined in self.matrices(layer):
                weights |= {f"{layer}.{joined.name}{suffix}": spec for suffix, spec in self._parts(joined)}
        return weights

    @cached_property
    def weights(self) -> dict[str, TensorSpec]:
        """All of them, by the names that graphs know them by."""
        return self.layer_weights | self.head_weights | {FIRST_TOKEN: TensorSpec("s32", (1,))}

    def layer_bytes(self, layer: int) -> int:
        """Of its matrices."""
        return sum(spec.nbytes for joined in self.matrices(layer) for _, spec in self._parts(joined))

    def _parts(self, joined: Joined) -> Iterator[tuple[str, TensorSpec]]:
        projection, hidden, features = joined.projection, self.model.hidden_size, joined.features(self.cores)
        outputs = hidden if projection.is_output else features
        is_quantised = self.config.quantize and not projection.is_small
        yield "", TensorSpec("s8" if is_quantised else self.dtype, (hidden, features))
        if is_quantised:
            yield "_scale", TensorSpec("f32", (outputs,))
        if projection.is_biased:
            yield "_bias", TensorSpec(self.dtype, (outputs,))
        if ranks := self.ranks(joined):
            whole, split = TensorSpec(self.dtype, (hidden, ranks)), TensorSpec(self.dtype, (ranks, features))
            yield from zip(
                ("_lora_a", "_lora_b"),
                (split, whole) if projection.is_output else (whole, split),
                strict=True,
            )
