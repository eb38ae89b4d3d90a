"""Compiles the grammars of requests for llguidance."""

import contextlib
import hashlib
import json
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from loguru import logger

from shard.grammar.widths import Source, Width
from shard.grammar.worker import Worker, WorkerError
from shard.sampling.constraint import Compiled, Constraint, Tokens, unusable
from shard.types import MAX_FRAME_CHARACTERS, MAX_GRAMMAR_CHARACTERS, GrammarType, RequestError

COMPILE_SECONDS = 0.7  # of CPU, for each width

_CACHED_GRAMMARS = 64
_CACHED_SECONDS = 1.0  # a second of compiling builds at most about 120 MB
_WIDER = {Width.SPELT: "other orders of keys and other escapes", Width.OPEN: "keys that it does not list"}

_Key = tuple[str, bytes]


class _Remembered(NamedTuple):
    outcome: list[Compiled] | str  # or why it cannot be
    seconds: float  # stands for the matcher's memory, which llguidance does not report


class GrammarCompiler:
    """Compiles grammars within limits of size, time and memory, and remembers the outcome, failures too.

    Any thread may call it. One grammar compiles at a time, and a remembered one does not wait for that.
    """

    def __init__(self, tokenizer_json: Callable[[], str], eos_ids: Collection[int], vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._eos_ids = eos_ids
        self._vocab_size = vocab_size
        self._tokens: Tokens | None = None
        self._worker = Worker()
        self._compiling = threading.Lock()
        self._cache: dict[_Key, _Remembered] = {}  # least recently used first
        self._cache_lock = threading.Lock()

    def prepare(self) -> None:
        """Index the vocabulary now, as the first grammar otherwise does while it holds the interpreter."""
        with self._compiling, contextlib.suppress(RequestError):  # each request with a grammar will be told
            self._load_tokens()

    def constraint(self, source: Source, scope: str = "") -> Constraint:
        """Each scope compiles its own, since a quick start would show that another had sent the same."""
        if source.text and source.kind is GrammarType.NONE:
            raise unusable("its grammar_type is not set")
        for size, limit in (
            (source.schemas_size(), MAX_GRAMMAR_CHARACTERS),
            (sum(frame.characters for frame in source.frames), MAX_FRAME_CHARACTERS),
        ):
            if size > limit:
                raise unusable(f"it has {size} characters, and the limit is {limit}")
        key = scope, hashlib.sha256(json.dumps(source).encode()).digest()
        if not (compiled := self._recall(key)):
            with self._compiling:
                compiled = self._recall(key) or self._remember(key, self._compile(source))
        if isinstance(compiled.outcome, str):
            raise RequestError(compiled.outcome)
        return Constraint(source, compiled.outcome, self._load_tokens())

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

    def _compile(self, source: Source) -> _Remembered:
        tokenizer = self._load_tokens().tokenizer
        try:
            widths, refusal = self._worker.translate(source, [Width.USUAL], COMPILE_SECONDS)
            if widths and source.has_widths:
                widths = self._widened(source, widths)
        except WorkerError as error:
            raise unusable(f"{error}; send the request again") from error
        started = time.thread_time()
        grammars: list[Compiled] = []
        for grammar, width in widths.items():
            compiled = Compiled(grammar, width, tokenizer, source.step_items)
            if not (fault := compiled.at_start().get_error()):
                grammars.append(compiled)
            elif width <= Width.USUAL:
                refusal = fault
            else:
                _warn_of_losing(width)
        if refusal:
            return _Remembered(str(unusable(refusal)), 0)
        return _Remembered(grammars, time.thread_time() - started)

    def _widened(self, source: Source, widths: dict[str, Width]) -> dict[str, Width]:
        """With those of the other widths that are not too large."""
        if any(frame.shortcut for frame in source.frames):
            widths = self._worker.translate(source, [Width.DIRECT], COMPILE_SECONDS).grammars | widths
        for width in _WIDER:
            if not (wider := self._worker.translate(source, [width], COMPILE_SECONDS).grammars):
                _warn_of_losing(width)
                break
            widths |= wider | widths
        return widths

    def _load_tokens(self) -> Tokens:
        if self._tokens is None:
            if not self._eos_ids:
                raise unusable("the model has no EOS token to end it with")
            try:
                self._tokens = Tokens(self._tokenizer_json(), self._eos_ids, self._vocab_size)
            except ValueError as error:
                raise unusable(f"this model's tokenizer does not support grammars: {error}") from error
        return self._tokens


def _warn_of_losing(width: Width) -> None:
    logger.warning(f"A request's grammar is too large to allow {_WIDER[width]}, which are masked")
