"""The strings, numbers, booleans and nulls of a case."""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

from shard.grammar.cases import Case, Cases
from shard.grammar.dialects import WIDEST_BOUND, Schema
from shard.grammar.formats import FORMATS, format_patterns
from shard.grammar.patterns import Pattern
from shard.grammar.probe import Probe
from shard.grammar.values import Constants, Numbers, Scalar, Strings
from shard.types import MAX_STEP_DIGITS

_LONGEST_STRING = 2**31 - 1
_LISTED_MULTIPLES = 2000
_UNBOUNDED_STEP_DIGITS = 7
_FINITE: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


class _Bound(NamedTuple):
    """A lower bound, or an upper one negated, so that the tighter of two is the larger."""

    value: Fraction
    is_exclusive: bool

    def admits(self, number: Fraction) -> bool:
        return number > self.value or (number == self.value and not self.is_exclusive)

    def first_multiple(self, step: Fraction) -> Fraction:
        multiple = math.ceil(self.value / step) * step
        return multiple if self.admits(multiple) else multiple + step


class Scalars:
    def __init__(self, cases: Cases, probe: Probe) -> None:
        self._cases = cases
        self._document = cases.document
        self._probe = probe
        self._read = functools.cache(Pattern)

    def values(self, case: Case, kind: str, ours: Case | None = None) -> Scalar | None:
        """None if no value of this kind fits. Parts that `ours` lacks are a rival's, and are read widely."""
        constants = self.constants(case, kind)
        if constants == []:
            return None
        if kind == "number":
            return self._number(case, constants)
        return self._string(case, constants, ours) if kind == "string" else Constants(constants or [])

    def constants(self, case: Case, kind: str) -> list[Any] | None:
        """The only values that may fit, where they can be listed."""
        if case.values is None:
            return _FINITE.get(kind)
        self._cases.spend(len(case.values) // 16)
        types = case.types & ({"number", "integer"} if kind == "number" else {kind})
        return [value for (name, _), value in case.values.items() if name in types]

    def pattern(self, part: Schema, pattern: str) -> Pattern:
        try:
            return self._read(pattern)
        except ValueError as error:
            raise self._document.fault(part, str(error)) from None

    def _string(self, case: Case, constants: list[str] | None, ours: Case | None) -> Scalar | None:
        least, most = self._cases.size_range(case, "Length")
        longest = _LONGEST_STRING if most is None else min(most, _LONGEST_STRING)
        rules, patterns, field = [], [], self._document.field
        for part in case.parts:
            if "pattern" in part:
                patterns.append(pattern := self.pattern(part, field(part, "pattern", str)))
                is_rivals = ours and all(part is not own for own in ours.parts)
                rules.append(pattern.wide if is_rivals else pattern.narrow)
            if "format" in part:
                if (name := field(part, "format", str)) not in FORMATS:
                    cause = f"the format {name!r:.40} cannot be enforced: take it out of the schema"
                    raise self._document.fault(part, cause)
                rules += format_patterns(name)
        if least > longest:
            return None
        try:
            if constants is not None:
                fitting = [text for text in constants if least <= len(text) <= longest]
                for rule in rules:
                    fitting = [text for text in fitting if self._probe.matches(rule.text, text)]
                return Constants(fitting) if fitting else None
            has_others = len(rules) > 1 or least > 0 or most is not None
            is_hard = any(each.may_be_hard(least, has_others) for each in patterns)
            strings = Strings(least, None if most is None else longest, tuple(rules), is_hard=is_hard)
            if rules and self._probe.is_empty(strings):
                return None
            if is_hard and not ours:
                self._probe.rehearse(strings)
            return strings
        except ValueError as error:
            owner = next(part for part in case.parts if part.keys() & {"pattern", "format"})
            raise self._document.fault(owner, str(error)) from None

    def _number(self, case: Case, constants: list[int | float] | None) -> Scalar | None:
        low, high = self._bound(case, "minimum", 1), self._bound(case, "maximum", -1)
        step, is_integer = self._step(case), "number" not in case.types

        def fits(number: Fraction) -> bool:
            within = (not low or low.admits(number)) and (not high or high.admits(-number))
            return within and not (step and number % step)

        if constants is not None:
            for number in constants:
                if not abs(number) <= WIDEST_BOUND or float(number) != number:
                    raise ValueError(f"the constant {number!r:.40} is too large to be written exactly")
            fitting = [number for number in constants if fits(Fraction(str(number)))]
            # Beside 1.5, a model that could not write 1.0 would be left with 1.5 after the point.
            has_points = not is_integer and any(isinstance(number, float) for number in fitting)
            return Constants([*map(float if has_points else int, fitting)]) if fitting else None
        grid = _common_multiple(step or Fraction(1), Fraction(1)) if is_integer else step
        if low and high and not fits(low.first_multiple(grid) if grid else (low.value - high.value) / 2):
            return None
        if (
            step
            and grid
            and not is_usable_step(grid, MAX_STEP_DIGITS if low or high else _UNBOUNDED_STEP_DIGITS)
        ):
            return self._number(case, _multiples(grid, low, high))
        schema: Schema = {"type": "integer" if is_integer else "number"}
        for bound, key, sign in ((low, "minimum", 1), (high, "maximum", -1)):
            if bound:
                value, is_exclusive = (bound.first_multiple(grid), False) if grid else bound
                if abs(value) > WIDEST_BOUND:
                    raise ValueError(f"a `{key}` beyond {WIDEST_BOUND:g} cannot be enforced")
                schema[f"exclusive{key.title()}" if is_exclusive else key] = sign * _double_from(value)
        if step and grid:
            schema["multipleOf"] = float(grid)
        if not (step or (low and high and not is_integer)) or not self._probe.is_empty(Numbers(schema)):
            return Numbers(schema)
        # llguidance misses some multiples at the ends of a range, such as 0.5 among those of 0.25.
        return self._number(case, _multiples(grid, low, high)) if grid else None

    def _bound(self, case: Case, key: str, sign: int) -> _Bound | None:
        exclusive_key, bounds = f"exclusive{key.title()}", []
        for part in case.parts:
            flag = part.get(exclusive_key, False)  # a boolean in draft 4 and OpenAPI 3.0, and later a number
            if key in part:
                bounds.append(_Bound(sign * self._exact(part, key), flag is True))
            if not isinstance(flag, bool):
                bounds.append(_Bound(sign * self._exact(part, exclusive_key), True))
        return max(bounds, default=None)

    def _step(self, case: Case) -> Fraction | None:
        step = None
        for part in case.parts:
            if "multipleOf" in part:
                if not (size := abs(self._exact(part, "multipleOf"))):
                    raise self._document.fault(part, "`multipleOf` must not be 0")
                step = _common_multiple(step or size, size)
        return step

    def _exact(self, part: Schema, key: str) -> Fraction:
        number = part[key]
        if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < math.inf:
            raise self._document.fault(part, f"`{key}` must be a number")
        return Fraction(str(number))


def is_usable_step(step: Fraction, digits: int = MAX_STEP_DIGITS) -> bool:
    """llguidance keeps a state for each remainder, and scales the step by ten until it is whole."""
    scaled = float(min(step, Fraction(WIDEST_BOUND)))
    while scaled % 1:
        scaled *= 10
    return 0 < scaled < 10**digits


def _multiples(step: Fraction, low: _Bound | None, high: _Bound | None) -> list[int | float]:
    if not low or not high or -high.value - low.value > step * _LISTED_MULTIPLES:
        raise ValueError(f"this `multipleOf` needs bounds that leave at most {_LISTED_MULTIPLES} values")
    first = low.first_multiple(step)
    if max(abs(low.value), abs(high.value)) > WIDEST_BOUND:
        raise ValueError(f"a bound beyond {WIDEST_BOUND:g} cannot be enforced")
    exact = [first + count * step for count in range((-high.value - first) // step + 1)]
    return [int(number) if number.denominator == 1 else float(number) for number in exact]


def _common_multiple(first: Fraction, second: Fraction) -> Fraction:
    return Fraction(
        math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator)
    )


def _double_from(value: Fraction) -> float:
    """llguidance holds a bound as a double. Rounding must not let a smaller number in."""
    double = float(value)
    held = Fraction(double) if double.is_integer() else Fraction(str(double))
    return double if held >= value else math.nextafter(double, math.inf)
