import json
import re
import sys
from unittest import mock

import pytest

from shard.grammar.patterns import rust_regex
from shard.grammar.regex import syntax
from tests.grammar.walks import admitted, judged

needs_possessives = pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 cannot judge them")

SERVED = [
    # Anchors hold where they stand.
    ("^a$|^b$", ["a", "b"], ["ab", ""]),
    ("(yes$|no) please", ["no please"], ["yes please"]),
    ("(^a|b){3}", ["abb", "bbb"], ["bab", "aab"]),
    (r"(\Aa|b)+(c\Z|d)*", ["abdc", "b"], ["ba", "acd"]),
    (r"^(\d(\.|$)){3}$", ["1.2.3", "1.2.3."], ["123", "1.23"]),
    ("(^|a){3}b", ["b", "ab", "aaab"], ["aaaab"]),
    ("a?^b$c?", ["b"], ["ab", "bc"]),
    ("^" + r"(\d{1,3}(\.|$))" * 8, ["1." * 7 + "1"], ["1.1"]),
    ("^$", [""], ["a"]),
    (r"(?m)(^- \w+$\n)+", ["- a\n- b\n"], ["- a- b\n"]),
    ("(?m)a?^b", ["b"], ["ab"]),
    # A class holds what is in it both with and without re.ASCII.
    (r"\D", ["a", "é"], ["1", "٣"]),
    (r"\W", ["-", "€", "\u0301"], ["é", "½", "٣", "_"]),
    (r"\S", ["a", "é", "\ufeff"], [" ", "\x1c", "\x85", "\xa0", "\u2003"]),
    (r"[^\w\s]", ["-"], ["é", "\xa0"]),
    (r"[^\W\d]", ["a", "_"], ["1", "٣", "-"]),
    (r"[\s\S][\w\W][\d\D]", ["\xa0é٣"], [""]),
    (r"(?a)\W\S\D", ["é\xa0٣"], ["a 1"]),
    ("(?i)[^i]", ["a"], ["i", "I", "ı", "İ"]),
    ("(?i)é[k-m]", ["ÉK", "él"], ["ek"]),
    ("(?ai)ék", ["éK"], ["Ék", "é\u212a"]),
    ("(?i)a(?-i:b)c", ["AbC"], ["ABC"]),
    (".(?s:.)", ["\r\n"], ["\n\n"]),
    ("[[:alpha:]]", ["a]", ":]"], ["b"]),
    (r"[\b][\1]\0\101\N{EN DASH}", ["\b\x01\0A–"], ["b"]),
    (r"[\x00-\udbff]", ["a"], ["\ue000"]),
    ("(?x) a b {2} [ #] \\  # c\n d", ["abb# d", "abb  d"], ["abbd"]),
    ("(?x)a{1, 2}", ["a{1,2}"], ["a", "aa"]),
    ("a(?#no)*b{,}c{}", ["c{}", "aabbc{}"], ["c"]),
    ("(?P<stop>a)b", ["ab"], ["a", "b"]),
]
POSSESSIVE = [
    (r"[0-9]++\.[0-9]{1,2}+", ["12.5"], ["1.", "1.234"]),
    (r'"(?:[^"\\]++|\\.)*+"', ['""', r'"a\"b"'], ['"a"b"']),
    ("(?>cat|cow)s?+", ["cat", "cows"], ["cowss"]),
    ("a{2}+a", ["aaa"], ["aa", "aaaaa"]),
]
NOT_PYTHONS = [
    (r"\p{Lu}\pL\P{L}", ["Éa1"], ["éa1"]),
    (r"(?<year>\x{41})\u{1f600}\z", ["A😀"], ["A"]),
    (r"[\w-.]+", ["a-."], [","]),
]


@pytest.mark.parametrize(("pattern", "valid", "invalid"), SERVED + POSSESSIVE + NOT_PYTHONS, ids=ascii)
def test_a_pattern_is_enforced(pattern, valid, invalid):
    assert admitted(judged(pattern, is_regex=True).grammars, valid + invalid) == valid


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("examples", [SERVED, pytest.param(POSSESSIVE, marks=needs_possessives)])
def test_python_agrees_with_the_examples(examples):
    for pattern, valid, invalid in examples:
        assert [text for text in valid + invalid if re.fullmatch(pattern, text)] == valid


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("[0-9]{1,3}+[0-9]x?", "possessive quantifier or atomic group at position 5"),
        ("a?+a", "possessive"),
        (r"\w++é", "possessive"),
        ("(?:a++b?)+a", "possessive"),
        ("(?>a|ab)c", "atomic"),
        ("(?>a*?)b", "atomic"),
        ("(?>|a)b", "atomic"),
        ("a^b", "`.` has text before it"),
        (r"(?m)\s^a", "for lines"),
        (r"\bcat", "word boundary"),
        (r"(a)\1", "back-reference at position 3"),
        ("(?P<a>b)(?P=a)", "refers back"),
        ("(a)?(?(1)b|c)", "refers back"),
        ("a(?i)b", "must start the pattern"),
        ("(?U)a*", "not Python's"),
        (r"(?-u:\xff)", "not Python's"),
        ("a**", "nothing to repeat"),
        ("a{2}{3}", "nothing to repeat"),
        ("^*", "nothing to repeat"),
        ("a{3,2}", "in order"),
        ("[b-a]", "backwards"),
        ("a)", "closes no group"),
        (r"\e", "no such escape"),
        (r"\ud83d\ude00", "surrogate"),
        ("(.|$)" * 200, "too many anchors"),
        ("(" * 40 + "^.|.$|." + "){1,5}" * 40, "too many anchors"),
        (r"\S" * 49_000 + "|" + r"\S" * 49_000, "too large"),
    ],
    ids=lambda value: value[:24],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(pattern, cause):
    assert re.search(cause, judged(pattern, is_regex=True).refusal)


@pytest.mark.parametrize("name", [r"\d", r"\w", r"\s"])
def test_no_character_of_a_class_in_python_is_in_its_negation(name):
    members = re.findall(name, "".join(map(chr, range(sys.maxunicode + 1))))
    # Scripts come in runs, so the ends of the runs are enough.
    codes = set(map(ord, members))
    ends = [chr(code) for code in codes if not {code - 1, code + 1} <= codes]
    assert len(ends) > 10
    assert admitted(judged(name.upper(), is_regex=True).grammars, [*ends, "!"]) == ["!"]


def test_letters_are_alike_without_their_case_where_python_finds_them_so():
    letters = "".join(each for each in map(chr, range(0x20000)) if each.lower() != each.upper())
    for letter in letters:
        members = rust_regex(f"(?i){letter}")[1:-1]
        spelt = re.sub(
            r"\\x\{?([0-9a-f]{2}(?:[0-9a-f]+(?=\}))?)\}?", lambda code: chr(int(code[1], 16)), members
        )
        assert set(spelt) == set(re.findall(letter, letters, re.IGNORECASE)), letter


def test_the_cases_of_a_letter_are_looked_up_once_in_a_long_list_of_words():
    with mock.patch.object(syntax, "spellings", wraps=syntax.spellings) as lookups:
        spelling = rust_regex("(?i)" + "|".join(f"tide{number}" for number in range(200)))
    assert spelling.count("[tT]") == 200
    assert lookups.call_count <= len("tide0123456789")


def test_flags_may_follow_the_first_anchor_of_a_schemas_pattern():
    """As they may for pydantic, Go and Java."""
    grammar = judged(json.dumps({"type": "string", "pattern": "^(?i)ab$"})).grammars
    assert admitted(grammar, ['"aB"', '"xab"']) == ['"aB"']


def names(patterns, **others):
    return {"type": "object", "patternProperties": patterns, **others}


NUMBER, WORD = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"pattern": r"^\W\D$"}, ["-é"], ["é-", "-٣"]),
        ({"pattern": "^a++b$"}, ["aab"], ["b"]),
        ({"pattern": "^(a(,|$))+$"}, ["a,a"], ["aa"]),
        ({"pattern": "(?i)^(?s:.).$"}, ["\na"], ["a\n", "a\r"]),
        ({"enum": ["a", "a\n", "b"], "not": {"pattern": "^a$"}}, ["b"], ["a", "a\n"]),
        ({"enum": ["1", "٣", "x"], "not": {"pattern": r"\d"}}, ["x"], ["1", "٣"]),
        (names({r"^\w+$": NUMBER}), [{"a": 1}, {"-": "x"}], [{"a": "x"}, {"é": "x"}, {"a\n": "x"}]),
        (names({"^.$": NUMBER}, additionalProperties=WORD), [{"é": 1}, {"ab": "x"}], [{"\r": "x"}]),
        (names({r"^\d$": NUMBER, r"^[^0-9]$": WORD}), [{"1": 1}, {"a": "x"}], [{"٣": "x"}]),
        (names({r"^\w$": NUMBER}, properties={"é": {}}), [{"é": 1, "a": 1}], [{"é": "x"}]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_schemas_pattern_holds_for_python_as_for_javascript(schema, valid, invalid):
    texts = [json.dumps(value, ensure_ascii=False) for value in valid + invalid]
    assert admitted(judged(json.dumps(schema)).grammars, texts) == texts[: len(valid)]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"pattern": "^a?+a$"}, "possessive"),
        ({"type": "string", "oneOf": [{"pattern": r"^\w$"}, {"pattern": "^[é-ü]+$"}]}, "two branches"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_schema_that_python_would_read_otherwise_is_refused(schema, cause):
    assert cause in judged(json.dumps(schema)).refusal
