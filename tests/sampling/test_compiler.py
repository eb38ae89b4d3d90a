"""Compiling and following grammars within limits of size, time and memory."""

import itertools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from llguidance import LLMatcher, LLParserLimits

from shard.grammar.loosening import loosen
from shard.grammar.matcher import start
from shard.grammar.widths import Source, Width
from shard.grammar.worker import Verdict
from shard.sampling import grammar
from shard.sampling.grammar import GrammarCompiler
from shard.text import Vocabulary
from shard.types import (
    MAX_FRAME_CHARACTERS,
    MAX_GRAMMAR_CHARACTERS,
    Frame,
    GrammarType,
    Hole,
    Notation,
    RequestError,
)
from tests.support.models import EOS, VOCAB_SIZE

REGEX, JSON = GrammarType.REGEX, GrammarType.JSON
PAIR = Source(JSON, json.dumps({"type": "object", "properties": {"a": {}, "b": {}}, "required": ["a", "b"]}))


def new_compiler(vocabulary):
    return GrammarCompiler(vocabulary.tokenizer.to_str, vocabulary.eos_ids, VOCAB_SIZE)


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary.load(tiny_model())


@pytest.fixture(scope="module")
def compiler(vocabulary):
    return new_compiler(vocabulary)


def test_grammars_compile_once_and_requests_do_not_share_a_position(vocabulary, monkeypatch):
    compiler, compiled = new_compiler(vocabulary), []
    real = compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda source: compiled.append(source.text) or real(source))
    monkeypatch.setattr(grammar, "_CACHED_GRAMMARS", 2)
    assert compiler.constraint(Source(REGEX, "x")).takes(vocabulary.encode("x", False)[0])
    assert EOS not in compiler.constraint(Source(REGEX, "x")).allowed_ids(EOS)
    for source in "yxzxy":
        compiler.constraint(Source(REGEX, source))
    assert compiled == ["x", "y", "z", "y"]


def test_threads_each_get_their_own_grammar(compiler, vocabulary):
    letters = "abcdefgh" * 10
    with ThreadPoolExecutor(8) as threads:
        allowed = threads.map(
            lambda letter: compiler.constraint(Source(REGEX, letter)).allowed_ids(EOS), letters
        )
    assert "".join(vocabulary.decode(ids.tolist()) for ids in allowed) == letters


def test_a_slow_compilation_is_stopped_and_not_tried_again(vocabulary, monkeypatch):
    compiler, workers = new_compiler(vocabulary), set()
    compiler.constraint(Source(REGEX, "a"))
    with monkeypatch.context() as patch:
        patch.setattr(grammar, "COMPILE_SECONDS", 0.05)
        for _ in range(2):
            with pytest.raises(RequestError, match="takes more than 0.05 s"):
                compiler.constraint(Source(JSON, '{"type": "integer", "multipleOf": 9999991}'))
            workers.add(compiler._worker._process.pid)
    (stopped,) = workers
    assert not psutil.pid_exists(stopped)
    assert len(compiler.constraint(Source(REGEX, "b")).allowed_ids(EOS)) == 1


def test_a_compilation_that_needs_too_much_memory_is_stopped(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 20)
    with pytest.raises(RequestError, match="more than 128 MB"):
        compiler.constraint(Source(REGEX, r"\p{L}" * 49_000))


def test_a_worker_that_has_died_is_replaced_and_none_outlives_its_compiler(vocabulary):
    compiler = new_compiler(vocabulary)
    compiler.constraint(Source(REGEX, "a"))
    compiler._worker._process.kill()
    compiler._worker._process.wait()
    assert len(compiler.constraint(Source(REGEX, "b")).allowed_ids(EOS)) == 1
    pid = compiler._worker._process.pid
    del compiler
    assert not psutil.pid_exists(pid)


def test_after_preparing_no_request_has_to_index_the_vocabulary(vocabulary):
    readings = []
    compiler = GrammarCompiler(lambda: readings.append(1) or vocabulary.tokenizer.to_str(), [EOS], VOCAB_SIZE)
    compiler.prepare()
    assert len(readings) == 1
    compiler.constraint(Source(REGEX, "a"))
    assert len(readings) == 1
    GrammarCompiler(vocabulary.tokenizer.to_str, [], VOCAB_SIZE).prepare()  # a model with no EOS still starts


def with_steps_of(seconds, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(grammar.time, "thread_time", lambda: next(clock) * seconds)


@pytest.mark.parametrize("method", ["allowed_ids", "takes"])
def test_a_grammar_that_is_slow_at_every_token_is_stopped(compiler, vocabulary, monkeypatch, method):
    step, (token,) = getattr(compiler.constraint(Source(REGEX, "a+")), method), vocabulary.encode("a", False)
    with_steps_of(0.9, monkeypatch)
    step(token)
    step(token)
    with pytest.raises(RequestError, match="20 ms a token"):
        step(token)


def takes_text(constraint, vocabulary, text):
    tokens = vocabulary.encode(text, False)
    return all(
        (not constraint.is_masking or token in constraint.allowed_ids(token)) and constraint.takes(token)
        for token in tokens
    )


def test_slow_widths_are_given_up_before_the_request_is(compiler, vocabulary, monkeypatch):
    constraint = compiler.constraint(PAIR)
    with monkeypatch.context() as patch:
        with_steps_of(0.8, patch)
        assert takes_text(constraint, vocabulary, "{")
    assert not takes_text(constraint, vocabulary, '"b')
    assert takes_text(constraint, vocabulary, 'a": 1, "b": 2}')


@pytest.mark.parametrize("source", [PAIR, PAIR._replace(frames=(Frame("reply: answer"),))])
def test_a_width_that_llguidance_gives_up_on_leaves_the_narrower_ones(vocabulary, monkeypatch, source):
    constraint = new_compiler(vocabulary).constraint(source)
    monkeypatch.setattr(constraint._tracks[-1]._compiled, "at_start", lambda: start("start: unknown"))
    assert takes_text(constraint, vocabulary, '{"b": 2, "a": 1')
    assert not takes_text(constraint, vocabulary, ', "c"')


def test_a_width_that_is_too_large_is_left_out_and_the_log_says_so(vocabulary, monkeypatch, logs):
    compiler = new_compiler(vocabulary)
    real, too_large = compiler._worker.translate, Verdict({}, "too large")
    monkeypatch.setattr(
        compiler._worker, "translate", lambda *given: too_large if Width.OPEN in given[1] else real(*given)
    )
    constraint = compiler.constraint(PAIR)
    assert takes_text(constraint, vocabulary, '{"b": 2, "a": 1')
    assert not takes_text(constraint, vocabulary, ', "c"')
    assert sum("too large to allow keys that it does not list" in line for line in logs) == 1


@pytest.mark.parametrize(
    ("frame", "limit"),
    [
        (Frame("#" * (MAX_FRAME_CHARACTERS // 2 + 1)), MAX_FRAME_CHARACTERS),
        (Frame("reply: /a/", guide="#" * (MAX_FRAME_CHARACTERS // 2)), MAX_FRAME_CHARACTERS),
        (Frame("reply: hole0", (Hole("{}".center(250_001), Notation(), "a tool"),)), MAX_GRAMMAR_CHARACTERS),
    ],
    ids=["rules", "guides", "holes"],
)
def test_frames_that_are_too_large_together_are_refused(compiler, frame, limit):
    with pytest.raises(RequestError, match=f"characters, and the limit is {limit}$"):
        compiler.constraint(Source(GrammarType.NONE, "", frames=(frame, frame)))


def test_one_scope_does_not_find_the_grammar_of_another_compiled(vocabulary, monkeypatch):
    compiler, compiled = new_compiler(vocabulary), []
    real = compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *args: compiled.append(scope) or real(*args))
    for scope in "abab":
        compiler.constraint(Source(REGEX, "x"), scope)
    assert compiled == ["a", "b"]


def test_requests_go_on_when_their_grammars_table_of_states_is_full(vocabulary, monkeypatch):
    def with_small_table(text, tokenizer, items):
        limits = LLParserLimits(max_lexer_states=400)
        started.append(LLMatcher(tokenizer, text, log_level=0, limits=limits))
        return started[-1]

    monkeypatch.setattr("shard.sampling.constraint.start", with_small_table)
    compiler, started, rng = new_compiler(vocabulary), [], random.Random(0)
    pattern, letters = "[qz]*q[qz]{12}", {letter: vocabulary.encode(letter, False)[0] for letter in "qz"}
    for _ in range(4):
        texts = {compiler.constraint(Source(REGEX, pattern)): "" for _ in range(3)}
        for _ in range(60):
            for constraint, text in texts.items():
                assert (EOS in constraint.allowed_ids(EOS)) == bool(re.fullmatch(pattern, text))
                texts[constraint] += (letter := rng.choice("qz"))
                assert constraint.takes(letters[letter])
    assert len(started) > 2


# Python warns of some sets, on stderr. Other kinds may come from an earlier test's garbage.
@pytest.mark.filterwarnings("error::FutureWarning", "error::DeprecationWarning")
def test_nothing_is_written_to_stderr_for_a_grammar_that_fails(vocabulary, capfd):
    compiler, secret = new_compiler(vocabulary), "(?i)[[Madeup&&]"
    capfd.readouterr()
    for kind, source in [(REGEX, secret + r"\p{Madeup}"), (JSON, json.dumps({"pattern": secret + "("}))]:
        with pytest.raises(RequestError):
            compiler.constraint(Source(kind, source))
    assert not compiler.constraint(Source(REGEX, secret)).takes(vocabulary.encode("z", False)[0])
    assert loosen({"pattern": secret + r"\p{Madeup}"}) == {}
    assert capfd.readouterr() == ("", "")
