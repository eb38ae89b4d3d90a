"""Where each of a model's weights lies in a checkpoint."""

from collections.abc import Collection, Mapping

from shard.model.architecture import Architecture
from shard.model.weights import OUTSIDE, Piece, Shape

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
# Multimodal checkpoints use the first three, and a checkpoint of the bare decoder has no prefix.
_PREFIXES = ("language_model.model.", "model.language_model.", "language_model.", "model.", "backbone.", "")
_FROM_TENSORFLOW = (("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))


class TensorMap:
    """`names` are the checkpoint's tensors, which show its prefix and the form of its blocks. `shapes` are
    theirs, where known, and show which way round a stack of experts is stored.

    `ends` has the weights outside the layers, by role. Its "head" is the stored head wherever there is one,
    even in a model whose config says that it is tied, since a head that was trained apart counts. It equals
    "embedding" where only one of a tied pair is stored.
    """

    def __init__(
        self, model: Architecture, names: Collection[str] = (), shapes: Mapping[str, Shape] | None = None
    ) -> None:
        self._model, self._names, self._shapes = model, names, shapes or {}
        embedding, head = model.embedding, model.head.projection.pieces()
        words, own_head = f"{embedding.module}.weight", head["head"].name if head else HEAD
        if model.is_encoder:  # wrappers such as torch.compile put more in front than the family's own prefix
            self.prefix, outer = (_before(ending, names) for ending in (words, own_head))
        else:
            found = (p for p in _PREFIXES if any(n.startswith((f"{p}layers.", p + words)) for n in names))
            self.prefix = next(found, "model.")
            outer = "language_model." if self.prefix == "language_model.model." and HEAD not in names else ""
        self.before_layers = f"{self.prefix}{model.layers_module}."
        self.head_name = outer + own_head  # whether or not it is stored

        inner = {"embedding": Piece(words, (model.vocab_size, model.hidden_size))}
        for role, rows in (("position", embedding.positions), ("token_type", embedding.token_types)):
            if rows:
                inner[role] = Piece(words.replace("word", role), (rows, model.hidden_size))
        if table := embedding.by_layer:
            inner["layer_embedding"] = Piece(
                f"{table.module}.weight", (table.rows, model.num_layers * table.width)
            )
        for norm in filter(None, (embedding.norm, model.head.norm)):
            inner |= norm.pieces()
        self.ends = self._under(self.prefix, inner) | self._under(outer, head)
        if head and model.tied_embeddings and self.head_name not in names:
            self.ends["head"] = self.ends["embedding"]
        elif head and model.tied_embeddings and self.ends["embedding"].name not in names:
            self.ends["embedding"] = self.ends["head"]

    @property
    def vocabulary_name(self) -> str:
        """Of the matrix that gives a decoder's logits, also where its task has no head."""
        is_tied = self._model.tied_embeddings and self.head_name not in self._names
        return self.ends["embedding"].name if is_tied else self.head_name

    def beside(self, ending: str) -> str:
        """The name of a tensor that lies outside the layers, with whatever a checkpoint puts before it."""
        return min(
            (name for name in self._names if f".{name}".endswith(f".{ending}")), key=len, default=ending
        )

    def layer(self, index: int) -> dict[str, Piece]:
        blocks = self._model.layers[index].blocks
        pieces = {role: piece for block in blocks for role, piece in block.pieces(self._names).items()}
        pieces = self._under(f"{self.before_layers}{index}.", pieces)
        stacked = {
            role: one for role, one in pieces.items() if one.expert is not None and len(one.shape) == 2
        }
        firsts = (one for one in stacked.values() if one.expert == 0)
        if any(
            self._shapes.get(one.name) == one.flipped().stored_shape != one.stored_shape for one in firsts
        ):
            pieces |= {role: one.flipped() for role, one in stacked.items()}
        return pieces

    def shapes(self) -> dict[str, Shape]:
        """Every tensor that the text model needs, by its name in the checkpoint."""
        parts = [self.ends, *map(self.layer, range(self._model.num_layers))]
        return {piece.name: piece.stored_shape for part in parts for piece in part.values()}

    def _under(self, start: str, pieces: dict[str, Piece]) -> dict[str, Piece]:
        names = {piece.name for piece in pieces.values()}
        spelt = {
            name: self._spelt(self.prefix + name[1:] if name[0] == OUTSIDE else start + name)
            for name in names
        }
        return {role: Piece(spelt[piece.name], *piece[1:]) for role, piece in pieces.items()}

    def _spelt(self, name: str) -> str:
        others = (name.replace(*pair) for pair in (*_FROM_TENSORFLOW, *self._model.spellings))
        return name if name in self._names else next((each for each in others if each in self._names), name)


def _before(ending: str, names: Collection[str]) -> str:
    return next((name.removesuffix(ending) for name in names if name.endswith(ending)), "")
