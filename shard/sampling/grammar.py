"""Constrained decoding through llguidance."""

import contextlib
import copy
import hashlib
import re
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from shard.grammar.matcher import start, take
from shard.grammar.worker import Worker, WorkerError
from shard.limits import MAX_GRAMMAR_CHARACTERS
from shard.sampling.filters import Positions
from shard.types import GrammarType, RequestError

COMPILE_SECONDS = 0.7  # of CPU
STEP_SECONDS = 0.02  # of CPU a token, on average, once a request has used up _SPARE_SECONDS more

_SPARE_SECONDS = 2.0
_CACHED_GRAMMARS = 64
_CACHED_SECONDS = 1.0  # a second of compiling builds at most about 120 MB
_LONGEST_CAUSE = 300

_Answer = TypeVar("_Answer")
_Key = tuple[str, GrammarType, bytes]


@dataclass
class _Allowance:
    seconds: float


class _Compiled:
    """A grammar and a matcher at its start.

    Copies of a matcher share a table of states, which grows as they are used. Once it is full they all
    fail, so the matcher is then spoilt, and a new one is made.
    """

    def __init__(self, grammar: str, tokenizer: LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self._grammar = grammar
        self._matcher: LLMatcher | None = None

    def at_start(self) -> LLMatcher:
        if (matcher := self._matcher) is None:
            matcher = self._matcher = start(self._grammar, self.tokenizer)  # lets other threads run
        return matcher

    def spoil(self) -> None:
        self._matcher = None


class Constraint:
    """One request's position in its grammar."""

    def __init__(self, compiled: _Compiled, eos_ids: list[int], vocab_size: int) -> None:
        self._compiled = compiled
        self._origin = compiled.at_start()
        self._matcher = self._origin.deep_copy()
        self._tokens: list[int] = []
        self._eos_ids = eos_ids
        self._vocab_size = vocab_size
        self._allowance = _Allowance(_SPARE_SECONDS)

    def allowed_ids(self) -> Positions:
        started = time.thread_time()
        bits = np.frombuffer(self._ask(LLMatcher.compute_bitmask), np.uint8)
        self._allowance.seconds += STEP_SECONDS - (time.thread_time() - started)
        if self._allowance.seconds < 0:  # every other request in the batch waits too
            raise _unusable(f"following it takes more than {STEP_SECONDS * 1000:g} ms a token; simplify it")
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        allowed[self._eos_ids] = self._matcher.is_accepting()
        ids = allowed.nonzero()[0]
        if len(ids) <= 1:
            ids = self._spell_out(ids)
        if not len(ids):
            raise _unusable("no token of this model can continue it")
        return ids

    def _spell_out(self, ids: Positions) -> Positions:
        """llguidance tokenises fixed text itself, and then rejects an added token such as <think>."""
        fixed = self._matcher.compute_ff_bytes()
        if not fixed or self._matcher.validate_tokens(ids.tolist()):
            return ids
        return np.array(self._compiled.tokenizer.tokenize_bytes(fixed[:1]), np.intp)

    def advance(self, token: int) -> None:
        if token not in self._eos_ids:
            self._ask(lambda matcher: matcher.consume_token(token))
            self._tokens.append(token)

    def advance_by_text(self, text: str) -> bool:
        """False, and of no further use, if the grammar does not allow the text."""
        tokens = self._compiled.tokenizer.tokenize_bytes(text.encode())
        taken = self._ask(lambda matcher: take(matcher, tokens))
        self._tokens += tokens[:taken]
        return taken == len(tokens)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def copy(self) -> "Constraint":
        """For a further value of the same request, with which it shares the allowance of time."""
        twin = copy.copy(self)
        twin._matcher, twin._tokens = self._matcher.deep_copy(), self._tokens.copy()
        return twin

    def _ask(self, question: Callable[[LLMatcher], _Answer], is_retry: bool = False) -> _Answer:
        if (origin := self._compiled.at_start()) is not self._origin:
            self._origin, self._matcher = origin, origin.deep_copy()
            self._matcher.consume_tokens(self._tokens)
        answer = question(self._matcher)
        if not (error := self._matcher.get_error()):
            return answer
        self._compiled.spoil()
        if is_retry:
            raise _unusable(error)
        return self._ask(question, is_retry=True)


class _Remembered(NamedTuple):
    outcome: _Compiled | str  # or why it cannot be
    seconds: float  # stands for the matcher's memory, which llguidance does not report


class GrammarCompiler:
    """Compiles grammars within limits of size, time and memory, and remembers the outcome, failures too.

    Any thread may call it. One grammar compiles at a time, and a remembered one does not wait for that.
    """

    def __init__(self, tokenizer_json: Callable[[], str], eos_ids: Collection[int], vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._eos_ids = sorted(eos_ids)
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._worker = Worker()
        self._compiling = threading.Lock()
        self._cache: dict[_Key, _Remembered] = {}  # least recently used first
        self._cache_lock = threading.Lock()

    def prepare(self) -> None:
        """Index the vocabulary now, as the first grammar otherwise does while it holds the interpreter."""
        with self._compiling, contextlib.suppress(RequestError):  # each request with a grammar will be told
            self._load_tokenizer()

    def constraint(self, kind: GrammarType, text: str, scope: str = "") -> Constraint:
        """Each scope compiles its own, since a quick start would show that another had sent the same."""
        if kind is GrammarType.NONE:
            raise _unusable("its grammar_type is not set")
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise _unusable(f"it has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
        key = scope, kind, hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        if not (compiled := self._recall(key)):
            with self._compiling:
                compiled = self._recall(key) or self._remember(key, self._compile(kind, text))
        if isinstance(compiled.outcome, str):
            raise RequestError(compiled.outcome)
        return Constraint(compiled.outcome, self._eos_ids, self._vocab_size)

    def _recall(self, key: _Key) -> _Remembered | None:
        with self._cache_lock:
            if compiled := self._cache.pop(key, None):
                self._cache[key] = compiled
            return compiled

    def _remember(self, key: _Key, compiled: _Remembered) -> _Remembered:
        with self._cache_lock:
            cache = self._cache
            while cache and (
                len(cache) >= _CACHED_GRAMMARS
                or sum(kept.seconds for kept in cache.values()) + compiled.seconds > _CACHED_SECONDS
            ):
                del cache[next(iter(cache))]
            cache[key] = compiled
        return compiled

    def _compile(self, kind: GrammarType, text: str) -> _Remembered:
        tokenizer = self._load_tokenizer()
        try:
            grammar, refusal = self._worker.translate(text, kind is GrammarType.REGEX, COMPILE_SECONDS)
        except WorkerError as error:
            raise _unusable(f"{error}; send the request again") from error
        if grammar:
            started, compiled = time.thread_time(), _Compiled(grammar, tokenizer)
            if not (refusal := compiled.at_start().get_error()):
                return _Remembered(compiled, time.thread_time() - started)
        return _Remembered(str(_unusable(refusal)), 0)

    def _load_tokenizer(self) -> LLTokenizer:
        if self._tokenizer is None:
            if not self._eos_ids:
                raise _unusable("the model has no EOS token to end it with")
            try:
                self._tokenizer = LLTokenizer(self._tokenizer_json(), eos_token=self._eos_ids[0])
            except ValueError as error:
                raise _unusable(f"this model's tokenizer does not support grammars: {error}") from error
        return self._tokenizer


def _unusable(cause: str) -> RequestError:
    """The cause may quote the client's text, so it is made one short line of printable characters."""
    if cause.startswith("panic"):  # llguidance has run out of numbers for its symbols
        cause = "it is too large to compile; simplify it"
    # llguidance also points into the text that we gave it, which the user never wrote.
    cause = re.split(r"\n {0,9}(?:[0-9]{1,9} \| start:|while processing )", cause, maxsplit=1)[0]
    summary = " ".join(re.sub(r"\Aat [0-9]{1,9}\([0-9]{1,9}\): ", "", _shortened(cause, 4000)).split())
    summary = summary.removesuffix(" <non-verbose/>").replace("NoExtensionBias", "no text can match it")
    printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in summary)
    return RequestError(f"The grammar cannot be used: {_shortened(printable, _LONGEST_CAUSE)}")


def _shortened(text: str, most: int) -> str:
    """llguidance quotes the grammar between its headline and its reason."""
    return text if len(text) <= most else f"{text[: most * 2 // 5]} ... {text[-most * 3 // 5 :]}"
