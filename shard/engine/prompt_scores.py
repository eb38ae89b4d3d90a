"""A prompt's tokens with their logprobs, spelt as each chunk is scored so that no step pays for them all."""

import math
from collections.abc import Iterable, Sequence

from shard.text import Vocabulary
from shard.types import Token


class PromptScores:
    def __init__(self, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self._vocabulary = vocabulary
        self._unscored = zip(prompt, vocabulary.spellings(prompt), strict=True)
        self._tokens: list[Token] = []
        self._rivals: list[tuple[Token, ...]] = []
        self.add([math.nan])  # nothing predicts the first token

    def add(self, logprobs: Iterable[float], likeliest: Sequence[list[tuple[int, float]]] = ()) -> None:
        special, alone = self._vocabulary.special_ids, self._vocabulary.token
        for logprob, (id_, text) in zip(logprobs, self._unscored, strict=False):
            self._tokens.append(Token(id_, logprob, text, id_ in special))
        self._rivals += (tuple(alone(*each) for each in row) for row in likeliest)

    def take(self) -> tuple[tuple[Token, ...], tuple[tuple[Token, ...], ...]]:
        """The tokens and the rows of alternatives that were added since the last call."""
        taken = tuple(self._tokens), tuple(self._rivals)
        self._tokens, self._rivals = [], []
        return taken
