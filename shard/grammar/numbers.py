"""The ways to write a set of numbers, as expressions for Lark."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal

from shard.grammar.dialects import Schema

INTEGER = "-?(?:0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"

_EXPONENTS = range(-300, 300)
_MANTISSA = r"[1-9](?:\.[0-9]+)?"


def constant(number: int | float, is_full: bool) -> str:
    """A regular expression."""
    sign, exact = "-" * (number < 0), abs(Decimal(str(number))).normalize()
    whole, _, fraction = f"{exact:f}".partition(".")
    if not (is_full and fraction):
        return sign + whole + rf"\.{fraction}" * bool(fraction)
    first, *further = exact.as_tuple().digits
    mantissa = rf"{first}\.{''.join(map(str, further))}0*" if further else rf"{first}(?:\.0+)?"
    return rf"{sign}(?:{whole}\.{fraction}0*|{mantissa}{_exponent([exact.adjusted()])})"


def unbounded(schema: Schema) -> str | None:
    """A regular expression, if the numbers have a type and no other rule."""
    return {"integer": INTEGER, "number": NUMBER}[schema["type"]] if len(schema) == 1 else None


def in_decimals(schema: Schema) -> str:
    """The body of a rule. llguidance writes no exponent for a number that has a bound or a step."""
    return f"%json {json.dumps({**schema, 'x-guidance': {'whitespace_flexible': False}})}"


def with_exponents(schema: Schema) -> Iterator[tuple[str, str]]:
    """The bodies of rules for a mantissa from 1 to under 10, each with a terminal for its exponents."""
    if schema["type"] == "integer" or "multipleOf" in schema:
        return
    for sign in (1, -1):
        low, high = (_bound(schema, key, sign) for key in ("minimum", "maximum")[::sign])
        least, most = low[0] if low else Decimal(0), high[0] if high else Decimal(math.inf)
        if most <= 0:
            continue
        # The powers of ten at which the range begins and ends are only partly in it.
        first = least.adjusted() if least > 0 else _EXPONENTS.start
        last = most.adjusted() if high else _EXPONENTS.stop
        if inner := [power for power in _EXPONENTS if first < power < last]:
            yield f"/{'-' * (sign < 0)}{_MANTISSA}/", f"/{_exponent(inner)}/"
        for power in {first, last}.intersection(_EXPONENTS[1:]):
            lower = max((Decimal(1), False), (least.scaleb(-power), bool(low and low[1])))
            upper = min((Decimal(10), False), (most.scaleb(-power), not (high and high[1])))
            if mantissas := _range(sign, lower, (upper[0], not upper[1])):
                yield in_decimals(mantissas), f"/{_exponent([power])}/"


def _bound(schema: Schema, key: str, sign: int) -> tuple[Decimal, bool] | None:
    """Its value, and whether it is exclusive."""
    for name in (key, f"exclusive{key.title()}"):
        if name in schema:
            return sign * Decimal(str(schema[name])), name != key
    return None


def _range(sign: int, lower: tuple[Decimal, bool], upper: tuple[Decimal, bool]) -> Schema | None:
    """llguidance misjudges an exclusive bound in a narrow range, so each is moved inside."""
    grain = Decimal("1e-14")
    least = lower[0].quantize(grain, "ROUND_CEILING") + grain * lower[1]
    most = upper[0].quantize(grain, "ROUND_FLOOR") - grain * upper[1]
    ends = sorted([sign * float(least), sign * float(most)])
    return {"type": "number", "minimum": ends[0], "maximum": ends[1]} if least <= most else None


def _exponent(powers: list[int]) -> str:
    signs = {"-": [-power for power in powers if power <= 0], r"\+?": [each for each in powers if each >= 0]}
    branches = (f"{sign}0*(?:{'|'.join(map(str, sizes))})" for sign, sizes in signs.items() if sizes)
    return f"[eE](?:{'|'.join(branches)})"
