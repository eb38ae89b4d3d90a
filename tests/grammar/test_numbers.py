"""A number with bounds may be written in any usual way, and in no way that leaves them."""

import operator
import random
from decimal import Decimal

from shard.grammar.widths import Width
from tests.grammar.walks import admitted, schema_grammars

SIZES = [0, 1e-7, 0.09, 0.1, 0.25, 0.75, 0.999, 1, 1.5, 9.9, 10, 19.09, 99, 100, 909, 1200.5, 1e15]
VALUES = sorted({sign * size for size in SIZES for sign in (1, -1)})
LOWER = {"minimum": operator.ge, "exclusiveMinimum": operator.gt}
UPPER = {"maximum": operator.le, "exclusiveMaximum": operator.lt}


def spellings(value):
    exact = Decimal(str(value))
    for near in (exact, exact + Decimal("1e-9"), exact - Decimal("1e-9")):
        yield from (f"{near.normalize():f}", f"{near:.11f}")
        if near and len(near.normalize().as_tuple().digits) <= 17:
            yield from (f"{near.normalize():e}", f"{near:.16E}".replace("E+", "E0"))


def test_a_spelling_is_admitted_exactly_if_its_value_is_in_the_range():
    rng, texts = random.Random(0), ["-0.0", *(text for value in VALUES for text in spellings(value))]
    for _ in range(60):
        ends = zip((LOWER, UPPER), sorted(rng.sample(VALUES, 2)), strict=True)
        bounds = dict(rng.sample([(rng.choice([*keys]), end) for keys, end in ends], rng.choice([1, 2, 2])))
        expected = [
            text
            for text in texts
            if all((LOWER | UPPER)[key](Decimal(text), Decimal(str(end))) for key, end in bounds.items())
        ]
        assert admitted(schema_grammars({"type": "number", **bounds}, [Width.SPELT]), texts) == expected, (
            bounds
        )


def test_digits_that_need_an_exponent_to_be_in_the_range_come_to_an_end():
    texts = [f"9.{'5' * count}e-1" for count in (16, 17)]
    assert admitted(schema_grammars({"type": "number", "maximum": 1}), texts) == texts[:1]


def test_a_whole_multiple_may_have_a_point_unless_it_is_an_integer():
    for kind, texts in [("number", ["5", "5.0"]), ("integer", ["5"])]:
        assert admitted(schema_grammars({"type": kind, "multipleOf": 5}), ["5", "5.0", "5.5", "6.0"]) == texts
