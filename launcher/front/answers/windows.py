"""A question and its context as tokens, cut into overlapping windows as transformers' pipeline cuts them."""

from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from shard.backends.base import Window
from shard.types import RequestError

_DEFAULT_STRIDE = 128


class Cut(NamedTuple):
    """The tokens of the context that one window holds."""

    start: int
    stop: int


class Passage:
    """Every window has the same `lead` tokens, with the question, before its cut of the context."""

    def __init__(
        self, tokenizer: Tokenizer, question: str, context: str, length: int, stride: int | None = None
    ) -> None:
        """A window has up to `length` tokens, and shares `stride` tokens of the context with the next."""
        (encoding,) = tokenizer.encode_batch([(question, context)])  # unlike `encode`, it frees the GIL
        sides = encoding.sequence_ids
        for side, name in enumerate(("question", "context")):
            if side not in sides:
                raise RequestError(f"`{name}` has no text that the model can read")
        self.context = context
        self.lead, count = sides.index(1), sides.count(1)
        self._end = self.lead + count
        self.tokens: Window = np.array([encoding.ids, encoding.type_ids], np.int32)
        self.offsets = np.array(encoding.offsets[self.lead : self._end], np.int32)  # in characters
        self.words = np.array(encoding.word_ids[self.lead : self._end], np.int32)

        fixed = len(sides) - count
        self._room = min(length - fixed, count)
        stride = min(length // 2, _DEFAULT_STRIDE) if stride is None else stride
        if self._room < 1:
            raise RequestError(
                f"`question` takes {fixed} tokens with its separators, which leaves no room for the context "
                f"in a window of {length}: shorten it"
            )
        if stride >= self._room < count:
            raise RequestError(
                f"`question` leaves {self._room} of a window's {length} tokens for the context, and windows "
                f"overlap by `doc_stride`, which is {stride}: shorten the question, or set `doc_stride` "
                f"below {self._room}"
            )
        self._starts = range(0, count - stride, self._room - stride) if self._room < count else range(1)

    def __len__(self) -> int:
        return len(self._starts)

    def cut(self, number: int) -> Cut:
        start = self._starts[number]
        return Cut(start, min(start + self._room, len(self.words)))

    def window(self, number: int) -> Window:
        start, stop = (self.lead + edge for edge in self.cut(number))
        tokens = self.tokens
        return np.hstack([tokens[:, : self.lead], tokens[:, start:stop], tokens[:, self._end :]])
