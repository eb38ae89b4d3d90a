"""Works out the values that a JSON schema allows, or says why no grammar can follow it.

Whatever the result allows is valid for the schema as written, and every start of it can be finished.
"""

from collections.abc import Iterator
from typing import Any

from shard.grammar.cases import ANYTHING, Case, Cases
from shard.grammar.containers import Containers, Items, Members
from shard.grammar.dialects import simplify
from shard.grammar.document import Document, check_depth
from shard.grammar.probe import Probe
from shard.grammar.regex.expressions import choice, literal
from shard.grammar.rivals import Rivals
from shard.grammar.scalars import Scalars
from shard.grammar.values import Arrays, Node, Objects, Scalar, Strings
from shard.types import MAX_FIXED_LENGTH

_Option = Scalar | Arrays | Objects


def translate(schema: Any, probe: Probe, is_open: bool = False) -> Node:
    """ValueError says why there is no answer.

    As in TGI, an object that lists properties and says nothing of others gets no others, unless `is_open`.
    """
    check_depth(schema)
    return _Translation(simplify(schema), probe, is_open).root()


class _Translation:
    def __init__(self, schema: Any, probe: Probe, is_open: bool) -> None:
        self._document = Document(schema)
        self._cases = Cases(self._document)
        self._probe = probe
        scalars = Scalars(self._cases, probe)
        self._rivals = Rivals(self._cases, scalars, Containers(self._cases, scalars, probe, is_open))
        self._nodes: list[tuple[Node, list[Case]]] = []
        self._node_of: dict[int, Node] = {}
        self._root = self._node(self._cases.of(schema))

    def root(self) -> Node:
        for node, cases in self._nodes:  # which grows meanwhile
            options = (self._option(case, kind) for case in cases for kind in case.kinds())
            node.options = [option for option in options if option is not None]
        self._find_what_can_finish()
        if not self._root.can_finish:
            raise ValueError("no value that could be written satisfies the schema")
        for node, _ in self._nodes:
            node.options = [_without_traps(option) for option in node.options if _can_finish(option)]
        return self._root

    def _node(self, cases: list[Case]) -> Node:
        if id(cases) not in self._node_of:
            self._node_of[id(cases)] = node = Node(is_anything=cases is ANYTHING)
            self._nodes.append((node, cases))
        return self._node_of[id(cases)]

    def _find_what_can_finish(self) -> None:
        """What cannot, such as an object that requires itself, would be a trap for a model that began it."""
        waiting = [node for node, _ in reversed(self._nodes)]
        while waiting:
            self._cases.spend(len(waiting) // 4)
            for node in waiting:
                node.can_finish = any(map(_can_finish, node.options))
            if not any(node.can_finish for node in waiting):
                return
            waiting = [node for node in waiting if not node.can_finish]

    def _option(self, case: Case, kind: str) -> _Option | None:
        self._cases.spend(1)
        self._cases.check_keywords(case, kind)
        if kind == "object":
            members = self._rivals.members(case)
            return self._object(members) if members else None
        if kind == "array":
            items = self._rivals.items(case)
            return self._array(items) if items else None
        return self._rivals.scalar(case, kind)

    def _array(self, items: Items) -> Arrays | None:
        if items.most is not None and items.most < items.least:
            return None
        most = None if items.most is None else min(items.most, MAX_FIXED_LENGTH)
        return Arrays([*map(self._node, items.first[:most])], self._node(items.rest), items.least, most)

    def _object(self, members: Members) -> Objects | None:
        required, least, most = list(members.required), members.least, members.most
        if most is not None and most < max(least, len(required)):
            return None
        optional = [name for name, cases in members.listed.items() if cases and name not in members.required]
        if least > len(required) + 1 and least == len(required) + len(optional):
            required += optional
        if least > len(required) + 1:  # a model could write one name twice
            owner = next(part for part in members.case.parts if "minProperties" in part)
            cause = "can be enforced only if it is one more than the number of required properties"
            raise self._document.fault(owner, f"`minProperties` {cause}")
        return Objects(
            {name: self._node(cases) for name, cases in members.listed.items()},
            required,
            [(names, self._node(cases)) for names, cases in self._unlisted(members)],
            needs_another=least > len(required),
            room=None if most is None else min(most - len(required), MAX_FIXED_LENGTH),
            is_tacitly_open=members.is_tacit and bool(members.rest),
        )

    def _unlisted(self, members: Members) -> Iterator[tuple[Strings, list[Case]]]:
        """A name is left out if it matches two patterns, or if validators could differ on which."""
        listed = [choice(map(literal, members.listed))] if members.listed else []
        for spellings, cases in [*members.patterns.items(), ((), members.rest)]:
            if not cases:
                continue
            self._cases.spend(len(members.patterns) + len(members.listed) // 16)
            others = [each.wide for rivals in members.patterns if rivals != spellings for each in rivals]
            names = Strings(
                patterns=tuple(each.narrow for each in spellings[:1]),
                unwanted=(*listed, *others),
                is_hard=any(each.may_be_hard(0, False) for rivals in members.patterns for each in rivals),
            )
            if not (members.patterns and self._probe.is_empty(names)):
                if names.is_hard:
                    self._probe.rehearse(names)
                yield names, cases


def _can_finish(option: _Option) -> bool:
    if isinstance(option, Arrays):
        return all(node.can_finish for node in [*option.first, option.rest][: option.least])
    if not isinstance(option, Objects):
        return True
    if not all(option.listed[name].can_finish for name in option.required):
        return False
    if not option.needs_another:
        return True
    optional = option.listed.keys() - set(option.required)
    others = [*map(option.listed.__getitem__, optional), *(node for _, node in option.unlisted)]
    return any(node.can_finish for node in others)


def _without_traps(option: _Option) -> _Option:
    if isinstance(option, Arrays):
        for place, node in enumerate([*option.first, option.rest]):
            if not node.can_finish:
                return option._replace(first=option.first[:place], most=place)
    if isinstance(option, Objects):
        return option._replace(
            listed={name: node for name, node in option.listed.items() if node.can_finish},
            unlisted=[(names, node) for names, node in option.unlisted if node.can_finish],
        )
    return option
