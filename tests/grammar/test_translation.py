import datetime
import enum
import json
import random
import uuid
from typing import Annotated, Literal

import pytest
from pydantic import AnyUrl, BaseModel, Field

from shard.grammar.loosening import loosen
from shard.grammar.widths import Width
from tests.end_to_end.schemas import FLAG, WORD, record
from tests.grammar.walks import admits, admitted, assert_walks_are_valid, schema_grammars

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
CASH_OR_CARD = {
    "properties": {"cash": FLAG, "card": FLAG},
    "type": "object",
    "additionalProperties": False,
    "oneOf": [{"required": ["cash"]}, {"required": ["card"]}],
}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
ENDLESS = {"$defs": {"a": record(next={"$ref": "#/$defs/a"})}}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


def check(schema, valid, invalid):
    grammar = schema_grammars(schema, [Width.USUAL, Width.SPELT])
    assert [text for text in valid + invalid if admits(grammar, text)] == valid
    assert assert_walks_are_valid(schema, schema_grammars(schema), random.Random(0), 10)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (CASH_OR_CARD, ['{"cash": true}', '{"card": false}'], ['{"cash": true, "card": true}', "{}"]),
        ({"oneOf": [record(meow=FLAG), record(bark=FLAG)]}, ['{"meow": true}', '{"bark": true}'], ["{}"]),
        ({"oneOf": [{"enum": [1, 2]}, {"enum": [2.0, True]}]}, ["1", "true"], ["2"]),
        ({"oneOf": [{**STRING, "maxLength": 1}, {**STRING, "pattern": "ab"}]}, ['"a"', '"xab"'], ['"xy"']),
        ({"oneOf": [{"type": "array", "items": each} for each in (FLAG, WORD)]}, ["[true]", '["a"]'], ["[]"]),
        ({"oneOf": [{**INTEGER, "maximum": 0}, {"type": "number", "minimum": 0.5}]}, ["0", "0.5"], ["0.2"]),
        ({"enum": ["a", "b"], "not": {"const": "a"}}, ['"b"'], ['"a"']),
        ({**ENDLESS, "properties": {"a": {"$ref": "#/$defs/a"}}}, ["{}"], ['{"a": {"next": {}}}']),
        ({"type": "object", "properties": {"next": {"$ref": "#"}}}, ['{"next": {"next": {}}}'], ["1"]),
        ({**record(a=INTEGER), "additionalProperties": {}}, ['{"a":1,"b":1}'], [r'{"a":1,"\u0061":[]}']),
        ({"const": "\x01"}, [r'"\u0001"'], ['""']),
        ({"prefixItems": [INTEGER], "additionalItems": False}, ["[1]"], ['["a"]']),
        ({"items": [INTEGER], "allOf": [True], "additionalItems": False, **DRAFT_7}, ["[1]"], ["[1, 2]"]),
        ({**record(a=FLAG), "x-guidance": {"key_separator": "="}}, ['{"a": true}'], ['{"a"=true}']),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.1", "0.001", "0.5"], ["0", "0.0"]),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, ["-1.2"], ["-1"]),
        ({**INTEGER, "minimum": 2**53 + 1}, [str(2**53 + 2)], [str(2**53)]),
        ({**INTEGER, "multipleOf": 86_400, "minimum": 1, "maximum": 10**6}, ["172800"], ["0", "86401"]),
        ({**INTEGER, "multipleOf": 9973, "minimum": 1, "maximum": 10**7}, ["19946"], ["0"]),
        (record("a", a={**INTEGER, "multipleOf": 1.5, "minimum": 1, "maximum": 2}), ["{}"], ['{"a": 1}']),
        ({**STRING, "format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"']),
        ({**STRING, "format": "time"}, ['"23:59:59Z"'], ['"22:59:60Z"']),
        ({**STRING, "pattern": "^[a&&b].$"}, ['"&x"'], [r'"a\r"']),
        ({**INTEGER, "format": "int32", "nullable": True}, ["1"], ["1.5"]),
        ({"components": {"schemas": {"Pet": WORD}}, "$ref": "#/components/schemas/Pet"}, ['"a"'], ["1"]),
    ],
    ids=lambda value: str(value)[:40],
)  # fmt: skip
def test_a_schema_is_enforced(schema, valid, invalid):
    check(schema, valid, invalid)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(a={"oneOf": [INTEGER, {"type": "number"}]}), "at #/properties/a: one value could match two"),
        ({"oneOf": [record(a=WORD), record(a=STRING)]}, "Use `anyOf`"),
        ({**ENDLESS, "$ref": "#/$defs/a"}, "no value"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "back to itself"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"dependencies": {"a": ["b"]}}, "dependencies"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"const": 2**53 + 1}, "too large"),
        ({**INTEGER, "multipleOf": 10**6, "minimum": 1, "maximum": 10**10}, "multipleOf"),
        (
            {"allOf": [{"anyOf": [{"required": [f"{n}{x}"]} for x in "ab"]} for n in range(40)]},
            "combinations",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises(ValueError, match=cause):
        schema_grammars(schema)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Colour = Colour.RED


class Pack(BaseModel):
    kind: Literal["pack"] = "pack"
    members: list[Annotated["Cat | Pack", Field(discriminator="kind")]] = Field([], max_length=2)


class Owner(BaseModel):
    pet: Cat | Pack = Field(discriminator="kind", description="A union with tags that have defaults")
    born: datetime.date | None
    key: uuid.UUID
    place: tuple[int, bool]
    marks: dict[str, Annotated[int, Field(gt=0, le=10)]]
    home: AnyUrl | None = None


CAT_OR_DOG = {
    "oneOf": [record("kind", kind={"const": "cat"}), record(kind={"const": "dog"})],
    "discriminator": {"propertyName": "kind"},
}
NAMED = {"type": "object", "properties": {"name": WORD, "kind": {"const": "fish"}}, "required": ["name"]}


@pytest.mark.parametrize("schema", [{"oneOf": [CAT_OR_DOG, NAMED]}, {**NAMED, "not": CAT_OR_DOG}])
def test_a_value_without_a_tag_can_match_a_rival_that_has_a_discriminator(schema):
    check(schema, ['{"name": "a", "kind": "fish"}'], ['{"name": "a"}'])


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [0.5, 1, 1.5]},
        {"type": "number", "minimum": 0, "maximum": 1},
        {"type": "number", "minimum": 1, "maximum": 1.5},
        {"type": "number", "minimum": 0, "maximum": 2, "multipleOf": 0.5},
    ],
    ids=str,
)
def test_a_whole_number_among_fractions_may_have_a_point(schema):
    assert admitted(schema_grammars(schema), ["1", "1.0", "1.", "2.5"]) == ["1", "1.0"]
    assert admitted(schema_grammars({**schema, "type": "integer"}), ["1", "1.0"]) == ["1"]


def test_two_spellings_of_one_pattern_both_apply():
    patterns = {r"^\d$": INTEGER, "^[0-9]$": {"minimum": 5}}
    schema = {"type": "object", "patternProperties": patterns, "additionalProperties": False}
    check(schema, ['{"1": 5}'], ['{"1": "a"}', '{"1": 4}'])


def test_what_pydantic_writes_is_enforced_and_pydantic_reads_it_back():
    pack = Pack(members=[Cat(), Pack()])
    owner = Owner(
        pet=pack, born=datetime.date(2020, 2, 29), key=uuid.UUID(int=7), place=(1, True), marks={"a": 3}
    )
    text = owner.model_dump_json()
    check(Owner.model_json_schema(), [text], [text.replace('"kind":"cat",', "")])


def test_a_wide_tagged_union_is_within_the_limits():
    branches = [record(kind={"const": f"k{number}"}, value=INTEGER) for number in range(500)]
    assert admits(schema_grammars({"oneOf": branches}), '{"kind": "k499", "value": 1}')
    assert admits(schema_grammars({"oneOf": [{"const": number} for number in range(2000)]}), "1999")


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({**STRING, "pattern": ZOD_EMAIL}, ['"a@b.org"'], ['"a"']),
        ({**STRING, "pattern": r"^(a)\1$", "maxLength": 2}, ['"aa"'], ['"aaa"']),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, ["[1, 1]"], ['["a"]']),
        ({**STRING, "format": "base64"}, ['"?"'], ["1"]),
        ({"oneOf": [INTEGER, {"type": "number"}]}, ["1", "1.5"], ['"a"']),
        (CASH_OR_CARD, ['{"cash": true}'], ['{"cash": true, "card": true}']),
        ({"type": "object"}, ['{"a": [1]}'], ["1"]),
        ({"type": "object", "properties": {}}, ["{}"], ['{"a": 1}']),
        (
            record(a={"$ref": "elsewhere.json"}, uniqueItems=FLAG),
            ['{"a": 1, "uniqueItems": true}'],
            ['{"a": 1}'],
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_loosening_drops_only_what_cannot_be_enforced(schema, valid, invalid):
    as_given = json.dumps(schema)
    check(loosen(schema), valid, invalid)
    assert json.dumps(schema) == as_given


def test_an_answer_has_a_listed_key_before_any_of_its_own():
    texts = ['{"age": 31, "user": 1}', "{}", '{"user": {"age": 31}}']
    assert admitted(schema_grammars({"type": "object", "properties": {"age": {}}}), texts) == texts[:2]
