"""A question and its context cut into overlapping windows, and the best answers from their logits.

Both are done as transformers 4.47's pipeline does them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from tokenizers import Tokenizer
from typing_extensions import TypedDict  # before Python 3.12, pydantic reads only this one

from shard.backends.base import Rows, Window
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


class Answer(TypedDict):
    score: float
    start: int  # in characters of the context
    end: int
    answer: str


class Search(NamedTuple):
    top_k: int = 1
    max_answer_len: int = 15  # in tokens
    handle_impossible_answer: bool = False
    align_to_words: bool = True


def best_answers(passage: Passage, logits: Sequence[Rows], search: Search) -> list[Answer]:
    """The likeliest first. A span that lies in two windows is scored, and may be listed, once for each."""
    found: list[tuple[float, int, int]] = []
    unanswerable = 1.0
    for number, scores in enumerate(logits):
        cut = passage.cut(number)
        inside = slice(passage.lead, passage.lead + cut.stop - cut.start)
        chances = _chances(passage.window(number)[0], inside, scores)
        # A model says "no answer here" by pointing at the first token. One window with an answer is enough.
        unanswerable = min(unanswerable, float(chances[0].prod()))
        for score, first, last in _best_spans(chances[inside], search):
            found.append((score, *_characters(passage, cut, first, last, search.align_to_words)))
    if search.handle_impossible_answer:
        found.append((unanswerable, 0, 0))
    found.sort(key=lambda span: -span[0])
    return [
        Answer(score=score, start=start, end=end, answer=passage.context[start:end])
        for score, start, end in found[: search.top_k]
    ]


def _chances(ids: NDArray[np.int32], context: slice, logits: Rows) -> Rows:
    """A softmax over the context and the window's opening token, wherever that stands."""
    competes = ids == ids[0]
    competes[context] = True
    masked = np.where(competes[:, None], logits, np.float32(-np.inf))
    weights = np.exp(masked - masked.max(0))
    return weights / weights.sum(0)


def _best_spans(chances: Rows, search: Search) -> Iterator[tuple[float, int, int]]:
    """The score, first token and last token of a window's best spans."""
    count = len(chances)
    longest = min(search.max_answer_len, count)
    ends = sliding_window_view(np.pad(chances[:, 1], (0, longest - 1)), longest)
    scores = chances[:, :1] * ends  # [first token, further tokens]
    scores[np.add.outer(np.arange(count), np.arange(longest)) >= count] = -1
    flat = scores.ravel()
    least = np.partition(flat, -min(search.top_k, flat.size))[-min(search.top_k, flat.size)]
    best = np.flatnonzero(flat >= max(least, 0))
    for index in best[np.argsort(-flat[best], kind="stable")][: search.top_k].tolist():
        first, further = divmod(index, longest)
        yield float(flat[index]), first, first + further


def _characters(passage: Passage, cut: Cut, first: int, last: int, whole_words: bool) -> tuple[int, int]:
    words, offsets = passage.words[cut.start : cut.stop], passage.offsets[cut.start : cut.stop]
    if whole_words:
        first = int(np.searchsorted(words, words[first]))
        last = int(np.searchsorted(words, words[last], "right")) - 1
    return int(offsets[first, 0]), int(offsets[last, 1])
