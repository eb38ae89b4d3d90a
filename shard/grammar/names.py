"""The names that a model may choose for the properties that an object does not list.

llguidance offers a comma wherever a further property is allowed, without asking whether a name is left
for one. It also mixes a pattern's schema into that of each listed name that matches, which is done already.
So the patterns that it gets match no listed name, and each has a name to offer.
"""

from collections.abc import Collection

from shard.grammar.cases import Case, Cases
from shard.grammar.containers import Patterns
from shard.grammar.dialects import Schema
from shard.grammar.patterns import as_pattern
from shard.grammar.probe import Probe
from shard.grammar.regex.expressions import ANY_TEXT, Expression, characters, sequence
from shard.grammar.regex.subtraction import without_characters, without_texts


class Names:
    def __init__(self, cases: Cases, probe: Probe) -> None:
        self._cases = cases
        self._probe = probe
        self._nothing = cases.of(False)

    def unlisted(
        self, listed: Collection[str], patterns: Patterns, rest: list[Case]
    ) -> tuple[dict[str, list[Case]], list[Case]]:
        """The values for the names of each pattern, and for all other names."""
        for first, *_ in patterns:
            if first.may_be_hard(0, False) and not self._probe.is_empty(text := _string(first.narrow)):
                self._probe.rehearse(text)
        kept = {}
        for names, cases in self._undisputed(patterns, bool(rest)):
            self._cases.spend(len(listed) + len(names.text) // 64)
            taken = [name for name in listed if self._probe.matches(names.text, name)]
            pattern = as_pattern(without_texts(names, taken))
            if self._has_a_name({"patternProperties": {pattern: True}, "additionalProperties": False}):
                kept[pattern] = cases
        if len(kept) + bool(rest) < 2:
            return kept, rest
        others = {"properties": dict.fromkeys(listed, False), "patternProperties": dict.fromkeys(kept, False)}
        try:
            return kept, rest if self._has_a_name(others) else self._nothing
        except ValueError:
            if rest:  # llguidance gives up on telling some large patterns from the disputed names
                return self.unlisted(listed, patterns, self._nothing)
            raise ValueError(
                "one name could match two patterns of `patternProperties`: start each with text of its own"
            ) from None

    def _undisputed(self, patterns: Patterns, has_rest: bool) -> list[tuple[Expression, list[Case]]]:
        """A name is left out if validators could differ on which schema it falls under."""
        rules = [(spellings[0].narrow, cases) for spellings, cases in patterns.items()]
        sets = {each for spellings in patterns for pattern in spellings for each in pattern.disputed}
        if not sets or len(rules) + has_rest == 1:
            return rules
        disputed = f"[{''.join(sorted(sets))}]"
        rules = [(without_characters(names, disputed), cases) for names, cases in rules]
        return rules + [(sequence([ANY_TEXT, characters(disputed), ANY_TEXT]), self._nothing)] * has_rest

    def _has_a_name(self, rules: Schema) -> bool:
        return not self._probe.is_empty({"type": "object", **rules})


def _string(texts: Expression) -> Schema:
    return {"type": "string", "pattern": as_pattern(texts)}
