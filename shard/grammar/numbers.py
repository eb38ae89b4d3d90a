"""The ways to write a set of numbers, as expressions for Lark."""

import json
from collections.abc import Iterator
from decimal import Decimal
from itertools import groupby
from typing import NamedTuple

from shard.grammar.dialects import Schema

INTEGER = "-?(?:0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
ZEROS = r"\.0+"

_EXPONENTS = range(-300, 300)
_DECIMAL = r"(?:0|[1-9][0-9]*)(?:\.[0-9]+)?"
# All that a double holds. A model that wanted 9.5 in a range up to 1 would otherwise add digits for ever.
_MANTISSA = r"[1-9](?:\.[0-9]{1,16})?"


class _Bound(NamedTuple):
    size: Decimal
    is_exclusive: bool


def constant(number: int | float, is_full: bool) -> str:
    """A regular expression."""
    sign, exact = "-" * (number < 0), abs(Decimal(str(number))).normalize()
    whole, _, fraction = f"{exact:f}".partition(".")
    if is_full and not fraction and isinstance(number, float):
        return rf"{sign}{whole}(?:\.0+)?"
    if not (is_full and fraction):
        return sign + whole + rf"\.{fraction}" * bool(fraction)
    first, *further = exact.as_tuple().digits
    mantissa = rf"{first}\.{''.join(map(str, further))}0*" if further else rf"{first}(?:\.0+)?"
    return rf"{sign}(?:{whole}\.{fraction}0*|{mantissa}{_exponent([exact.adjusted()])})"


def in_one_piece(schema: Schema, is_full: bool) -> str | None:
    """The body of a terminal. There is none for integers with bounds, or for a step."""
    if len(schema) == 1:
        return f"/{INTEGER if schema['type'] == 'integer' else NUMBER}/"
    if schema["type"] == "integer" or "multipleOf" in schema:
        return None
    # llguidance's own ranges lack 0.10 above 0, and would make a model go on to 0.101.
    branches = []
    for sign, lead in ((1, ""), (-1, "/-/ ")):
        low, high = (_bound(schema, key, sign) for key in ("minimum", "maximum")[::sign])
        low = low if low and low.size >= 0 else None
        if high and high.size < 0:
            continue
        branches.append(lead + _between(_DECIMAL, low, high))
        branches += [lead + each for each in _with_exponents(low, high)] if is_full else []
    return " | ".join(branches)


def in_decimals(schema: Schema) -> str:
    """The body of a rule. llguidance writes no exponent for a number that has a bound or a step."""
    return f"%json {json.dumps({**schema, 'x-guidance': {'whitespace_flexible': False}})}"


def _bound(schema: Schema, key: str, sign: int) -> _Bound | None:
    for name in (key, f"exclusive{key.title()}"):
        if name in schema:
            return _Bound(sign * Decimal(str(schema[name])), name != key)
    return None


def _between(spelling: str, low: _Bound | None, high: _Bound | None) -> str:
    parts = [f"/{spelling}/"]
    parts += [f"/{_above(*low)}/"] if low else []
    parts += [f"~/{_above(high.size, not high.is_exclusive)}/"] if high else []
    return f"({' & '.join(parts)})"


def _above(size: Decimal, is_exclusive: bool) -> str:
    """A regular expression that tells which numbers with no sign and no exponent are that large."""
    whole, _, fraction = f"{abs(size).normalize():f}".partition(".")
    wholes, fractions = [f"[0-9]{{{len(whole) + 1},}}"], [fraction + ".*[1-9]" * is_exclusive]
    for place, digit in enumerate(whole):
        wholes += [f"{whole[:place]}[{int(digit) + 1}-9][0-9]{{{len(whole) - place - 1}}}"] * (digit != "9")
    for place, digit in enumerate(fraction):
        fractions += [f"{fraction[:place]}[{int(digit) + 1}-9]"] * (digit != "9")
    wholes += [whole] * (not fraction and not is_exclusive)
    return rf"(?:{'|'.join(wholes)})(?:\..*)?|{whole}\.(?:{'|'.join(fractions)}).*"


def _with_exponents(low: _Bound | None, high: _Bound | None) -> Iterator[str]:
    """Each has a mantissa from 1 to under 10."""
    if high and not high.size:
        return
    # The powers of ten at which the range begins and ends are only partly in it.
    first = low.size.adjusted() if low and low.size else _EXPONENTS.start
    last = high.size.adjusted() if high else _EXPONENTS.stop
    if inner := [power for power in _EXPONENTS if first < power < last]:
        yield f"/{_MANTISSA}{_exponent(inner)}/"
    for power in sorted({first, last}.intersection(_EXPONENTS[1:])):
        lower = low._replace(size=low.size.scaleb(-power)) if low and power == first else None
        upper = high._replace(size=high.size.scaleb(-power)) if high and power == last else None
        yield f"{_between(_MANTISSA, lower, upper)} /{_exponent([power])}/"


def _exponent(powers: list[int]) -> str:
    signs = {"-": [-power for power in powers if power <= 0], r"\+?": [each for each in powers if each >= 0]}
    branches = (f"{sign}0*(?:{_any_of(sizes)})" for sign, sizes in signs.items() if sizes)
    return f"[eE](?:{'|'.join(branches)})"


def _any_of(sizes: list[int]) -> str:
    """They are consecutive."""
    decades = ((tens, [*group]) for tens, group in groupby(sorted(sizes), lambda size: size // 10))
    return "|".join(f"{tens or ''}[{group[0] % 10}-{group[-1] % 10}]" for tens, group in decades)
