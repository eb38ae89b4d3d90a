"""Keeps what is written for one branch of a `oneOf` from matching another, and likewise for `not`.

A grammar can only say "this or that". So each case is proved to miss its rivals, or is narrowed until it
does, or the schema is refused.
"""

from collections.abc import Iterator

from shard.grammar.cases import ANYTHING, KEYWORDS, Case, Cases
from shard.grammar.containers import Containers, Items, Members
from shard.grammar.dialects import Schema
from shard.grammar.scalars import Scalars
from shard.grammar.values import Scalar


class OverlapError(ValueError):
    """A `oneOf` or a `not` cannot be enforced."""


class Rivals:
    def __init__(self, cases: Cases, scalars: Scalars, containers: Containers) -> None:
        self._cases = cases
        self._scalars = scalars
        self._containers = containers
        self._proofs: dict[tuple[int, int], bool] = {}
        self._members: dict[int, Members] = {}

    def scalar(self, case: Case, kind: str) -> Scalar | None:
        """The values of this kind that no rival matches, or None if there are none."""
        values = self._scalars.values(case, kind)
        for owner, rival in self._rivals(case, kind):
            if values is None or self._scalar_misses(case, rival, kind):
                continue
            if rival.rivals:
                raise self._overlap(owner)
            if (constants := self._scalars.constants(case, kind)) is not None:
                (alone,) = self._cases.of({"enum": constants})
                kept = {
                    key: value
                    for key, value in (alone.values or {}).items()
                    if self._scalar_misses(Case(alone.types, {key: value}), rival, kind)
                }
                case = case._replace(values=kept)
                values = self._scalars.values(case, kind)
            elif _takes_all(rival, kind) and (kind in rival.types or kind not in case.types):
                values = None
            else:
                raise self._overlap(owner)
        return values

    def members(self, case: Case) -> Members | None:
        ours = self._containers.members_to_write(case)
        for owner, rival in self._rivals(case, "object"):
            theirs = self._written_members(rival)
            if self._object_misses(ours, theirs):
                continue
            # Demand a property that the rival would reject, or leave out one that it demands.
            telling = (
                name for name, cases in ours.listed.items() if cases and self._tells(ours, theirs, name)
            )
            if (name := next(telling, None)) is not None:
                ours.required[name] = None
            elif spare := [name for name in theirs.required if name not in ours.required]:
                ours.listed[spare[0]] = self._cases.of(False)
            elif not rival.rivals and _only_requires(theirs):
                return None
            else:
                raise self._overlap(owner)
        return ours

    def items(self, case: Case) -> Items | None:
        ours = self._containers.items(case)
        for owner, rival in self._rivals(case, "array"):
            theirs = self._containers.items(rival)
            if self._array_misses(ours, theirs):
                continue
            if self._misses(ours.at(0), theirs.at(0)):  # only the empty array is in both
                ours.least = 1
            elif not rival.rivals and _takes_all(rival, "array"):
                return None
            else:
                raise self._overlap(owner)
        return ours

    def _rivals(self, case: Case, kind: str) -> Iterator[tuple[Schema, Case]]:
        for owner, schema in case.rivals:
            for rival in self._cases.of(schema):
                self._cases.spend(1)
                if kind in rival.kinds():
                    self._cases.check_keywords(rival, kind)
                    yield owner, rival

    def _overlap(self, owner: Schema) -> OverlapError:
        cause = "`not` cannot be enforced here: take it out of the schema"
        if "oneOf" in owner:
            cause = (
                "one value could match two branches of `oneOf`. Use `anyOf`, or give each branch a required "
                "property with a `const` of its own"
            )
        return OverlapError(str(self._cases.document.fault(owner, cause)))

    def _misses(self, ours: list[Case], theirs: list[Case]) -> bool:
        """True only if nothing that we write for `ours` is valid for `theirs`."""
        key = id(ours), id(theirs)
        if key not in self._proofs:
            self._proofs[key] = False  # a recursive schema proves nothing about itself
            self._cases.spend(len(ours) * len(theirs))
            self._proofs[key] = all(self._case_misses(case, rival) for case in ours for rival in theirs)
        return self._proofs[key]

    def _case_misses(self, case: Case, rival: Case) -> bool:
        containers = self._containers
        for kind in case.kinds():
            if kind not in rival.kinds():
                continue
            if kind == "object":
                misses = self._object_misses(containers.members_to_write(case), self._written_members(rival))
            elif kind == "array":
                misses = self._array_misses(containers.items(case), containers.items(rival))
            else:
                misses = self._scalar_misses(case, rival, kind)
            if not misses:
                return False
        return True

    def _scalar_misses(self, case: Case, rival: Case, kind: str) -> bool:
        both = self._cases.both(case._replace(rivals=()), rival._replace(rivals=()))
        return kind not in both.kinds() or self._scalars.values(both, kind, ours=case) is None

    def _written_members(self, rival: Case) -> Members:
        if id(rival) not in self._members:
            self._members[id(rival)] = self._containers.members(rival.as_validated(), is_rival=True)
        return self._members[id(rival)]

    def _object_misses(self, ours: Members, theirs: Members) -> bool:
        names = ours.required | theirs.required
        self._cases.spend(len(names) // 16)
        return _sizes_differ(ours, theirs) or any(self._tells(ours, theirs, name) for name in names)

    def _tells(self, ours: Members, theirs: Members, name: str) -> bool:
        return self._misses(self._containers.member(ours, name), self._containers.member(theirs, name))

    def _array_misses(self, ours: Items, theirs: Items) -> bool:
        places = min(max(ours.least, theirs.least), max(len(ours.first), len(theirs.first)) + 1)
        self._cases.spend(places)
        return _sizes_differ(ours, theirs) or any(
            self._misses(ours.at(place), theirs.at(place)) for place in range(places)
        )


def _sizes_differ(first: Members | Items, second: Members | Items) -> bool:
    least = max(first.least, second.least)
    return any(most is not None and most < least for most in (first.most, second.most))


def _takes_all(case: Case, kind: str) -> bool:
    return case.values is None and all(KEYWORDS[kind].isdisjoint(part) for part in case.parts)


def _only_requires(members: Members) -> bool:
    is_free = all(cases is ANYTHING for cases in (*members.listed.values(), members.rest))
    return is_free and not members.patterns and not members.least and members.most is None
