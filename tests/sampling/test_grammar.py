import json
import re

import pytest

from shard.grammar.widths import Source
from shard.sampling import grammar
from shard.sampling.grammar import GrammarCompiler
from shard.text import Vocabulary
from shard.types import MAX_GRAMMAR_CHARACTERS, GrammarType, RequestError
from tests.support.models import BOS, EOS, VOCAB_SIZE

REGEX, JSON = GrammarType.REGEX, GrammarType.JSON


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary.load(tiny_model())


@pytest.fixture(scope="module")
def compiler(vocabulary):
    return GrammarCompiler(vocabulary.tokenizer.to_str, vocabulary.eos_ids, VOCAB_SIZE)


def optional_integers(count):
    return {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(count)}}


def chain(links):
    definitions = {f"d{link}": {"$ref": f"#/$defs/d{link + 1}"} for link in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{links}": {"type": "integer"}}}


@pytest.fixture
def accepts(compiler, vocabulary):
    def check(kind, source, text):
        constraint = compiler.constraint(Source(kind, source if kind is REGEX else json.dumps(source)))
        tokens = [*vocabulary.encode(text, False), EOS]
        return all(token in constraint.allowed_ids(token) and constraint.takes(token) for token in tokens)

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
    constraint = compiler.constraint(Source(REGEX, ".+"))
    assert not {BOS, EOS, 3, VOCAB_SIZE + 1} & set(constraint.allowed_ids(EOS))
    assert constraint.takes(vocabulary.encode("a", False)[0])
    assert {BOS, EOS, 3} & set(constraint.allowed_ids(EOS)) == {EOS, 3}


def test_an_object_gets_properties_that_it_does_not_list_only_after_the_required_ones(accepts):
    listed = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    early = '{"b": 2, "a": 1}'
    assert accepts(JSON, listed, '{"a": 1, "b": 2}')
    assert not accepts(JSON, listed, early)
    assert not accepts(JSON, {"properties": {"properties": listed}}, '{"properties": ' + early + "}")
    assert not accepts(JSON, {**listed, "additionalProperties": False}, '{"a": 1, "b": 2}')
    assert accepts(JSON, {**listed, "additionalProperties": True}, early)
    assert accepts(JSON, {**listed, "required": ["a", "b"]}, early)
    assert accepts(JSON, {"const": listed}, json.dumps(listed))
    other = {"properties": {"b": {"type": "integer"}}, "required": ["b"]}
    assert accepts(JSON, {"allOf": [listed, other]}, early)
    assert accepts(JSON, {"$defs": {"a": listed}, "$ref": "#/$defs/a", **other}, early)


def test_a_definition_may_be_named_like_a_keyword(accepts):
    listed = {"type": "object", "properties": {"a": {"type": "integer"}}}
    for name in ("default", "allOf", "properties"):
        schema = {"$defs": {name: listed}, "$ref": f"#/$defs/{name}"}
        assert accepts(JSON, schema, '{"a": 1}')
        assert not accepts(JSON, schema, '{"a": "b"}')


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
    constraint = GrammarCompiler(lambda: settings, [EOS], VOCAB_SIZE).constraint(
        Source(REGEX, re.escape(text))
    )
    output = []
    while (token := int(constraint.allowed_ids(EOS)[0])) != EOS:
        assert constraint.takes(token)
        output.append(token)
    assert vocabulary.decode(output) == text
    assert not vocabulary.special_ids & set(output)


def test_json_cannot_be_padded_without_end(accepts):
    assert accepts(JSON, {"type": "array"}, f"[1{' ' * 64}]")
    assert not accepts(JSON, {"type": "array"}, f"[1{' ' * 65}]")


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
        compiler.constraint(Source(kind, source))
    assert len(str(refusal.value)) < 400
    assert str(refusal.value).isprintable()


def test_grammars_within_the_limits_are_followed_to_the_end(accepts, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 10)
    assert accepts(JSON, chain(100), "7")
    assert accepts(JSON, optional_integers(1000), '{"p1": 1, "p2": 2, "p999": 3}')


def test_a_schema_may_start_with_a_byte_order_mark(compiler):
    assert len(compiler.constraint(Source(JSON, '\ufeff{"type": "null"}')).allowed_ids(EOS))
