"""Seeded random schemas, sound and broken. NEURON_SHARD_FUZZ=20 makes each test twenty times as long."""

import json
import os
import random

import pytest

from shard.grammar.loosening import loosen
from shard.grammar.matcher import start
from shard.grammar.widths import Width
from shard.grammar.worker import Worker
from tests.grammar.walks import assert_walks_are_valid, source, walk

SCALE = int(os.environ.get("NEURON_SHARD_FUZZ", "1"))
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
NUMBERS = [0, 1, 2, -1, -3, 7, 10, 0.5, -0.5, 0.05, 0.25, 1.5, 1.05, -1.25, 99.9, 100, 2**53 + 1]
CONSTANTS = [None, True, False, 0, 1, 1.0, 2.5, "", "a", "b", "é\n", "\x01", [], [1], {}, {"a": 1}]
PATTERNS = [
    "a", "^a", "b$", "^[ab]+$", "^[0-9]{2}$", r"^\S\s$", "^.?$", "^$", "^a$", "^[abc]$", ".*", r"^\w",
    r"^b\x01?$",
]  # fmt: skip


@pytest.fixture(scope="module")
def translate():
    """In the worker, and so under its caps. It raises if the translation fails in any way but a refusal."""
    worker = Worker()

    def within_caps(text, is_regex=False):
        verdict = worker.translate(source(text, is_regex), Width, seconds=5)
        assert not verdict.refusal.startswith(("compiling it", "panic")), (text, verdict.refusal)
        return verdict.grammars

    return within_caps


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample("abc", rng.randint(1, 2))

    if rng.random() < 0.08:
        return rng.choice([True, False, {"$ref": "#/$defs/shared"}])
    kind = rng.choice(TYPES if depth < 1 else [*TYPES, "object", "object", "object", "array"])
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    numeric = {key: lambda: rng.choice(NUMBERS) for key in bounds}
    numeric["multipleOf"] = lambda: rng.choice([2, 3, 0.5, 0.01, 1.5, 10])
    sizes = {"string": "Length", "array": "Items", "object": "Properties"}
    keywords = {
        "integer": numeric,
        "number": numeric,
        "string": {"pattern": lambda: rng.choice(PATTERNS)},
        "array": {"items": inner, "prefixItems": several},
        "object": {
            "properties": lambda: {name: inner() for name in names()},
            "required": names,
            "additionalProperties": inner,
            "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
        },
    }.get(kind, {})
    schema = {key: make() for key, make in keywords.items() if depth >= 0 and rng.random() < 0.45}
    for end in ("min", "max"):
        if kind in sizes and rng.random() < 0.15:
            schema[end + sizes[kind]] = rng.randint(0, 3)
    if rng.random() < 0.8:
        schema["type"] = kind
    if rng.random() < 0.1:
        schema["enum"] = rng.sample(CONSTANTS, 6)
    if depth > 0 and rng.random() < 0.4:
        key = rng.choice(["oneOf", "oneOf", "anyOf", "allOf", "not"])
        schema = {**(schema if rng.random() < 0.5 else {}), key: inner() if key == "not" else several()}
    return schema


def random_document(rng):
    shared = {
        "type": "object",
        "properties": {"a": random_schema(rng, 1)},
        "required": rng.choice([[], ["a"]]),
    }
    return {"allOf": [random_schema(rng, rng.randint(0, 3))], "$defs": {"shared": shared}}


def test_random_schemas_are_enforced_or_refused(translate):
    accepted = 0
    for seed in range(150 * SCALE):
        rng = random.Random(seed)
        schema = random_document(rng)
        if grammar := translate(json.dumps(schema)):
            accepted += bool(assert_walks_are_valid(schema, grammar, rng, 6))
    assert accepted > 60 * SCALE


def damaged(rng, value):
    if rng.random() < 0.04:
        return rng.choice(
            [*CONSTANTS, -1, 1e400, 10**400, float("nan"), "#", "#/allOf/9", "//[", "\ud800", [[]]]
        )
    if isinstance(value, dict):
        keys = [
            "$ref",
            "$id",
            "type",
            "const",
            "format",
            "discriminator",
            "items",
            "required",
            "oneOf",
            "enum",
        ]
        return {rng.choice(keys) if rng.random() < 0.04 else k: damaged(rng, v) for k, v in value.items()}
    return [damaged(rng, item) for item in value] if isinstance(value, list) else value


def test_damaged_schemas_get_a_grammar_or_a_reason(translate):
    refused = 0
    for seed in range(200 * SCALE):
        rng = random.Random(seed)
        schema = damaged(rng, random_document(rng))
        for variant in (schema, loosen(schema)):
            if grammar := translate(json.dumps(variant)):
                walk(start(rng.choice([*grammar])), rng, 60)
            refused += not grammar
    assert 40 * SCALE < refused < 360 * SCALE
