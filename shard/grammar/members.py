"""The rules for an object's properties.

A rule of llguidance can carry a number of 64 bits. Ours has a few counters, and a bit for each listed name
that has been written. Where the bits do not suffice, an optional name gets none, and so may be repeated, and
required names share a counter, and so keep their order.
"""

from typing import NamedTuple

from shard.grammar.lark import Lark

_BITS = 64
_MOST_TACIT = 7  # properties that the schema does not speak of. A weak model might never stop adding them


class Member(NamedTuple):
    name: str
    value: str
    is_required: bool
    is_listed: bool


class Outline(NamedTuple):
    between: str
    closing: str
    needs_another: bool
    room: int | None
    is_tacitly_open: bool
    unlisted_wait: bool  # until each required property has been written, or else any listed one
    is_in_order: bool  # that of the schema


def members_rule(lark: Lark, members: list[Member], outline: Outline) -> str:
    """A mention of the rule that goes from the first member to the closing."""
    return _Members(lark, outline).mention(members) if members else outline.closing


class _Members:
    def __init__(self, lark: Lark, outline: Outline) -> None:
        self._lark, self._outline, self._name = lark, outline, lark.new_name()
        self._used = 0
        self._others = self._field(max((outline.room or 0).bit_length(), 1))  # counts those not required
        self._tacit = self._field(_MOST_TACIT.bit_length() * outline.is_tacitly_open)
        self._is_counted = outline.room is not None or outline.needs_another
        self._branches: list[str] = []

    def mention(self, members: list[Member]) -> str:
        outline, name = self._outline, self._name
        listed = [member for member in members if member.is_listed]
        has_required = self._add_in_order(listed) if outline.is_in_order else self._add_in_any_order(listed)
        has_listed = ["not(is_zeros(_))"] * (outline.is_tacitly_open and bool(listed))
        for member in (each for each in members if not each.is_listed):
            conditions = (has_required or has_listed) * outline.unlisted_wait
            if outline.is_tacitly_open:
                self._add(
                    member, [*conditions, f"lt({self._tacit}, {_MOST_TACIT})"], [f"incr({self._tacit})"]
                )
            else:
                self._add(member, conditions, [])
        ending = _when(outline.closing, has_required + [f"gt({self._others}, 0)"] * outline.needs_another)
        self._lark.add(f"{name}::_ : " + "\n | ".join([ending, *self._branches]))
        self._lark.add(_by_emptiness(f"{name}s", '""', outline.between))
        return f"{name}::0x0"

    def _field(self, width: int) -> str:
        self._used += width
        return f"[{self._used - width}:{self._used}]"

    def _add_in_any_order(self, members: list[Member]) -> list[str]:
        """Returns the condition that the required ones have been written."""
        required, first = [each for each in members if each.is_required], self._used
        room, width = _BITS - first, 1
        while room // width * (2**width - 1) < len(required):
            width += 1
        # Names take the counters in turn, so that those which must keep their order are far apart.
        counters = [self._field(width) for _ in required[: room // width]]
        total = 0
        for place, member in enumerate(required):
            earlier, turn = divmod(place, len(counters))
            self._add(member, [f"eq({counters[turn]}, {earlier})"], [f"incr({counters[turn]})"])
            total += 1 << turn * width
        has_required = [f"eq([{first}:{self._used}], {total:#x})"] * bool(required)
        for bit, member in enumerate((each for each in members if not each.is_required), self._used):
            if bit < _BITS:
                self._add(member, [f"bit_clear({bit})"], [f"set_bit({bit})"])
            else:
                self._add(member, [], [])
        return has_required

    def _add_in_order(self, members: list[Member]) -> list[str]:
        """Returns the condition that the required ones have been written."""
        first, has_required = self._used, list[str]()
        room = _BITS - first
        marked = len(members) if len(members) <= room else room - len(members).bit_length()
        self._field(marked)
        for bit, member in enumerate(members[:marked], first):
            self._add(member, [f"is_zeros([{bit}:{_BITS}])", *has_required], [f"set_bit({bit})"])
            if member.is_required:
                has_required = [f"bit_set({bit})"]
        return self._add_placed(members[marked:], has_required)

    def _add_placed(self, members: list[Member], has_required: list[str]) -> list[str]:
        """The bits that are left hold the place of the latest. An optional one need not have a place."""
        shift, latest, follows_required = self._used, f"[{self._used}:{_BITS}]", False
        for place, member in enumerate(members, 1):
            if self._is_counted and not member.is_required:
                self._add(member, [], [])
            elif follows_required:
                self._add(member, [f"eq({latest}, {place - 1})"], [f"incr({latest})"])
            else:
                steps = [f"bit_and({(1 << shift) - 1:#x})", f"bit_or({place << shift:#x})"]
                self._add(member, [f"lt({latest}, {place})", *has_required], steps)
            if follows_required := member.is_required:
                has_required = [f"ge({latest}, {place})"]
        return has_required

    def _add(self, member: Member, conditions: list[str], steps: list[str]) -> None:
        room, name = self._outline.room, self._name
        if not member.is_required and (self._is_counted or not steps):
            conditions = conditions + [f"lt({self._others}, {room})"] * (room is not None)
            steps = [*steps, f"incr({self._others})"]
        rest = f"{member.value} {name}::{steps[-1]}"
        if len(steps) == 2:
            # A mention takes one step. llguidance cannot pass a changed number to a rule with one branch.
            self._lark.add(_by_emptiness(halfway := self._lark.new_name(), rest, rest))
            rest = f"{halfway}::{steps[0]}"
        self._branches.append(_when(f"{name}s::_ {member.name} {rest}", conditions))


def _by_emptiness(name: str, at_first: str, later: str) -> str:
    return f"{name}::_ : {at_first} %if is_zeros(_) | {later} %if not(is_zeros(_))"


def _when(body: str, conditions: list[str]) -> str:
    whole = ""
    for condition in conditions:
        whole = f"and({whole}, {condition})" if whole else condition
    return f"{body} %if {whole}" if whole else body
