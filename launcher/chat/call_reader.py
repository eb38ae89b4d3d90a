"""Reads the calls that start at one place in a reply."""

import json
from collections.abc import Callable, Mapping

import regex

from launcher.chat.arguments import MalformedError, Write, read_arguments, read_json_object
from launcher.chat.call_format import CallFormat
from launcher.chat.conversation import Conversation
from launcher.chat.demands import Demand
from launcher.chat.errors import AnswerError
from launcher.chat.formats.json_calls import OBJECT_START, call_in, name_in
from launcher.chat.marks import Mark, compiled, either, exact, mark
from launcher.chat.unread import Ended, Reading, Unread

_REST = regex.compile(r"(?s:.*)")
_JSON_START = regex.compile(r"[\s\[]*\{")
_LINE = exact("\n")
_SHORTEST_TAG = 4
_MOST_VAIN_LOOKS = 32  # ahead, for the end of a call. Each may read all the rest of the reply


class FullError(Exception):
    """The model has begun a second call, and may make only one."""


def _require_json(text: str) -> None:
    try:
        json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        raise MalformedError from None


class CallReader:
    def __init__(
        self,
        unread: Unread,
        conversation: Conversation,
        calls: CallFormat,
        demands: Mapping[str, Demand],
        give: Callable[[int, str], object],
    ) -> None:
        """`give` gets a call's number and more of its arguments."""
        self.names: list[str] = []  # of the calls that have begun
        self.whole = 0
        self.may_wait = False  # for another process, once it is given more text
        self.is_unheld = False  # the grammar may have read the reply otherwise, so each call is checked
        self._unread, self._conversation, self._calls, self._demands = unread, conversation, calls, demands
        self._give = give
        self._looks_left = _MOST_VAIN_LOOKS
        self._has_room = True  # for a further call

    @property
    def start(self) -> Mark:
        """What shows, in the midst of words, that a call may start."""
        calls = self._calls
        if calls.unopened_end:
            return mark(either(calls.opening, _LINE), calls.head)
        return mark(calls.opening, either(calls.head, OBJECT_START) if self._is_tagged_json else calls.head)

    @property
    def _is_tagged_json(self) -> bool:
        return self._calls.is_json and not compiled(self._calls.opening.pattern).fullmatch("")

    def group(self, is_at_start: bool) -> Reading[bool]:
        """False, with nothing taken, if there is none."""
        calls, unread, count = self._calls, self._unread, self.whole
        opening = calls.first_opening if is_at_start else calls.opening
        if calls.unopened_end and not is_at_start and (yield from self._is_unopened_call(calls.unopened_end)):
            opening = _LINE
        while (yield from self._call(opening)):
            opening = calls.link
        is_unfinished = unread.has_ended and unread.may_become(calls.reading(opening, calls.head))
        if is_unfinished and unread.is_cut and self._has_begun(unread.rest):
            raise Ended
        if self.whole == count:
            return False
        ending = _REST if is_unfinished else compiled(mark(calls.tail, calls.closing).pattern)
        if not (yield from unread.match(ending)):
            yield from unread.match(compiled(calls.tail.pattern))
        return True

    def all_or_none(self) -> Reading[bool]:
        """For a reply that is either calls or a JSON answer. If it could be both, the calls must fit."""
        unread, give = self._unread, self._give
        found = self._calls.is_json and (yield from self._object_start(self._calls.first_opening))
        if not (found and _JSON_START.match(found[0])):
            return (yield from self.group(is_at_start=True))
        self.may_wait = self.is_unheld = True
        text, start = (yield from unread.look_to_the_end()), unread.offset
        given: list[tuple[int, str]] = []
        self._give = lambda *part: given.append(part)
        try:
            if not (yield from self.group(is_at_start=True)) or unread.rest.strip():
                unread.put_back(text[: unread.offset - start])
                self.names, self.whole, given = [], 0, []
        finally:
            for part in given:
                give(*part)
        return bool(given)

    def _is_unopened_call(self, end: Mark) -> Reading[bool]:
        """Only its closing tells it from an example. Nothing is taken."""
        unread, parts = self._unread, list[str]()
        found = yield from unread.peek(self._calls.reading(_LINE, self._calls.head))
        if not (found and found["name"] in self._demands and self._looks_left):
            return False
        is_call = (yield from unread.until(compiled(end.pattern), parts.append)) and (
            yield from unread.peek(compiled(mark(end, self._calls.closing).pattern))
        )
        unread.put_back("".join(parts))
        self._looks_left -= not is_call
        self.is_unheld |= bool(is_call)
        return bool(is_call)

    def _has_begun(self, head: str) -> bool:
        """Whether the start of a head is too much to be words."""
        tag = self._calls.reading(self._calls.opening).search(head)
        return '"name"' in head or (tag is not None and len(tag[0].strip()) >= _SHORTEST_TAG)

    def _check_room(self, start: str) -> None:
        """For a call whose text starts so. Told to write only a call, a weak model writes it on and on."""
        offer = self._conversation.offer
        assert offer, "only a tool that is offered is called"
        if not self.names:
            is_told = self._calls.lists_several and not offer.is_optional and not offer.asks_for_several
            self._has_room = offer.allows_several and (not is_told or "[" in start.partition("{")[0])
        elif not self._has_room:
            raise FullError

    def _call(self, opening: Mark) -> Reading[bool]:
        is_json = self._calls.is_json
        if not (is_json and self.is_unheld) and (yield from self._usual_call(opening)):
            return True
        return is_json and (yield from self._loose_call(opening))

    def _usual_call(self, opening: Mark) -> Reading[bool]:
        found = yield from self._unread.peek(self._calls.reading(opening, self._calls.head))
        if not (found and (demand := self._demands.get(found["name"]))):
            return False
        addressed = self._demands.get(found.captures("name")[0])  # the opening may name a tool too
        if not addressed:
            return False
        self.is_unheld |= addressed is not demand
        self._check_room(found[0])
        self._unread.take(len(found[0]))
        if demand.is_loosened or self.is_unheld:
            parts: list[str] = []
            self.may_wait = True
            yield from self._arguments(demand, parts.append)
            _require_json("".join(parts))
            return self._accept(demand, "".join(parts), is_owed=True)
        self.names.append(demand.tool.name)
        yield from self._arguments(demand, lambda text: self._give(self.whole, text))
        self.whole += 1
        return True

    def _arguments(self, demand: Demand, write: Write) -> Reading[None]:
        return read_arguments(self._unread, self._calls.notation, lambda: demand.kinds, write)

    def _object_start(self, opening: Mark) -> Reading[regex.Match | None]:
        found = yield from self._unread.peek(self._calls.reading(opening, OBJECT_START))
        return found if found and (not found["name"] or name_in(found["name"]) in self._demands) else None

    def _loose_call(self, opening: Mark) -> Reading[bool]:
        """One whose name comes last, is escaped or has no arguments. It is known only once it is whole."""
        unread = self._unread
        if not (self._looks_left and (found := (yield from self._object_start(opening)))):
            return False
        lead, parts = unread.take(found.start("object") - found.start()), list[str]()
        self.may_wait = self.is_unheld = True
        try:
            yield from read_json_object(unread, parts.append)
            name, arguments = call_in("".join(parts))
            if name in self._demands:
                self._check_room(lead)
                if self._accept(self._demands[name], arguments, self._conversation.needs_a_call):
                    unread.put_back("}")  # which is the tail of a usual call
                    return True
        except Ended:
            if unread.is_cut:
                raise
        except (MalformedError, ValueError, RecursionError):
            pass
        self.may_wait = False
        self._looks_left -= 1
        unread.put_back(lead + "".join(parts))
        return False

    def _accept(self, demand: Demand, arguments: str, is_owed: bool) -> bool:
        """One that does not fit is left to the words, unless it is owed."""
        fault = "" if demand.enforced is None else demand.fault(arguments)
        if fault and is_owed:
            raise AnswerError(
                f"the model's call of {json.dumps(demand.tool.name)} breaks a rule that no grammar could "
                f"enforce: {fault}. Send the request again, or take that rule out"
            )
        self.may_wait = False
        if not fault:
            self.names.append(demand.tool.name)
            self._give(self.whole, arguments)
            self.whole += 1
        return not fault
