"""A JSON grammar inside a model's own way of writing tool calls."""

from collections.abc import Sequence

import numpy as np

from shard.sampling.filters import Positions
from shard.sampling.grammar import Constraint
from shard.text import TextStream, Vocabulary
from shard.types import Embedding


def _squeezed(text: str) -> str:
    return "".join(text.split())


class EmbeddedGrammar:
    """The output is either free, and watched for a cue, or inside a value that the grammar holds."""

    def __init__(
        self, grammar: Constraint, embedding: Embedding, vocabulary: Vocabulary, prompt: Sequence[int]
    ) -> None:
        self._unused = grammar
        self._value = None if embedding.waits else grammar.copy()
        self._cues = {_squeezed(cue): cue for cue in embedding.cues}
        self._cue_lengths = sorted(set(map(len, self._cues)), reverse=True)
        self._longest = max(self._cue_lengths, default=0)
        self._repeats = embedding.repeats
        self._stream = TextStream(vocabulary, prompt)
        self._seen = ""  # without white space: the end of the free text, or the start of the value
        self._is_framed = embedding.waits  # the model writes more than bare JSON
        # What is left of each opening that the output has followed so far.
        self._openings = [vocabulary.encode(text, False) for text in embedding.openings if self._value]
        self._may_begin = True

    def allowed_ids(self) -> Positions | None:
        if self._value is None:
            return None
        further = np.unique(np.array([rest[0] for rest in self._openings if rest], np.intp))
        if not self._may_begin:
            return further
        return np.union1d(self._value.allowed_ids(), further) if len(further) else self._value.allowed_ids()

    def advance(self, token: int) -> None:
        text = self._stream.push(token)
        self._openings = [rest[1:] for rest in self._openings if rest[:1] == [token]]
        if self._openings:
            self._may_begin = [] in self._openings
            self._is_framed |= bool(text.strip())
        elif self._value is None:
            self._watch(text)
        else:
            self._value.advance(token)
            self._seen = (self._seen + _squeezed(text))[: self._longest]
            if self._repeats and self._is_framed and self._value.is_complete and self._began_with_a_cue():
                self._value, self._seen = None, ""

    def _began_with_a_cue(self) -> bool:
        return any(self._seen[:length] in self._cues for length in self._cue_lengths)

    def _watch(self, text: str) -> None:
        for place, character in enumerate(text, 1):
            self._seen = (self._seen + character.strip())[-self._longest :]
            for length in self._cue_lengths:
                if cue := self._cues.get(self._seen[-length:]):
                    value = self._unused.copy()
                    if value.advance_by_text(cue + text[place:]):
                        self._value, self._seen = value, _squeezed(cue)
                        return
