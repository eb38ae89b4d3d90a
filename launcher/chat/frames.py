"""The grammar of a reply: the rules around the holes that the shard fills from schemas.

They begin a call exactly where the reader does. Each mark is one lazy lexeme, which ends as soon as it
matches, and then wins over the free text that llguidance follows beside it.
"""

from collections.abc import Iterator, Mapping

from launcher.chat.call_format import CallFormat
from launcher.chat.conversation import Conversation
from launcher.chat.demands import ANY_OBJECT, Demand, schema_text
from launcher.chat.marks import NAME, Mark, compiled, exact, mark, optional
from launcher.chat.thinking import Phase, Thinking
from shard.grammar.lark import ANY_BYTES
from shard.grammar.spelling import Quoting
from shard.types import Frame, GrammarType, Hole

_FEW_CHARACTERS = 4000  # in names whose letters may all be escaped
# Models leave a blank line after their thinking, and the reader drops it.
_AFTER_A_GAP = r"/\n\n/ ANSWER | /\n/ (ANSWER & ~/\n(?s:.*)/) | (ANSWER & ~/\n(?s:.*)/)"


class _Rules:
    def __init__(self, is_guide: bool = False) -> None:
        self.is_guide = is_guide
        self._lines = [f"TEXT: {ANY_BYTES}"]

    def add(self, name: str, *branches: str) -> None:
        self._lines.append(f"{name}: {' | '.join(branches)}")

    def at_once(self, *parts: str | Mark, names: str = "", lead: str = "") -> str:
        self.add(
            (name := f"m{len(self._lines)}") + "[lazy]", f"{lead} /{self._pattern(mark(*parts), names)}/"
        )
        return name

    def later(self, *parts: str | Mark, names: str = "") -> str:
        return self.at_once(*parts, names=names, lead="TEXT")

    def last(self, *parts: str | Mark) -> str:
        pattern = self._pattern(mark(*parts), "")
        self.add(name := f"M{len(self._lines)}", f"/{pattern}/ & /(?s:.+)/")
        return name + "?" * bool(compiled(pattern).fullmatch(""))

    def text(self) -> str:
        return "\n".join(self._lines)

    def _pattern(self, whole: Mark, names: str) -> str:
        return (whole.usual if self.is_guide else whole.pattern).replace(NAME.pattern, names)


class Frames:
    def __init__(
        self, conversation: Conversation, thinking: Thinking, calls: CallFormat, demands: Mapping[str, Demand]
    ) -> None:
        self._conversation, self._thinking, self._calls = conversation, thinking, calls
        by_schema: dict[str, list[str]] = {}  # tools that have the same one share a hole
        for name, demand in demands.items():
            schema = ANY_OBJECT if demand.enforced is None else demand.enforced
            by_schema.setdefault(schema_text(schema), []).append(name)
        self._groups = list(by_schema.values())
        self._holes = tuple(
            Hole(schema, calls.notation, f"the tool {names[0]:.64}") for schema, names in by_schema.items()
        )
        self._has_many_names = sum(map(len, demands)) > _FEW_CHARACTERS

    def all(self) -> Iterator[Frame]:
        conversation, thinking = self._conversation, self._thinking
        # A model is never led into thinking: it would write its free answer there, and end.
        shortcut = "body" if thinking.is_separated and thinking.phase is Phase.UNDECIDED else ""
        if conversation.offer and not conversation.is_binding:
            yield Frame(self._words_and_calls(), self._holes)
        elif conversation.offer:
            rules, guide = (self._only_calls(is_guide) for is_guide in (False, True))
            yield Frame(rules, self._holes, guide, shortcut)
        may_think = thinking.is_separated and thinking.phase is not Phase.ANSWERING
        if (
            conversation.answer
            and not conversation.needs_a_call
            and (may_think or conversation.offer or thinking.marks.before_words)
        ):
            yield Frame(self._answer(is_guide=False), guide=self._answer(is_guide=True), shortcut=shortcut)

    def _names(self, is_guide: bool = False) -> Iterator[tuple[str, str]]:
        """Each hole, with a pattern for the names of its tools."""
        for place, names in enumerate(self._groups):
            if self._calls.is_json:
                pattern = Quoting(is_full=not is_guide, spares_letters=self._has_many_names).contents(names)
            else:
                pattern = f"(?:{'|'.join(exact(name).pattern for name in names)})"
            yield f"hole{place}", pattern

    def _thought(self, rules: _Rules, then: str) -> str:
        """Follows its opening. The model may end there."""
        rules.add("thinking", "TEXT?", f"{rules.later(exact(self._thinking.marks.closing))} {then}")
        return "thinking"

    def _add_reply(self, rules: _Rules, *branches: str) -> None:
        """Thinking may come first. A model that is led thinks only once, or it could flee there for ever."""
        thinking, thoughts = self._thinking, []
        phases = (Phase.UNDECIDED,) if rules.is_guide else (Phase.UNDECIDED, Phase.THINKING)
        if thinking.is_separated and thinking.phase in phases:
            thought = self._thought(rules, "body" if rules.is_guide else "reply")
            thoughts = [f"{rules.at_once('~', thinking.marks.opening)} {thought}"]
        rules.add("body", *branches)
        rules.add("reply", *thoughts, "body")

    def _words_and_calls(self) -> str:
        rules, calls = _Rules(), self._calls
        first, anywhere, linked = [], [], []
        for hole, names in self._names():
            first.append(f"{rules.at_once(calls.first_opening, calls.head, names=names)} {hole} more")
            if not calls.is_only_at_start:
                anywhere.append(f"{rules.later(calls.opening, calls.head, names=names)} {hole} more")
            linked.append(f"{rules.at_once(calls.link, calls.head, names=names)} {hole} more")
        thinking, thought = self._thinking, self._thought(rules, "anew")
        rules.add("reply", "words" if thinking.phase is Phase.ANSWERING else "anew")
        rules.add("anew", "words", f"{rules.at_once('~', thinking.marks.opening)} {thought}", *first)
        if thinking.is_known or thinking.may_interrupt:
            anywhere.append(f"{rules.later(thinking.later_opening)} {thought}")
        if thinking.is_known:
            linked.append(
                f"{rules.at_once(calls.tail, optional(calls.closing), '~', thinking.marks.opening)} {thought}"
            )
        rules.add("more", "words", *linked)
        rules.add("words", "TEXT?", *anywhere)
        return rules.text()

    def _only_calls(self, is_guide: bool) -> str:
        """A model that has to be led makes one call."""
        rules, calls, offer = _Rules(is_guide), self._calls, self._conversation.offer

        def calls_after(lead: Mark) -> Iterator[str]:
            late = "" if is_guide or not calls.name_last else rules.at_once(lead, calls.name_last[0])
            for hole, names in self._names(is_guide):
                yield f"{rules.at_once(lead, calls.head, names=names)} {hole} more"
                if late and calls.name_last:
                    yield f"{late} {hole} {rules.at_once(calls.name_last[1], names=names)} more"

        self._add_reply(rules, *calls_after(calls.first_opening))
        further = calls_after(calls.link) if offer and offer.allows_several and not is_guide else ()
        rules.add("more", rules.last(calls.tail, calls.closing, "~"), *further)
        return rules.text()

    def _answer(self, is_guide: bool) -> str:
        rules, thinking = _Rules(is_guide), self._thinking
        marks, is_regex = thinking.marks, self._conversation.answer is GrammarType.REGEX
        answer = "ANSWER" if is_regex else "answer"
        if marks.before_words and thinking.phase is not Phase.ANSWERING:
            self._add_reply(rules, f"{rules.at_once(marks.before_words)} {answer}")
        elif is_regex:
            rules.add("GAPPED", _AFTER_A_GAP)
            self._add_reply(rules, "GAPPED")
        elif self._conversation.answer is GrammarType.CONTEXT_FREE:
            self._add_gapped(rules)
        else:
            self._add_reply(rules, answer)
        return rules.text()

    def _add_gapped(self, rules: _Rules) -> None:
        """As `_AFTER_A_GAP`, for an answer that is a rule."""
        line = rules.at_once(exact("\n"))
        rules.add("body", f"{line}{{0,2}} answer")
        # The model thinks only once. Beside a second opening, the lexer could not read "<" and then "table".
        thinking, thoughts = self._thinking, []
        if thinking.phase is Phase.UNDECIDED:
            opening = rules.at_once("~", thinking.marks.opening)
            thoughts = [f"{line}{{0,2}} {opening} {self._thought(rules, 'body')}"]
        rules.add("reply", *thoughts, "body")
