"""Constrained decoding through llguidance."""

import json
import queue
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shard.limits import MAX_GRAMMAR_CHARACTERS
from shard.sampling.dialects import close_objects, rust_regex, simplify
from shard.sampling.filters import Positions
from shard.types import GrammarType, RequestError

COMPILE_SECONDS = 2.0
STEP_SECONDS = 0.02  # of CPU a token, on average, once a request has used up COMPILE_SECONDS more

_CACHED_GRAMMARS = 64
_CACHED_SECONDS = 4.0
# llguidance recurses along a chain of $refs, and overflowing the usual stack would kill the process.
_COMPILER_STACK_BYTES = 512 << 20
# Verbose errors quote the text generated so far, and errors are logged.
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """One request's position in its grammar."""

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, eos_ids: list[int], vocab_size: int
    ) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._vocab_size = vocab_size
        self._seconds_left = COMPILE_SECONDS

    def allowed_ids(self) -> Positions:
        started = time.thread_time()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_on_error()
        self._seconds_left += STEP_SECONDS - (time.thread_time() - started)
        if self._seconds_left < 0:  # every other request in the batch waits too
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
        return np.array(self._tokenizer.tokenize_bytes(fixed[:1]), np.intp)

    def advance(self, token: int) -> None:
        if token not in self._eos_ids:
            self._matcher.consume_token(token)
            self._raise_on_error()

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())


class _Compiled(NamedTuple):
    outcome: LLMatcher | str  # a matcher at its start, or why there is none
    seconds: float  # stands for the matcher's memory, which llguidance does not report
    late: "queue.SimpleQueue[_Compiled] | None" = None  # where a compilation that was left behind may end


class GrammarCompiler:
    """Compiles grammars within limits of size and time, and remembers the outcome, failures too."""

    def __init__(self, tokenizer_json: Callable[[], str], eos_ids: Collection[int], vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._eos_ids = sorted(eos_ids)
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._cache: dict[tuple[GrammarType, str], _Compiled] = {}  # least recently used first

    def constraint(self, kind: GrammarType, text: str) -> Constraint:
        if kind is GrammarType.NONE:
            raise _unusable("its grammar_type is not set")
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise _unusable(f"it has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
        cache = self._cache
        compiled = cache.pop((kind, text), None) or _compile_in_time(self._load_tokenizer(), kind, text)
        if compiled.late and not compiled.late.empty():
            compiled = compiled.late.get()
        cache[kind, text] = compiled
        while len(cache) > _CACHED_GRAMMARS or sum(kept.seconds for kept in cache.values()) > _CACHED_SECONDS:
            del cache[next(iter(cache))]
        if isinstance(compiled.outcome, str):
            raise _unusable(compiled.outcome)
        return Constraint(
            compiled.outcome.deep_copy(), self._load_tokenizer(), self._eos_ids, self._vocab_size
        )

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


def _compile_in_time(tokenizer: LLTokenizer, kind: GrammarType, text: str) -> _Compiled:
    """Compiling cannot be interrupted, so a slow one is left behind to run out of llguidance's fuel."""
    done: queue.SimpleQueue[_Compiled] = queue.SimpleQueue()

    def work() -> None:
        compiled = _compile(tokenizer, kind, text)
        if compiled.seconds <= COMPILE_SECONDS:  # of CPU: if it is late, the host was busy
            done.put(compiled)

    usual_stack = threading.stack_size(_COMPILER_STACK_BYTES)
    try:
        threading.Thread(target=work, daemon=True).start()
    finally:
        threading.stack_size(usual_stack)
    try:
        return done.get(timeout=COMPILE_SECONDS)
    except queue.Empty:
        return _Compiled(f"compiling it takes more than {COMPILE_SECONDS:g} s; simplify it", 0, done)


def _compile(tokenizer: LLTokenizer, kind: GrammarType, text: str) -> _Compiled:
    try:
        for grammar in _readings(kind, text):
            matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # some faults show only here, and copies inherit the work
            if not matcher.is_error():
                return _Compiled(matcher, time.thread_time())
        return _Compiled(matcher.get_error(), 0)
    except (ValueError, RecursionError) as error:
        return _Compiled(str(error), 0)


def _readings(kind: GrammarType, text: str) -> Iterator[str]:
    if kind is GrammarType.REGEX:
        yield LLMatcher.grammar_from_regex(rust_regex(text))
        return
    schema = simplify(json.loads(text))
    # Closing objects can make a schema unsatisfiable, and then it is taken as written.
    for variant in (close_objects(schema), schema):
        # Bounded white space, or a model may pad until it runs out of tokens.
        yield LLMatcher.grammar_from_json_schema(
            json.dumps(variant), defaults={"whitespace_pattern": " ", "coerce_one_of": True}
        )


def _unusable(cause: str) -> RequestError:
    # llguidance also points into the Lark text that it wraps a grammar in, which the user never wrote.
    summary = " ".join(re.sub(r"^at \d+\(\d+\): |\n\s*\d+ \| start:[\s\S]*", "", cause).split())
    summary = summary.removesuffix(" <non-verbose/>").replace("NoExtensionBias", "no text can match it")
    if summary.startswith(("Unknown format", "Unimplemented keys")):
        summary += ". That cannot be enforced: take it out of the schema"
    if len(summary) > 300:  # llguidance quotes the grammar between its headline and its reason
        summary = f"{summary[:120]} ... {summary[-170:]}"
    return RequestError(f"The grammar cannot be used: {summary}")
