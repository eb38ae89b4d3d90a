"""Where each of a model's weights lies in a checkpoint.

A layer's weights go by their roles. Matrices are [outputs, inputs], as transformers stores them.

    attention_norm, mlp_norm              before each block
    q, k, v, o, gate, up, down            each with "<role>_bias" where the model has one
    q_norm, k_norm                        with `qk_norms`
    attention_post_norm, mlp_post_norm    with `sandwich_norms`
    router, gate.<n>, up.<n>, down.<n>    with `experts`, in place of gate, up and down
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from shard.families.architecture import Architecture

Shape = tuple[int, ...]
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
# Multimodal checkpoints use the first three, and a checkpoint of the bare decoder has no prefix.
_PREFIXES = ("language_model.model.", "model.language_model.", "language_model.", "model.", "")


class Piece(NamedTuple):
    """A weight is `checkpoint[name][index]`: the whole of a stored tensor, or some of its rows."""

    name: str
    stored_shape: Shape
    index: tuple[int | slice, ...] = (slice(None),)  # type: ignore[assignment]

    @property
    def shape(self) -> Shape:
        rows, *rest = self.stored_shape[len(self.index) - 1 :]
        part = self.index[-1]
        return (len(range(rows)[part]), *rest) if isinstance(part, slice) else tuple(rest)


class TensorMap:
    """`names` are the checkpoint's tensors, which show its prefix and the form of its experts.

    `head` is the stored head wherever there is one, even in a model whose config says that it is tied,
    since a head that was trained apart counts. It equals `embedding` where only one of a tied pair is stored.
    """

    def __init__(self, architecture: Architecture, names: Collection[str] = ()) -> None:
        self._model = architecture
        self.prefix = next(
            (p for p in _PREFIXES if any(n.startswith((f"{p}layers.", p + EMBEDDING)) for n in names)),
            "model.",
        )
        self._stacked_experts = any(name.endswith(".experts.gate_up_proj") for name in names)
        self._experts_in_mlp = any(".mlp.experts." in name for name in names)
        table = (architecture.vocab_size, architecture.hidden_size)
        nested = self.prefix == "language_model.model." and HEAD not in names
        self.head_name = head = f"language_model.{HEAD}" if nested else HEAD  # whether or not it is stored
        self.embedding, self.head = Piece(self.prefix + EMBEDDING, table), Piece(head, table)
        if architecture.tied_embeddings and head not in names:
            self.head = self.embedding
        elif architecture.tied_embeddings and self.embedding.name not in names:
            self.embedding = self.head
        self.final_norm = Piece(f"{self.prefix}norm.weight", table[1:])

    def layer(self, index: int) -> dict[str, Piece]:
        pieces = self._norms() | self._attention() | (self._experts() if self._model.experts else self._mlp())
        start = f"{self.prefix}layers.{index}."
        return {role: piece._replace(name=start + piece.name) for role, piece in pieces.items()}

    def shapes(self) -> dict[str, Shape]:
        """Every tensor that the text model needs, by its name in the checkpoint."""
        pieces = [piece for index in range(self._model.num_layers) for piece in self.layer(index).values()]
        return {p.name: p.stored_shape for p in (self.embedding, self.final_norm, *pieces, self.head)}

    def _norms(self) -> dict[str, Piece]:
        model = self._model
        names = {"attention_norm": "input", "mlp_norm": "post_attention"}
        if model.sandwich_norms:
            names |= {
                "attention_post_norm": "post_attention",
                "mlp_norm": "pre_feedforward",
                "mlp_post_norm": "post_feedforward",
            }
        norms = {
            role: Piece(f"{name}_layernorm.weight", (model.hidden_size,)) for role, name in names.items()
        }
        for role in ("q_norm", "k_norm") if model.qk_norms else ():
            norms[role] = Piece(f"self_attn.{role}.weight", (model.head_dim,))
        return norms

    def _attention(self) -> dict[str, Piece]:
        model = self._model
        queries, keys = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
        rows = {"q": queries, "k": keys, "v": keys}
        output = _separate("self_attn", {"o": model.hidden_size}, queries, model.output_bias)
        if model.stored_fused:
            return _fused("self_attn.qkv_proj.weight", rows, model.hidden_size) | output
        return _separate("self_attn", rows, model.hidden_size, model.qkv_bias) | output

    def _mlp(self) -> dict[str, Piece]:
        model = self._model
        rows = dict.fromkeys(("gate", "up"), model.intermediate_size)
        down = _separate("mlp", {"down": model.hidden_size}, model.intermediate_size, model.mlp_bias)
        if model.stored_fused:
            return _fused("mlp.gate_up_proj.weight", rows, model.hidden_size) | down
        return _separate("mlp", rows, model.hidden_size, model.mlp_bias) | down

    def _experts(self) -> dict[str, Piece]:
        """Published checkpoints hold three matrices for each expert. transformers 5 can also stack them."""
        count, hidden, inner = self._model.experts, self._model.hidden_size, self._model.intermediate_size
        block = "mlp" if self._experts_in_mlp else "block_sparse_moe"
        pieces = {"router": Piece(f"{block}.gate.weight", (count, hidden))}
        for n in range(count):
            if self._stacked_experts:
                gate_up = (f"{block}.experts.gate_up_proj", (count, 2 * inner, hidden))
                gate, up = (
                    Piece(*gate_up, (n, slice(0, inner))),
                    Piece(*gate_up, (n, slice(inner, 2 * inner))),
                )
                down = Piece(f"{block}.experts.down_proj", (count, hidden, inner), (n, slice(None)))
            else:
                gate, up = (Piece(f"{block}.experts.{n}.{w}.weight", (inner, hidden)) for w in ("w1", "w3"))
                down = Piece(f"{block}.experts.{n}.w2.weight", (hidden, inner))
            pieces |= {f"gate.{n}": gate, f"up.{n}": up, f"down.{n}": down}
        return pieces


def parameter_count(architecture: Architecture) -> int:
    """Of the text model, with tied embeddings counted once, as transformers counts."""
    return sum(math.prod(shape) for shape in TensorMap(architecture).shapes().values())


def _separate(block: str, rows: dict[str, int], inputs: int, biased: bool) -> dict[str, Piece]:
    pieces = {role: Piece(f"{block}.{role}_proj.weight", (count, inputs)) for role, count in rows.items()}
    if biased:
        pieces |= {f"{role}_bias": Piece(f"{block}.{role}_proj.bias", (n,)) for role, n in rows.items()}
    return pieces


def _fused(name: str, rows: dict[str, int], inputs: int) -> dict[str, Piece]:
    shape, start = (sum(rows.values()), inputs), 0
    return {role: Piece(name, shape, (slice(start, start := start + count),)) for role, count in rows.items()}
