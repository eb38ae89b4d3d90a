"""Schemas in which some way leads nowhere. The model must be kept off that way, or the schema refused."""

import json
import random

import pytest

from tests.grammar.walks import admitted, assert_walks_are_valid, judged

SEEDS = range(20)
FLAG, DIGIT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}
NO_NUMBER = {"type": "integer", "minimum": 1, "maximum": 2, "multipleOf": 3}
NO_STRING = {"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 3}
ENDLESS = {"$ref": "#/$defs/endless"}


def having(properties, required="", **rules):
    return {"type": "object", "properties": properties, "required": list(required), **rules}


def closed(properties, required="", **rules):
    return having(properties, required, additionalProperties=False, **rules)


def text(pattern, **rules):
    return {"type": "string", "pattern": pattern, **rules}


def items(first, rest, **rules):
    return {"type": "array", "prefixItems": first, "items": rest, **rules}


def whole(schema):
    return {**schema, "$defs": {"endless": having({"a": ENDLESS}, "a")}}


SERVED = {
    "a pattern of the listed name": (closed({"a": DIGIT}, "a", patternProperties={"^a$": {}}), [{"a": 1}]),
    "a pattern of several listed names": (
        closed({"a": FLAG, "b": FLAG}, patternProperties={"^[ab]$": FLAG}),
        [{}, {"b": True}],
    ),
    "a pattern of a name that is only required": (
        closed({}, "a", patternProperties={"^a$": DIGIT}),
        [{"a": 1}],
    ),
    "a pattern of a forbidden name": (closed({"a": False}, patternProperties={"^a$": DIGIT}), [{}]),
    "a pattern with one name to spare": (
        closed({"a": DIGIT}, "a", patternProperties={"^ab?$": DIGIT}),
        [{"a": 1, "ab": 2}],
    ),
    "a pattern of no name": (closed({"a": FLAG}, patternProperties={r"[^\s\S]": {}}), [{"a": True}]),
    "a pattern of a name that needs an escape": (
        closed({}, patternProperties={r"^b\x01$": {}}),
        [{"b\x01": 1}],
    ),
    "patterns that share a name": (
        closed({}, patternProperties={"^a": DIGIT, "b$": FLAG}),
        [{"a": 1, "b": True}],
    ),
    "a pattern that forbids every name": (having({}, patternProperties={".*": False}), [{}]),
    "patterns that forbid every other name": (
        having({"a": FLAG}, patternProperties={"^a$": {}, r"^([^a]|a[\s\S]|$)": NO_NUMBER}),
        [{"a": True}],
    ),
    "a pattern from another part": (
        {"allOf": [having({"a": DIGIT}, "a"), closed({}, patternProperties={"^a$": {"minimum": 5}})]},
        [{"a": 5}],
    ),
    "a listed object that a pattern also describes": (
        closed({"a": having({"x": FLAG}, "x")}, "a", patternProperties={"^[ab]$": having({"y": FLAG})}),
        [{"a": {"x": True}, "b": {"y": True}}],
    ),
    "an impossible optional property": (
        having({"a": FLAG, "b": NO_NUMBER, "c": NO_STRING, "d": {"enum": []}}),
        [{"a": True}],
    ),
    "impossible other properties": (having({"a": FLAG}, additionalProperties=NO_STRING), [{"a": True}]),
    "impossible items": (items([FLAG], NO_NUMBER), [[], [True]]),
    "an impossible second item": (items([FLAG, NO_STRING, FLAG], FLAG), [[True]]),
    "an impossible branch": ({"anyOf": [having({"a": NO_STRING}, "a"), NO_NUMBER, FLAG]}, [True]),
    "one more property, of which one can be had": (
        closed({"a": NO_NUMBER, "b": FLAG}, minProperties=1),
        [{"b": True}],
    ),
    "one more property, from the pattern that has a name left": (
        closed({"a": FLAG}, "a", patternProperties={"^a$": {}, "^b$": FLAG}, minProperties=2),
        [{"a": True, "b": True}],
    ),
    "room for a property that has no name": (
        closed({"a": FLAG}, "a", patternProperties={"^a$": {}}, maxProperties=2),
        [{"a": True}],
    ),
    "no room for an optional property": (having({"a": FLAG, "b": FLAG}, "a", maxProperties=1), [{"a": True}]),
    "a range with few multiples": ({**DIGIT, "minimum": 8, "maximum": 130, "multipleOf": 61}, [61, 122]),
    "a multiple at the end of its range": (
        {"type": "number", "minimum": 0.3, "maximum": 0.5, "multipleOf": 0.25},
        [0.5],
    ),
    "a branch that is too long": (text("^(a|b{5})$", maxLength=3), ["a"]),
    "a branch that is too short": (text("^(aa|bbb)*$", minLength=5, maxLength=5), ["aabbb"]),
    "long counts": (text(r"^([a-z]{1,63}\.){1,9}[a-f]{40}$", maxLength=99), ["a." + "b" * 40]),
    "a branch of no text": (text(r"^(a|b[^\s\S]|c^d|e$f)$"), ["a"]),
    "a branch that needs an escape": (text(r"^(a|b\x01|\x7fc)$"), ["a", "b\x01"]),
    "an endless optional property": (having({"a": FLAG, "b": ENDLESS}), [{"a": True}]),
    "endless items": (items([FLAG], ENDLESS), [[True]]),
    "endless values of a pattern": (closed({"a": FLAG}, patternProperties={"^x": ENDLESS}), [{"a": True}]),
}
REFUSED = {
    "one more property, with no name left": (
        closed({"a": FLAG}, "a", patternProperties={"^a$": {}}, minProperties=2),
        "no value",
    ),
    "one property, with every name forbidden": (
        having({}, patternProperties={"^": False}, minProperties=1),
        "no value",
    ),
    "too many required properties": (having({}, "ab", maxProperties=1), "no value"),
    "an impossible required property": (having({"a": having({"b": NO_NUMBER}, "b")}, "a"), "no value"),
    "an impossible required item": (items([FLAG], NO_STRING, minItems=2), "no value"),
    "an empty range": ({"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2}, "no value"),
    "a long branch beside a short one": (text(r"^$|^\w+( \w+){200}$", maxLength=255), "too involved"),
    "counts that multiply": (text("^([^,]{1,50},?){0,100}$"), "too involved"),
    "counts that multiply in a name": (
        closed({}, patternProperties={"^([^,]{1,50},?){0,100}$": {}}),
        "too involved",
    ),
    "no end": (ENDLESS, "no value"),
    "a rule for names": (having({"a": FLAG}, "a", propertyNames={"maxLength": 0}), "propertyNames"),
}


@pytest.mark.parametrize("kind", SERVED)
def test_every_output_that_is_begun_can_be_finished(kind):
    schema, values = whole(SERVED[kind][0]), [json.dumps(value) for value in SERVED[kind][1]]
    grammar, refusal = judged(json.dumps(schema))
    assert not refusal
    assert admitted(grammar, values) == values
    for seed in SEEDS:
        assert assert_walks_are_valid(schema, grammar, random.Random(seed), 2)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_schema_with_no_way_out_is_refused_at_once(kind):
    schema, cause = REFUSED[kind]
    assert cause in judged(json.dumps(whole(schema))).refusal
