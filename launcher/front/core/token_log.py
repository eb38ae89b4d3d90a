"""A sequence's tokens in columns, which take a twentieth of the memory of as many records."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import overload

from shard.types import Generation, Token


class TokenLog(Sequence[Generation]):
    def __init__(self) -> None:
        # An entry for each token, followed by one for each of its alternatives.
        self._ids, self._logprobs, self._specials = array("I"), array("f"), array("B")  # as on the wire
        self._texts: list[str] = []
        self._starts = array("I", [0])
        self._whole: dict[int, Generation] = {}  # those that say more, as the first and the last may

    def append(self, generation: Generation) -> None:
        if generation.generated_text or generation.prefill_tokens or generation.cached_tokens:
            self._whole[len(self)] = generation
        for id_, logprob, text, special in (generation.token, *generation.top_tokens):
            self._ids.append(id_)
            self._logprobs.append(logprob)
            self._texts.append(sys.intern(text))
            self._specials.append(special)
        self._starts.append(len(self._ids))

    def truncate(self, count: int) -> None:
        del self._starts[count + 1 :]
        for column in (self._ids, self._logprobs, self._texts, self._specials):
            del column[self._starts[-1] :]
        self._whole = {index: each for index, each in self._whole.items() if index < count}

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __iter__(self) -> Iterator[Generation]:
        return map(self._generation, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Generation: ...
    @overload
    def __getitem__(self, index: slice) -> list[Generation]: ...
    def __getitem__(self, index: int | slice) -> Generation | list[Generation]:
        chosen = range(len(self))[index]
        return self._generation(chosen) if isinstance(chosen, int) else [*map(self._generation, chosen)]

    def _generation(self, index: int) -> Generation:
        if whole := self._whole.get(index):
            return whole
        start, end = self._starts[index], self._starts[index + 1]
        return Generation(0, self._token(start), None, tuple(map(self._token, range(start + 1, end))))

    def _token(self, entry: int) -> Token:
        return Token(self._ids[entry], self._logprobs[entry], self._texts[entry], bool(self._specials[entry]))
