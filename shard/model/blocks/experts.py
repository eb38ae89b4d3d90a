"""A mixture of experts. A router's softmax picks some for each token, whose shares are scaled to sum to 1."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from shard.model.blocks.base import Block
from shard.model.blocks.mlp import GatedMlp
from shard.model.ops import Ops, V
from shard.model.splits import Whole
from shard.model.weights import Matrix, Norm, Piece, Projection, Rows, Weight

_STORED = {"gate": "w1", "up": "w3", "down": "w2"}


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    experts: int
    experts_per_token: int
    expert: GatedMlp  # what each of them is, with no norms

    @cached_property
    def router(self) -> Projection:
        return Projection((Matrix("router", "gate", Whole(self.experts)),), self.hidden_size)

    def own_weights(self) -> tuple[Weight, ...]:
        return self.router, *(replace(each, experts=self.experts) for each in self.expert.projections())

    def apply(self, ops: Ops[V], x: V) -> V:
        return ops.experts(x, self)

    def pieces(self, names: Collection[str]) -> dict[str, Piece]:
        """Published checkpoints hold three matrices for each expert. transformers 5 can also stack them."""
        count, hidden, inner = self.experts, self.hidden_size, self.expert.intermediate_size
        block = "mlp" if any(".mlp.experts." in name for name in names) else "block_sparse_moe"
        is_stacked = any(name.endswith(".experts.gate_up_proj") for name in names)
        stacks = {
            "gate": ("gate_up_proj", (count, 2 * inner, hidden), Rows(2 * inner, range(inner))),
            "up": ("gate_up_proj", (count, 2 * inner, hidden), Rows(2 * inner, range(inner, 2 * inner))),
            "down": ("down_proj", (count, hidden, inner), None),
        }
        norms = (weight for weight in self.weights() if isinstance(weight, Norm))
        pieces = {role: piece for norm in norms for role, piece in norm.pieces().items()}
        pieces["router"] = Piece(f"{block}.gate.weight", (count, hidden))
        for number in range(count):
            for role, (name, shape, rows) in stacks.items():
                piece = Piece(f"{block}.experts.{name}", shape, rows, expert=number)
                apart = Piece(f"{block}.experts.{number}.{_STORED[role]}.weight", piece.shape)
                pieces[f"{role}.{number}"] = piece if is_stacked else apart
        return pieces
