import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from llguidance import LLMatcher, LLParserLimits

from shard.grammar.loosening import loosen
from shard.limits import MAX_GRAMMAR_CHARACTERS
from shard.sampling import grammar
from shard.sampling.grammar import GrammarCompiler
from shard.text import Vocabulary
from shard.types import GrammarType, RequestError
from tests.support.models import BOS, EOS, VOCAB_SIZE

REGEX, JSON = GrammarType.REGEX, GrammarType.JSON


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary.load(tiny_model())


def new_compiler(vocabulary):
    return GrammarCompiler(vocabulary.tokenizer.to_str, vocabulary.eos_ids, VOCAB_SIZE)


@pytest.fixture(scope="module")
def compiler(vocabulary):
    return new_compiler(vocabulary)


def optional_integers(count):
    return {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(count)}}


def chain(links):
    definitions = {f"d{link}": {"$ref": f"#/$defs/d{link + 1}"} for link in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{links}": {"type": "integer"}}}


@pytest.fixture
def accepts(compiler, vocabulary):
    def check(kind, source, text):
        constraint = compiler.constraint(kind, source if kind is REGEX else json.dumps(source))
        try:
            for token in vocabulary.encode(text, False):
                constraint.advance(token)
        except RequestError:
            return False
        return EOS in constraint.allowed_ids()

    return check


PATTERNS = [
    r"\d+", r"\D", r"\w\s\w", r"[\d_]+", r"[^\d\s]", r"[\W]", r"^a+$", r"\Aab?\Z", r"a{,2}", r"a{2,}", r"a{",
    r"{a}", r"a}", r"[[a]", r"[]a]", r"[^]]", r"[a&&b]", r"[+--]", r"[a~~]", r"\<a\>", r"a/b", r"\/\-\ \"",
    r"[$^]", r"\$\^", r"(?:a|é)+", r"(?P<x>a)b", r"(?i)ab", r"[^\x00-\x1F]", r"\u00e9", r"a.", "a\nb",
    r"a*?b",
]  # fmt: skip
TEXTS = [
    "", "1", "12", "٣", "a", "aa", "aaa", "ab", "AB", "a b", "é", "é é", "_", "a{", "{a}", "a}", "[", "]",
    "&", ",", "~", "<a>", "a/b", '/- "', "$", "^", "$^", "\n", "a\n", "a\nb", "\u00a0",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_means_what_it_means_to_python(accepts, pattern):
    expected = [text for text in TEXTS if all(re.fullmatch(pattern, text, each) for each in (0, re.ASCII))]
    assert expected
    assert [text for text in TEXTS if accepts(REGEX, pattern, text)] == expected


@pytest.mark.parametrize(
    ("pattern", "lengths"),
    [
        ("a{2}+", [2]),
        ("a{1,2}+", [1, 2]),
        ("a{,2}+", [1, 2]),
        ("aa?+", [1, 2]),
        ("a(a)?+", [1, 2]),
        ("a++", [1, 2, 3, 4]),
    ],
)
def test_a_possessive_quantifier_does_not_repeat_the_repeat(accepts, pattern, lengths):
    assert [length for length in range(1, 5) if accepts(REGEX, pattern, "a" * length)] == lengths


def test_a_plus_after_a_literal_quantifier_character_still_repeats(accepts):
    assert accepts(REGEX, r"\?+[*]+\}+", "??**}}")


def test_every_eos_id_ends_a_match_and_no_other_special_token_is_allowed(vocabulary):
    compiler = GrammarCompiler(vocabulary.tokenizer.to_str, [EOS, 3], VOCAB_SIZE + 5)
    constraint = compiler.constraint(REGEX, ".+")
    assert not {BOS, EOS, 3, VOCAB_SIZE + 1} & set(constraint.allowed_ids())
    constraint.advance(vocabulary.encode("a", False)[0])
    assert {BOS, EOS, 3} & set(constraint.allowed_ids()) == {EOS, 3}


def test_an_object_gets_only_its_listed_properties_unless_the_schema_says_otherwise(accepts):
    listed = {"type": "object", "properties": {"a": {"type": "integer"}}}
    extra = '{"a": 1, "b": 2}'
    assert accepts(JSON, listed, '{"a": 1}')
    assert not accepts(JSON, listed, extra)
    assert not accepts(JSON, {"properties": {"properties": listed}}, '{"properties": ' + extra + "}")
    assert accepts(JSON, {**listed, "additionalProperties": True}, extra)
    assert accepts(JSON, {**listed, "required": ["b"]}, extra)
    assert accepts(JSON, {"const": listed}, json.dumps(listed))
    other = {"properties": {"b": {"type": "integer"}}, "required": ["b"]}
    assert accepts(JSON, {"allOf": [listed, other]}, extra)
    assert accepts(JSON, {"$defs": {"a": listed}, "$ref": "#/$defs/a", **other}, extra)


def test_a_definition_may_be_named_like_a_keyword(accepts):
    listed = {"type": "object", "properties": {"a": {"type": "integer"}}}
    for name in ("default", "allOf", "properties"):
        schema = {"$defs": {name: listed}, "$ref": f"#/$defs/{name}"}
        assert accepts(JSON, schema, '{"a": 1}')
        assert not accepts(JSON, schema, '{"a": 1, "b": 2}')


UUID = "123e4567-e89b-{}2d3-a456-426614174000"


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "format": "path"}, "/a", 1),
        ({"allOf": [{"type": "string", "format": "password"}]}, "a", 1),
        ({"type": "string", "format": "url"}, "http://a.b/c", "a b"),
        ({"type": "string", "format": "uuid4"}, UUID.format(4), UUID.format(1)),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}}, {"a": 1}, {"a": 2}),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**53), 2**63),
        ({"type": "number", "minimum": 0, "maximum": 1e308}, 2.5, -1),
        ({"const": {"format": "path"}}, {"format": "path"}, {}),
    ],
    ids=str,
)
def test_schemas_as_libraries_write_them_are_enforced(accepts, schema, valid, invalid):
    named = {"type": "object", "properties": {"not": schema}}
    assert accepts(JSON, named, json.dumps({"not": valid}))
    assert not accepts(JSON, named, json.dumps({"not": invalid}))


@pytest.mark.parametrize("text", ["<s>", "a</s>b", "é <|eot|><unk>", "cafe\u0301"])
def test_fixed_text_is_spelt_out_where_the_tokenizer_would_change_it(vocabulary, text):
    settings = json.dumps({**json.loads(vocabulary.tokenizer.to_str()), "normalizer": {"type": "NFC"}})
    constraint = GrammarCompiler(lambda: settings, [EOS], VOCAB_SIZE).constraint(REGEX, re.escape(text))
    output = []
    while (token := int(constraint.allowed_ids()[0])) != EOS:
        constraint.advance(token)
        output.append(token)
    assert vocabulary.decode(output) == text
    assert not vocabulary.special_ids & set(output)


def test_json_cannot_be_padded_without_end(accepts):
    assert accepts(JSON, {"type": "array"}, "[ ]")
    assert not accepts(JSON, {"type": "array"}, "[  ]")


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        (REGEX, "(a", "unclosed group"),
        (REGEX, "[a", "never closed"),
        (REGEX, "(?=a)b", "look-around"),
        (REGEX, r"[^\s\S]", "no text can match"),
        (REGEX, "a" * (MAX_GRAMMAR_CHARACTERS + 1), "the limit is 500000"),
        (REGEX, "(" * 5000 + ")" * 5000, "nested"),
        (JSON, "{nope", "Expecting property name"),
        (JSON, "[" * 100_000, "nested too deeply"),
        (JSON, '{"items":' * 200 + "{}" + "}" * 200, "128 levels"),
        (REGEX, "a{" + "1" * 300_000, "more than 50000 characters"),
        (REGEX, "a{" + "1" * 300_000 + "}", "more than 10 digits"),
        (REGEX, "[ab](c{1000}){300}", "more than 50000 characters"),
        (REGEX, "a\\", "backslash"),
        (REGEX, "\n" * 40_000 + "\x1bc(", "unclosed"),
        (JSON, json.dumps({"format": "a\nINFO forged\x1b[2J\u2028" * 9000}), "format 'a.nINFO forged.x1b"),
        (JSON, json.dumps({"properties": {"\x1b\n\u202e" * 9000: {"type": 1}}}), "at #/properties/.x1b"),
        (JSON, json.dumps(optional_integers(1001)), "1001 optional properties, and the limit is 1000"),
        (JSON, json.dumps({"required": list(map(str, range(5001)))}), "the limit is 5000"),
        (JSON, json.dumps({"enum": list(range(20_001))}), "the limit is 20000"),
        (JSON, json.dumps(chain(200)), "128 links"),
        (JSON, '{"type": "array", "minItems": 1000000}', "minItems. is over 50000"),
        (JSON, '{"type": "wombat"}', "wombat"),
        (JSON, '{"type": "string", "not": {"const": "a"}}', "not"),
        (JSON, '{"type": "array", "uniqueItems": true}', "uniqueItems.*take it out"),
        (JSON, '{"$ref": "other.json"}', "do not fetch"),
        (GrammarType.NONE, "a", "grammar_type"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_grammar_is_refused_briefly_with_its_cause(compiler, kind, source, cause):
    with pytest.raises(RequestError, match=f"cannot be used: .*{cause}") as refusal:
        compiler.constraint(kind, source)
    assert len(str(refusal.value)) < 400
    assert str(refusal.value).isprintable()


def test_grammars_within_the_limits_are_followed_to_the_end(accepts, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 10)
    assert accepts(JSON, chain(100), "7")
    assert accepts(JSON, optional_integers(1000), '{"p1": 1, "p2": 2, "p999": 3}')


def test_a_schema_may_start_with_a_byte_order_mark(compiler):
    assert len(compiler.constraint(JSON, '\ufeff{"type": "null"}').allowed_ids())


def test_grammars_compile_once_and_requests_do_not_share_a_position(vocabulary, monkeypatch):
    compiler, compiled = new_compiler(vocabulary), []
    real = compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *args: compiled.append(args[1]) or real(*args))
    monkeypatch.setattr(grammar, "_CACHED_GRAMMARS", 2)
    compiler.constraint(REGEX, "x").advance(vocabulary.encode("x", False)[0])
    assert EOS not in compiler.constraint(REGEX, "x").allowed_ids()
    for source in "yxzxy":
        compiler.constraint(REGEX, source)
    assert compiled == ["x", "y", "z", "y"]


def test_threads_each_get_their_own_grammar(compiler, vocabulary):
    letters = "abcdefgh" * 10
    with ThreadPoolExecutor(8) as threads:
        allowed = threads.map(lambda letter: compiler.constraint(REGEX, letter).allowed_ids(), letters)
    assert "".join(vocabulary.decode(ids.tolist()) for ids in allowed) == letters


def test_a_slow_compilation_is_stopped_and_not_tried_again(vocabulary, monkeypatch):
    compiler, workers = new_compiler(vocabulary), set()
    compiler.constraint(REGEX, "a")
    with monkeypatch.context() as patch:
        patch.setattr(grammar, "COMPILE_SECONDS", 0.05)
        for _ in range(2):
            with pytest.raises(RequestError, match="takes more than 0.05 s"):
                compiler.constraint(JSON, '{"type": "integer", "multipleOf": 9999991}')
            workers.add(compiler._worker._process.pid)
    (stopped,) = workers
    assert not psutil.pid_exists(stopped)
    assert len(compiler.constraint(REGEX, "b").allowed_ids()) == 1


def test_a_compilation_that_needs_too_much_memory_is_stopped(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 20)
    with pytest.raises(RequestError, match="more than 128 MB"):
        compiler.constraint(REGEX, r"\p{L}" * 49_000)


def test_a_worker_that_has_died_is_replaced_and_none_outlives_its_compiler(vocabulary):
    compiler = new_compiler(vocabulary)
    compiler.constraint(REGEX, "a")
    compiler._worker._process.kill()
    compiler._worker._process.wait()
    assert len(compiler.constraint(REGEX, "b").allowed_ids()) == 1
    pid = compiler._worker._process.pid
    del compiler
    assert not psutil.pid_exists(pid)


def test_after_preparing_no_request_has_to_index_the_vocabulary(vocabulary):
    readings = []
    compiler = GrammarCompiler(lambda: readings.append(1) or vocabulary.tokenizer.to_str(), [EOS], VOCAB_SIZE)
    compiler.prepare()
    assert len(readings) == 1
    compiler.constraint(REGEX, "a")
    assert len(readings) == 1
    GrammarCompiler(vocabulary.tokenizer.to_str, [], VOCAB_SIZE).prepare()  # a model with no EOS still starts


def test_a_grammar_that_is_slow_at_every_token_is_stopped(compiler, monkeypatch):
    constraint, clock = compiler.constraint(REGEX, "a+"), iter(range(100))
    monkeypatch.setattr(grammar.time, "thread_time", lambda: next(clock) * 0.9)
    constraint.allowed_ids()
    constraint.allowed_ids()
    with pytest.raises(RequestError, match="20 ms a token"):
        constraint.allowed_ids()


def test_the_copies_for_one_requests_calls_share_its_allowance_of_time(compiler, monkeypatch):
    constraint, clock = compiler.constraint(REGEX, "a+"), iter(range(100))
    monkeypatch.setattr(grammar.time, "thread_time", lambda: next(clock) * 0.9)
    constraint.copy().allowed_ids()
    constraint.copy().allowed_ids()
    with pytest.raises(RequestError, match="20 ms a token"):
        constraint.copy().allowed_ids()


def test_one_scope_does_not_find_the_grammar_of_another_compiled(vocabulary, monkeypatch):
    compiler, compiled = new_compiler(vocabulary), []
    real = compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *args: compiled.append(scope) or real(*args))
    for scope in "abab":
        compiler.constraint(REGEX, "x", scope)
    assert compiled == ["a", "b"]


def test_requests_go_on_when_their_grammars_table_of_states_is_full(vocabulary, monkeypatch):
    def with_small_table(text, tokenizer):
        limits = LLParserLimits(max_lexer_states=400)
        started.append(LLMatcher(tokenizer, text, log_level=0, limits=limits))
        return started[-1]

    monkeypatch.setattr(grammar, "start", with_small_table)
    compiler, started, rng = new_compiler(vocabulary), [], random.Random(0)
    pattern, letters = "[qz]*q[qz]{12}", {letter: vocabulary.encode(letter, False)[0] for letter in "qz"}
    for _ in range(4):
        texts = {compiler.constraint(REGEX, pattern): "" for _ in range(3)}
        for _ in range(60):
            for constraint, text in texts.items():
                assert (EOS in constraint.allowed_ids()) == bool(re.fullmatch(pattern, text))
                texts[constraint] += (letter := rng.choice("qz"))
                constraint.advance(letters[letter])
    assert len(started) > 2


# Python warns of some sets, on stderr. Other kinds may come from an earlier test's garbage.
@pytest.mark.filterwarnings("error::FutureWarning", "error::DeprecationWarning")
def test_nothing_is_written_to_stderr_for_a_grammar_that_fails(vocabulary, capfd):
    compiler, secret = new_compiler(vocabulary), "(?i)[[Madeup&&]"
    capfd.readouterr()
    for kind, source in [(REGEX, secret + r"\p{Madeup}"), (JSON, json.dumps({"pattern": secret + "("}))]:
        with pytest.raises(RequestError):
            compiler.constraint(kind, source)
    with pytest.raises(RequestError):
        compiler.constraint(REGEX, secret).advance(vocabulary.encode("z", False)[0])
    assert loosen({"pattern": secret + r"\p{Madeup}"}) == {}
    assert capfd.readouterr() == ("", "")
