"""The nearest schema that can be enforced, for a tool that must be called and is not `strict`."""

import contextlib
import json
import time
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from shard.grammar.cases import UNENFORCEABLE
from shard.grammar.dialects import WIDEST_BOUND, Schema, rewrite, simplify
from shard.grammar.document import Document, check_depth
from shard.grammar.formats import FORMATS
from shard.grammar.patterns import without_lookarounds
from shard.grammar.probe import Probe, grammar_for
from shard.grammar.scalars import is_usable_step
from shard.grammar.translation import translate
from shard.grammar.values import Numbers, Strings
from shard.types import MAX_ENUM_VALUES

_DROPPED = {*UNENFORCEABLE, "then", "else"}
# The caller has no worker to stop, so a pattern is dropped if it is very long or many slow ones precede it.
_LONGEST_PROBE = 2000
_LONGEST_SPELT_PROBE = 20 * _LONGEST_PROBE
_PROBING_SECONDS = 0.25


def loosen(schema: Any) -> Any:
    """A copy without the rules that cannot be enforced. It raises ValueError only past a limit on nesting.

    A schema that is malformed, too large or impossible to satisfy stays so, and the shard refuses it.
    """
    return loosen_each([schema])[0]


def loosen_each(schemas: Sequence[Any]) -> list[Any]:
    """They share one allowance of time."""
    loosener = _Loosener()
    return [_loosen(schema, loosener) for schema in schemas]


def _loosen(schema: Any, loosener: "_Loosener") -> Any:
    check_depth(schema)
    loose = rewrite(simplify(schema), loosener.loosen_one)
    text = json.dumps(loose)
    _drop_lost_references(loose)
    if '"oneOf"' in text or '"not"' in text:
        try:
            translate(loose, _Unasked())
        except (ValueError, RecursionError):
            loose = rewrite(loose, _allow_overlap)
            _drop_lost_references(loose)
    return loose


class _Loosener:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + _PROBING_SECONDS
        self._verdicts: dict[str, bool] = {}

    def loosen_one(self, written: Schema) -> Schema:
        schema = {key: value for key, value in written.items() if key not in _DROPPED}
        if isinstance(schema.get("format"), str) and schema["format"] not in FORMATS:
            del schema["format"]
        if isinstance(schema.get("enum"), list) and len(schema["enum"]) > MAX_ENUM_VALUES:
            del schema["enum"]
        self._loosen_patterns(schema)
        if type(step := schema.get("multipleOf", False)) in (int, float) and not (
            0 < step < WIDEST_BOUND and is_usable_step(Fraction(str(step)))
        ):
            del schema["multipleOf"]
        if isinstance(schema.get("minProperties"), int | float):
            schema["minProperties"] = min(schema["minProperties"], 1)
        return schema

    def _loosen_patterns(self, schema: Schema) -> None:
        if isinstance(pattern := schema.get("pattern"), str):
            del schema["pattern"]
            lengths: Schema = {key: schema[key] for key in ("minLength", "maxLength") if key in schema}
            plain = without_lookarounds(pattern) if len(pattern) <= _LONGEST_PROBE else pattern
            if self._can_enforce({"type": "string", "pattern": plain, **lengths}):
                schema["pattern"] = plain
        if isinstance(patterns := schema.get("patternProperties"), dict) and not self._can_enforce(
            {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
        ):
            del schema["patternProperties"]
            schema["additionalProperties"] = True

    def _can_enforce(self, small: Schema) -> bool:
        text = json.dumps(small)
        if text not in self._verdicts:
            self._verdicts[text] = False
            if len(text) <= _LONGEST_PROBE and time.thread_time() < self._deadline:
                with contextlib.suppress(ValueError, RecursionError):
                    translate(small, _Brief())
                    self._verdicts[text] = True
        return self._verdicts[text]


class _Brief(Probe):
    """Inner anchors can make a short pattern long."""

    def is_empty(self, values: Numbers | Strings) -> bool:
        if len(grammar_for(values)) > _LONGEST_SPELT_PROBE:
            raise ValueError("a pattern is too long once it is spelt out")
        return super().is_empty(values)


class _Unasked(Probe):
    """Finds which `oneOf` and `not` are enforced on structure alone, which takes a bounded time."""

    def is_empty(self, values: Numbers | Strings) -> bool:
        return False

    def rehearse(self, strings: Strings) -> None:
        return

    def matches(self, regex: str, text: str) -> bool:
        return True


def _allow_overlap(written: Schema) -> Schema:
    schema = {key: value for key, value in written.items() if key not in ("oneOf", "not")}
    if "oneOf" not in written:
        return schema
    if "anyOf" in schema:
        return {**schema, "anyOf": [{"allOf": [{"anyOf": schema["anyOf"]}, {"anyOf": written["oneOf"]}]}]}
    return {**schema, "anyOf": written["oneOf"]}


def _drop_lost_references(schema: Any) -> None:
    with contextlib.suppress(ValueError):  # an $id that is no address, which the shard will name
        document = Document(schema)
        for referrer in document.referrers:
            try:
                document.target(referrer)
            except ValueError:
                del referrer["$ref"]
