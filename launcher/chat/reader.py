"""Reads a reply as it is written, wherever its tokens are cut, into thinking, words and calls."""

from collections.abc import Mapping
from typing import NamedTuple

import regex

from launcher.chat.arguments import MalformedError
from launcher.chat.call_format import CallFormat
from launcher.chat.call_reader import CallReader, FullError
from launcher.chat.conversation import Conversation
from launcher.chat.demands import Demand
from launcher.chat.errors import AnswerError
from launcher.chat.marks import compiled, either, exact, mark
from launcher.chat.thinking import Phase, Thinking
from launcher.chat.unread import NOTHING, Ended, Reading, Unread

_GAP = regex.compile(r"\n{0,2}")
_NOT_WHITE = regex.compile(r"\S")


class Part(NamedTuple):
    text: str
    is_thought: bool = False
    call: int | None = None  # the number of the call whose arguments `text` continues


class _Trimmed:
    """Passes on a text. White space waits until more follows it. At the start only an indent is kept."""

    def __init__(self, has_begun: bool) -> None:
        self.has_begun = has_begun
        self._held: list[str] = []

    def add(self, text: str) -> str:
        if not (kept := text.rstrip()):
            self._held.append(text)
            return ""
        whole = self._joined() + kept
        if not self.has_begun:
            words = whole.lstrip()
            _, line_break, indent = whole[: -len(words)].rpartition("\n")
            whole = indent * bool(line_break) + words
        self.has_begun, self._held = True, [text[len(kept) :]]
        return whole

    def release(self) -> str:
        return self._joined() if self.has_begun else ""

    def _joined(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


class Reader:
    def __init__(
        self, conversation: Conversation, thinking: Thinking, calls: CallFormat, demands: Mapping[str, Demand]
    ) -> None:
        self._unread = Unread()
        self.calls = CallReader(self._unread, conversation, calls, demands, self._give_arguments)
        self.is_thinking = False
        self.has_lost_a_call = False  # the text ended in one
        self.is_full = False  # the rest of the reply is not wanted

        self._conversation, self._thinking, self._format = conversation, thinking, calls
        self._has_tools = bool(demands)
        self._next_thought = compiled(mark("~", thinking.marks.opening).pattern)
        self._parts: list[tuple[list[str], bool, int | None]] = []
        self._thought = _Trimmed(has_begun=bool(conversation.continued.strip()))
        self._words = _Trimmed(has_begun=not (thinking.is_separated and thinking.phase is Phase.ENDED))
        self._has_words = thinking.phase is Phase.ANSWERING
        self._reading = self._reply()
        self.add("")

    def add(self, text: str, is_special: bool = False) -> list[Part]:
        self._unread.add(text, is_special)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return [Part("".join(texts), *source) for texts, *source in parts]  # type: ignore[arg-type]

    def end(self, is_cut: bool) -> list[Part]:
        """`is_cut` says that the model did not choose to end."""
        self._unread.has_ended, self._unread.is_cut = True, is_cut
        return self.add("")

    def _give(self, text: str, is_thought: bool = False, call: int | None = None) -> None:
        if self._parts and self._parts[-1][1:] == (is_thought, call):
            self._parts[-1][0].append(text)
        elif text:
            self._parts.append(([text], is_thought, call))

    def _give_arguments(self, call: int, text: str) -> None:
        self._give(text, call=call)

    def _say(self, taken: str) -> None:
        self._quote(self._unread.without_special_tokens(taken))

    def _quote(self, text: str) -> None:
        self._has_words |= bool(text.strip())
        self._give(self._words.add(text))
        if not self._has_tools:  # only a call would drop the white space before it
            self._give(self._words.release())

    def _reflect(self, taken: str) -> None:
        self._give(self._thought.add(self._unread.without_special_tokens(taken)), is_thought=True)

    def _reply(self) -> Reading[None]:
        thinking, is_binding = self._thinking, self._conversation.is_binding
        try:
            if thinking.phase is Phase.THINKING and (thinking.is_separated or not is_binding):
                yield from self._think("", thinking.is_separated)
            yield from self._bound() if is_binding else self._free()
            if not self.calls.names:
                self._give(self._words.release())
        except Ended:
            self.has_lost_a_call = not self.is_thinking
        except FullError:
            self.is_full = True
        except MalformedError:
            raise AnswerError("the model wrote a call that cannot be read") from None

    def _think(self, opening: str, is_separated: bool) -> Reading[None]:
        """Up to the closing mark. Thinking that is not separated stays among the words, with its marks."""
        unread, closing = self._unread, self._thinking.marks.closing
        if not is_separated:
            self._quote(opening)
            yield from unread.until(compiled(exact(closing).pattern), self._say)
            return self._quote(unread.take(len(closing)))
        self.is_thinking = True
        if not (yield from unread.until(compiled(exact(closing).pattern), self._reflect)):
            self._reflect(unread.take(len(closing)))
            raise Ended
        unread.take(len(closing))
        self.is_thinking = False
        self._words.has_begun = self._has_words
        return None

    def _open_thoughts(self) -> Reading[None]:
        while found := (yield from self._unread.match(self._next_thought)):
            yield from self._think(found[0], self._is_set_apart)

    @property
    def _is_set_apart(self) -> bool:
        """Whether a thought that starts here is. After words, marks that are ordinary text may be quoted."""
        return self._thinking.is_separated and (self._thinking.may_interrupt or not self._has_words)

    def _bound(self) -> Reading[None]:
        """A reply that is only calls, or only an answer in the client's format."""
        thinking, unread = self._thinking, self._unread
        if thinking.is_separated and thinking.phase in (Phase.UNDECIDED, Phase.THINKING):
            yield from self._open_thoughts()
        if self._conversation.needs_a_call:
            if not (yield from self.calls.group(is_at_start=True)):
                raise Ended
        elif not (self._has_tools and (yield from self.calls.all_or_none())):
            if thinking.marks.before_words and not self._has_words:
                if not (yield from unread.match(compiled(thinking.marks.before_words.pattern))):
                    return  # it was cut in that mark
            elif self._conversation.answer.is_exact:
                if thinking.is_separated and not self._has_words:
                    yield from unread.match(_GAP)
            elif not self._words.has_begun:
                yield from unread.until(_NOT_WHITE, len)
            yield from unread.until(NOTHING, self._give)  # the grammar has counted special tokens as text
        yield from unread.until(NOTHING, len)

    def _free(self) -> Reading[None]:
        unread, thinking, marks = self._unread, self._thinking, self._thinking.marks
        silent = [each for each in (marks.before_words, exact(marks.after_words)) if each]
        opening = thinking.later_opening
        thinks_later = thinking.may_interrupt or (thinking.is_known and self._has_tools)
        events = [*silent, *[opening] * thinks_later, *[marks.header] * bool(marks.header)]
        events += [self.calls.start] * (self._has_tools and not self._format.is_only_at_start)
        event = self._format.reading(either(*events)) if events else NOTHING
        if thinking.phase is not Phase.ANSWERING:
            yield from self._after_thinking()
        while (yield from unread.until(event, self._say)):
            if silent and (yield from unread.match(compiled(either(*silent).pattern))):
                continue
            if thinks_later and (found := (yield from unread.match(compiled(opening.pattern)))):
                yield from self._think(found[0], self._is_set_apart)
                yield from self._after_thinking()
            elif (yield from self._calls(is_at_start=False)):
                continue
            elif marks.header and (yield from unread.match(compiled(marks.header.pattern))):
                self.calls.is_unheld = True
            else:
                self._say(unread.take(1))
        # What is left is at most the start of a mark.
        is_header = marks.header and unread.is_cut and unread.may_become(compiled(marks.header.pattern))
        is_header = is_header and (not self._has_words or "<" in unread.rest)  # Muse's starts with a word
        if not (yield from self._calls(is_at_start=False)) and not is_header:
            self._say(unread.take(len(unread.rest)))

    def _after_thinking(self) -> Reading[None]:
        """Or at the start of a reply."""
        if self._thinking.is_separated or self._has_tools:
            yield from self._open_thoughts()
        yield from self._calls(is_at_start=True)

    def _calls(self, is_at_start: bool) -> Reading[bool]:
        has_called = False
        while self._has_tools and (yield from self.calls.group(is_at_start)):
            has_called, is_at_start, self._words = True, True, _Trimmed(has_begun=self._has_words)
            if not (self._thinking.is_known and (yield from self._unread.peek(self._next_thought))):
                break
            yield from self._open_thoughts()
        return has_called
