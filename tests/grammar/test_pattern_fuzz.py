"""Seeded random patterns, judged by Python. NEURON_SHARD_FUZZ=20 makes each test twenty times as long."""

import itertools
import json
import os
import random
import re
import sys

import pytest

from shard.grammar.matcher import start
from tests.grammar.walks import admitted, judged, walk

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

SCALE = int(os.environ.get("NEURON_SHARD_FUZZ", "1"))
HAS_POSSESSIVES = sys.version_info >= (3, 11)
ATOMS = [
    *"aaabb1 é.İ", "ab", r"\n", "[ab]", "[^a]", "[^k]", "[A-Z]", r"\d", r"\D", r"\w", r"\W", r"\s", r"\S",
    r"[^\W\d]", r"[\s\S]", r"[^\s\S]", r"\x01",
]  # fmt: skip
ANCHORS = ["^", "$", "^", "$", r"\A", r"\Z"]
COUNTS = ["*", "+", "?", "{2}", "{,2}", "{1,2}", "{2,}", "{3}", "{0}"]
MODES = ["", "", "?", *["+"] * HAS_POSSESSIVES]
GROUPS = ["(", "(", "(?:", "(?i:", "(?s:", "(?m:", "(?-i:", *["(?>"] * HAS_POSSESSIVES]
PIECES = [
    *"ab1 -,.^$|*+?(){}[]\\é\n#&~:xuNiP<>0", "(?:", "(?", "[^", "{2}", "{1,3}", "{,2}", r"\d", r"\W", r"\s",
    "&&", "--", "(?=", "(?i)", "(?x)", "(?#", r"\b", r"\x41", r"\101", r"\N{DASH}", r"\N{EN DASH}",
    "(?P<stop>", r"\\",
]  # fmt: skip
SHORT = ["".join(each) for length in range(5) for each in itertools.product("ab\n", repeat=length)]
ODD = [*"1 AéÉ٣½²_kKK\u0301\x1c\x85\xa0\ufeff\r\u2028iIıİ"]
TEXTS = [*SHORT, *ODD, *(first + second for odd in ODD for first, second in (("a", odd), (odd, "b")))]


def random_pattern(rng, depth=2):
    def item():
        if rng.random() < 0.2:
            return rng.choice(ANCHORS)
        is_group = depth and rng.random() < 0.4
        atom = f"{rng.choice(GROUPS)}{random_pattern(rng, depth - 1)})" if is_group else rng.choice(ATOMS)
        return atom + (rng.choice(COUNTS) + rng.choice(MODES)) * (rng.random() < 0.45)

    branches = ("".join(item() for _ in range(rng.randint(0, 3))) for _ in range(rng.choice([1, 1, 2, 3])))
    flags = rng.choice(["", "", "", "", "(?i)", "(?m)", "(?s)", "(?a)", "(?ai)", "(?x)"]) * (depth == 2)
    return flags + "|".join(branches)


def compiled(pattern, flags=0):
    try:
        return re.compile(pattern, flags)
    except re.error:
        return None


def test_a_finished_output_matches_its_pattern_as_python_reads_it():
    finished = 0
    for seed in range(300 * SCALE):
        rng = random.Random(seed)
        pattern = random_pattern(rng)
        if grammar := judged(pattern, is_regex=True).grammars:
            walks = [
                text for _ in range(3) if (text := walk(start(rng.choice([*grammar])), rng, 12)) is not None
            ]
            for text in walks + admitted(grammar, TEXTS):
                assert re.fullmatch(pattern, text), (pattern, text)
            finished += len(walks)
    assert finished > 400 * SCALE


def test_a_pattern_is_served_in_full_or_refused_for_what_it_holds():
    served = 0
    for seed in range(300 * SCALE):
        pattern = random_pattern(random.Random(seed))
        # Before a last newline, `$` holds only in Python.
        texts = [text for text in SHORT if "$" not in pattern or not text.endswith("\n")]
        grammar, refusal = judged(pattern, is_regex=True)
        if (python := compiled(pattern)) and not re.search("possessive|for lines", refusal):
            assert (admitted(grammar, texts) if grammar else []) == [*filter(python.fullmatch, texts)], (
                pattern
            )
            served += bool(grammar)
    assert served > 150 * SCALE


def test_any_run_of_symbols_is_read_as_python_reads_it():
    compared = 0
    for seed in range(600 * SCALE):
        rng = random.Random(seed)
        pattern = "".join(rng.choices(PIECES, k=rng.randint(1, 7)))
        python, (grammar, refusal) = compiled(pattern), judged(pattern, is_regex=True)
        if not python:
            newer = "" if HAS_POSSESSIVES else r"|[*+?}]\+|\(\?>"
            assert refusal or re.search(
                rf"\\[dWs]-|-\\[dWs]|\(\?<|stop.*stop|\\[xu]\{{{newer}", pattern, re.S
            )
        elif grammar:
            texts = [
                text for _ in range(3) if (text := walk(start(rng.choice([*grammar])), rng, 20)) is not None
            ]
            assert all(map(python.fullmatch, texts)), (pattern, texts)
            compared += bool(texts)
        else:
            assert re.search("possessive|look-around|back-reference|no text|the flags", refusal), pattern
    assert compared > 60 * SCALE


def in_schema(schema, texts, spelling='"{}"'):
    """Which of these strings the schema's grammar admits, or None if it is refused."""
    spelt = {spelling.format(json.dumps(text, ensure_ascii=False)[1:-1]): text for text in texts}
    grammar = judged(json.dumps(schema)).grammars
    return [spelt[text] for text in admitted(grammar, spelt)] if grammar else None


def test_a_schemas_pattern_is_kept_to_and_kept_from_as_jsonschema_reads_it():
    kept_to = kept_from = 0
    for seed in range(25 * SCALE):
        pattern = random_pattern(random.Random(seed))
        if not (python := compiled(pattern)):
            continue
        inside = in_schema({"type": "string", "pattern": pattern}, TEXTS) or []
        assert all(map(python.search, inside)), pattern
        some = random.Random(seed).sample(TEXTS, 12)
        outside = in_schema({"enum": some, "not": {"pattern": pattern}}, some) or []
        names = {"properties": dict.fromkeys(some, True), "patternProperties": {pattern: False}}
        outside += in_schema(names, TEXTS, '{{"{}":1}}') or []
        outside += in_schema({"patternProperties": {pattern: False}}, TEXTS, '{{"{}":1}}') or []
        assert not any(map(python.search, outside)), pattern
        kept_to, kept_from = kept_to + bool(inside), kept_from + bool(outside)
    assert kept_to > 10 * SCALE
    assert kept_from > 3 * SCALE
