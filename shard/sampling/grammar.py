"""Constrained decoding through llguidance."""

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shard.sampling.dialects import close_objects, rust_regex
from shard.sampling.filters import Positions
from shard.types import GrammarType, RequestError

MAX_GRAMMAR_CHARACTERS = 500_000
COMPILE_SECONDS = 2.0

_CACHED_GRAMMARS = 64
# Verbose errors quote the text generated so far, and errors are logged.
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """One request's position in its grammar."""

    def __init__(self, matcher: LLMatcher, eos_ids: list[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._eos_ids = eos_ids
        self._vocab_size = vocab_size

    def allowed_ids(self) -> Positions:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_on_error()
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        allowed[self._eos_ids] = self._matcher.is_accepting()
        ids = allowed.nonzero()[0]
        if not len(ids):
            raise _unusable("no token of this model can continue it")
        return ids

    def advance(self, token: int) -> None:
        if token not in self._eos_ids:
            self._matcher.consume_token(token)
            self._raise_on_error()

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())


class GrammarCompiler:
    """Compiles grammars within limits of size and time, and remembers the outcome, failures too."""

    def __init__(self, tokenizer_json: Callable[[], str], eos_ids: Collection[int], vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._eos_ids = sorted(eos_ids)
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._compiled: OrderedDict[tuple[GrammarType, str], Future[LLMatcher | str]] = OrderedDict()
        self._lock = threading.Lock()

    def constraint(self, kind: GrammarType, text: str) -> Constraint:
        if kind is GrammarType.NONE:
            raise _unusable("its grammar_type is not set")
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise _unusable(f"it has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
        compiled, allowance = self._find_or_start(kind, text)
        try:
            outcome = compiled.result(allowance)
        except FutureTimeout:
            raise _unusable(f"compiling it takes more than {COMPILE_SECONDS:g} s; simplify it") from None
        if isinstance(outcome, str):
            raise _unusable(outcome)
        return Constraint(outcome.deep_copy(), self._eos_ids, self._vocab_size)

    def _find_or_start(self, kind: GrammarType, text: str) -> tuple["Future[LLMatcher | str]", float]:
        """The compilation, and how long to wait for it. A slow grammar holds the batch up only once."""
        with self._lock:
            if (kind, text) in self._compiled:
                self._compiled.move_to_end((kind, text))
                return self._compiled[kind, text], 0.0
            tokenizer = self._load_tokenizer()
            compiled = self._compiled[kind, text] = Future()
            if len(self._compiled) > _CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
        work = lambda: compiled.set_result(_compile(tokenizer, kind, text))  # noqa: E731
        threading.Thread(target=work, name="grammar", daemon=True).start()
        return compiled, COMPILE_SECONDS

    def _load_tokenizer(self) -> LLTokenizer:
        # On first use, because its token trie costs memory that most deployments never need.
        if self._tokenizer is None:
            if not self._eos_ids:
                raise _unusable("the model has no EOS token to end it with")
            try:
                self._tokenizer = LLTokenizer(self._tokenizer_json(), eos_token=self._eos_ids[0])
            except ValueError as error:
                raise _unusable(f"this model's tokenizer does not support grammars: {error}") from error
        return self._tokenizer


def _compile(tokenizer: LLTokenizer, kind: GrammarType, text: str) -> LLMatcher | str:
    """A matcher at its start, or why there is none."""
    try:
        for grammar in _readings(kind, text):
            matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # some faults show only here, and copies inherit the work
            if not matcher.is_error():
                return matcher
        return matcher.get_error()
    except (ValueError, RecursionError) as error:
        return str(error)


def _readings(kind: GrammarType, text: str) -> Iterator[str]:
    if kind is GrammarType.REGEX:
        yield LLMatcher.grammar_from_regex(rust_regex(text))
        return
    schema = json.loads(text)
    # Closing objects can make a schema unsatisfiable, and then it is taken as written.
    for variant in (close_objects(schema), schema):
        # Bounded white space, or a model may pad until it runs out of tokens.
        yield LLMatcher.grammar_from_json_schema(
            json.dumps(variant), defaults={"whitespace_pattern": " ", "coerce_one_of": True}
        )


def _unusable(cause: str) -> RequestError:
    # llguidance also points into the Lark text that it wraps a grammar in, which the user never wrote.
    summary = " ".join(re.sub(r"^at \d+\(\d+\): |\n\s*\d+ \| start:[\s\S]*", "", cause).split())
    if len(summary) > 300:  # llguidance quotes the grammar between its headline and its reason
        summary = f"{summary[:120]} ... {summary[-170:]}"
    return RequestError(f"The grammar cannot be used: {summary}")
