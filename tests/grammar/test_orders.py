"""Large objects and enums, which have fewer orders and spellings than small ones."""

import json
import random

import pytest

from shard.grammar.widths import Width
from tests.grammar.walks import admitted, schema_grammars


def shaped(required, optional=0, **more):
    names = [f"p{number}" for number in range(required + optional)]
    properties = {name: {"const": 1} for name in names}
    return {"type": "object", "properties": properties, "required": names[:required], **more}, names


def written(names):
    return "{" + ",".join(f'"{name}":1' for name in names) + "}"


def check(schema, valid, invalid, widths=(Width.SPELT, Width.OPEN)):
    texts = [*map(written, valid)]
    for width in widths:
        assert admitted(schema_grammars(schema, [width]), [*texts, *map(written, invalid)]) == texts


@pytest.mark.parametrize(("required", "optional"), [(60, 0), (60, 40), (20, 200), (0, 200)])
def test_sixty_required_properties_and_all_optional_ones_come_in_any_order(required, optional):
    (schema, names), rng = shaped(required, optional), random.Random(0)
    chosen = [names[:required] + rng.sample(names[required:], optional // part) for part in (1, 2, 9)]
    orders = [names[::-1], *(rng.sample(each, len(each)) for each in chosen)]
    lacking = [[name for name in orders[1] if name != absent] for absent in names[:required:7]]
    check(schema, orders, [*lacking, *([*each, "p1", "p1"] for each in lacking)])


@pytest.mark.parametrize(("count", "reach"), [(61, 30), (90, 30), (140, 20), (225, 15), (1000, 8)])
def test_more_required_properties_may_overtake_their_neighbours(count, reach):
    (schema, names), rng = shaped(count), random.Random(0)
    moved = sorted(names, key=lambda name: int(name[1:]) + rng.uniform(0, reach))
    too_far = [names[reach], *names[:reach], *names[reach + 1 :]]
    lacking = [moved[1:], moved[:-1], [*moved[:-1], moved[0]]]
    check(schema, [names, moved], [too_far, *lacking], [Width.OPEN])


@pytest.mark.parametrize("width", Width)
@pytest.mark.parametrize("most", [None, 75])
def test_a_large_object_in_the_schemas_order_is_checked_for_each_required_property(width, most):
    rng, (schema, names) = random.Random(0), shaped(0, 110)
    required = rng.sample(names, 70)
    schema |= {"required": required} | ({"maxProperties": most} if most else {})
    optional = [name for name in names if name not in required]
    few, many = ([name for name in names if name in required + optional[-count:]] for count in (5, 6))
    lacking = [[name for name in few if name != absent] for absent in required]
    check(schema, [few, *[many] * (not most)], [*lacking, *[many] * bool(most)], [width])


def test_the_values_of_a_large_enum_may_be_escaped_as_json_dumps_does():
    values = [f"Troms{chr(0xF8 + number)}/😀{number}" for number in range(400)]
    texts = [json.dumps(values[77], ensure_ascii=is_ascii) for is_ascii in (False, True)]
    texts.append(texts[1].replace("/", "\\/"))
    assert admitted(schema_grammars({"enum": values}), [*texts, texts[1].replace("77", "78")]) == texts


@pytest.mark.parametrize("size", [0, 30_000], ids=["small", "large"])
def test_no_escape_lets_a_listed_name_pass_for_another(size):
    properties = {name: {"type": "integer"} for name in ("a_b", "é/")}
    schema = {"properties": properties, "additionalProperties": True, "description": "x" * size}
    listed = ["a_b", "a\\u005fb", "\\u0061_b", "é/", "\\u00e9\\/", "\\u00E9/"]
    valid = ['{"a\\u005fb":1}', '{"\\u00e9\\/":1}', '{"\\u00e8":"x"}']
    assert admitted(schema_grammars(schema), valid + [f'{{"{name}":"x"}}' for name in listed]) == valid
