"""One request's position in its grammar, which llguidance follows in each of its widths at once."""

import re
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from shard.grammar.matcher import gives_up, start, take
from shard.grammar.widths import THOUGHT, Source, Width
from shard.sampling.filters import Positions
from shard.types import RequestError

STEP_SECONDS = 0.02  # of CPU a token, on average, once a request has used up _SPARE_SECONDS more

_SPARE_SECONDS = 2.0
_LONGEST_CAUSE = 300

_Answer = TypeVar("_Answer")


class Tokens:
    """A vocabulary as grammars read it: a special token is its text, so a tag may be spelt in any way."""

    def __init__(self, tokenizer_json: str, eos_ids: Collection[int], vocab_size: int) -> None:
        self.eos_ids = sorted(eos_ids)
        self.vocab_size = vocab_size
        theirs = LLTokenizer(tokenizer_json, eos_token=self.eos_ids[0], slices=[])
        ids = range(min(theirs.vocab_size, vocab_size))
        # llguidance keeps the byte 0xFF for itself. No text holds 0xFE either.
        self.tokens = [theirs.decode_bytes([id_]).replace(b"\xff", b"\xfe") or b"\xfe" for id_ in ids]
        self.special = np.flatnonzero([theirs.is_special_token(id_) for id_ in ids])
        self.is_blank = np.zeros(vocab_size, bool)
        self.is_blank[: len(ids)] = [text.isspace() for text in self.tokens]
        # These have no text. They are allowed where the output may end.
        self.silent = {*self.eos_ids, *range(len(ids), vocab_size)}
        self.silent |= {id_ for id_ in ids if self.tokens[id_] == b"<[%d]>" % id_}
        self.eos_token_id, self.bos_token_id = self.eos_ids[0], None  # as TokenizerWrapper wants them
        self.unspelt = np.fromiter(self.silent.intersection(ids), np.intp)
        for id_ in self.unspelt.tolist():
            self.tokens[id_] = b"\xff<[%d]>" % id_
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """llguidance would tokenise only text that it forces, and our grammars force none."""
        return []


class Compiled:
    """A grammar and a matcher at its start.

    Copies of a matcher share a table of states, which grows as they are used. Once it is full they all
    fail, so the matcher is then spoilt, and a new one is made.
    """

    def __init__(self, grammar: str, width: Width, tokenizer: LLTokenizer, step_items: int) -> None:
        self.width = width
        self._start = partial(start, grammar, tokenizer, items=step_items)
        self._matcher: LLMatcher | None = None

    def at_start(self) -> LLMatcher:
        if (matcher := self._matcher) is None:
            matcher = self._matcher = self._start()  # lets other threads run
        return matcher

    def spoil(self) -> None:
        self._matcher = None


class _Track:
    def __init__(self, compiled: Compiled, history: list[int]) -> None:
        self.width = compiled.width
        self._compiled, self._history = compiled, history
        self._origin = compiled.at_start()
        self._matcher = self._origin.deep_copy()

    def ask(self, question: Callable[[LLMatcher], _Answer], is_retry: bool = False) -> _Answer:
        if (origin := self._compiled.at_start()) is not self._origin:
            self._origin, self._matcher = origin, origin.deep_copy()
            self._matcher.consume_tokens(self._history)
        answer = question(self._matcher)
        if not (error := self._matcher.get_error()):
            return answer
        self._compiled.spoil()
        if is_retry:
            raise unusable(error)
        return self.ask(question, is_retry=True)


class Constraint:
    def __init__(self, source: Source, grammars: Sequence[Compiled], tokens: Tokens) -> None:
        """`grammars` are in order of width."""
        self.is_masking = not (source.frames or source.after)
        self._source, self._tokens = source, tokens
        self._history: list[int] = []
        self._tracks = [_Track(each, self._history) for each in grammars]
        self._spare_seconds = _SPARE_SECONDS

    def takes(self, token: int) -> bool:
        """Advances by the token, if the grammar allows it."""
        if token in self._tokens.silent:
            return self._may_end(self._tracks)
        started = time.thread_time()
        taking = [track for track in self._tracks if self._advances(track, token)]
        self._spend(time.thread_time() - started - STEP_SECONDS * bool(taking))
        if taking:
            # Widths that are slow to follow are given up, the widest first, before the request is.
            quick = [each for each in taking if self._spare_seconds >= each.width * _SPARE_SECONDS / 4]
            self._tracks = quick or taking
            self._history.append(token)
            if not (self.is_masking or self._source.frames):
                self.is_masking = taking[0].ask(lambda matcher: matcher.get_capture(THOUGHT)) is not None
        return bool(taking)

    def allowed_ids(self, wish: int) -> Positions:
        """`wish` is the model's own choice. If the grammar does not allow it, the model is led."""
        started = time.thread_time()
        allowed = self._granting_mask(wish) if self.is_masking else None
        if allowed is None:
            self._tracks = [track for track in self._tracks if track.width < Width.OPEN] or self._tracks
            allowed = self._mask([track for track in self._tracks if track.width == self._tracks[0].width])
            if self._would_pad(allowed) and (others := allowed & ~self._tokens.is_blank).any():
                allowed = others
        self._spend(time.thread_time() - started)
        if not len(ids := allowed.nonzero()[0]):
            raise unusable("no token of this model can continue it")
        return ids

    def _advances(self, track: _Track, token: int) -> bool:
        try:
            return bool(track.ask(lambda matcher: take(matcher, [token])))
        except RequestError:  # llguidance has given up on it, but a narrower one may do
            if track.width == self._tracks[0].width:
                raise
            return False

    def _granting_mask(self, wish: int) -> np.ndarray | None:
        """That of the widest track, if it allows the wish."""
        widest = self._tracks[-1]
        try:
            return self._mask([widest]) if self._grants(widest, wish) else None
        except RequestError:
            if len(self._tracks) == 1:
                raise
            self._tracks.pop()
            return self._granting_mask(wish)

    def _grants(self, track: _Track, token: int) -> bool:
        if token in self._tokens.silent:
            return self._may_end([track])
        return bool(track.ask(lambda matcher: matcher.validate_tokens([token])))

    def _may_end(self, tracks: list[_Track]) -> bool:
        return any(track.ask(LLMatcher.is_accepting) for track in tracks)

    def _mask(self, tracks: list[_Track]) -> np.ndarray:
        bits = np.bitwise_or.reduce(
            [np.frombuffer(each.ask(LLMatcher.compute_bitmask), np.uint8) for each in tracks]
        )
        allowed = np.unpackbits(bits, count=self._tokens.vocab_size, bitorder="little").view(bool)
        allowed[self._tokens.unspelt] = False  # which a negation in Lark would match
        if self.is_masking:  # the output's text would lack them
            allowed[self._tokens.special] = False
        allowed[self._tokens.eos_ids] = self._may_end(tracks)
        return allowed

    def _would_pad(self, allowed: np.ndarray) -> bool:
        """White space is all that is left of a model's wish in many places, and it would use it all up."""
        if self._source.kind.is_exact:
            return False
        is_at_an_end = not self._history or allowed[self._tokens.eos_ids[0]]
        return bool(is_at_an_end or self._tokens.tokens[self._history[-1]][-1:].isspace())

    def _spend(self, seconds: float) -> None:
        self._spare_seconds -= seconds
        if self._spare_seconds < 0:  # every other request in the batch waits too
            raise unusable(f"following it takes more than {STEP_SECONDS * 1000:g} ms a token; simplify it")


def unusable(cause: str) -> RequestError:
    """The cause may quote the client's text, so it is made one short line of printable characters."""
    if gives_up(cause):
        cause = "it is too large or too involved to follow; simplify it"
    # llguidance also points into the text that we gave it, which the user never wrote.
    cause = re.split(r"\n {0,9}(?:[0-9]{1,9} \| |while processing )", cause, maxsplit=1)[0]
    summary = " ".join(re.sub(r"\Aat [0-9]{1,9}\([0-9]{1,9}\): ", "", _shortened(cause, 4000)).split())
    summary = summary.removesuffix(" <non-verbose/>").replace("NoExtensionBias", "no text can match it")
    printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in summary)
    return RequestError(f"The grammar cannot be used: {_shortened(printable, _LONGEST_CAUSE)}")


def _shortened(text: str, most: int) -> str:
    """llguidance quotes the grammar between its headline and its reason."""
    return text if len(text) <= most else f"{text[: most * 2 // 5]} ... {text[-most * 3 // 5 :]}"
