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
    """Passes on a text. White space waits until more follows it, and is dropped at the start."""

    def __init__(self, has_begun: bool) -> None:
        self.has_begun = has_begun
        self._held: list[str] = []

    def add(self, text: str) -> str:
        if not (kept := text.rstrip()):
            self._held += [text] * self.has_begun
            return ""
        whole = self.release() + kept if self.has_begun else kept.lstrip()
        self.has_begun, self._held = True, [text[len(kept) :]]
        return whole

    def release(self) -> str:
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
        text = self._unread.without_special_tokens(taken)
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
            self._say(opening)
            yield from unread.until(compiled(exact(closing).pattern), self._say)
            return self._say(unread.take(len(closing)))
        self.is_thinking = True
        if not (yield from unread.until(compiled(exact(closing).pattern), self._reflect)):
            self._reflect(unread.take(len(closing)))
            raise Ended
        unread.take(len(closing))
        self.is_thinking = False
        self._words.has_begun = self._has_words
        return None

    def _open_thoughts(self) -> Reading[None]:
        opening = compiled(mark("~", self._thinking.marks.opening).pattern)
        while found := (yield from self._unread.match(opening)):
            yield from self._think(found[0], is_separated=True)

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
                yield from unread.match(compiled(thinking.marks.before_words.pattern))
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
        events = [*silent, *[marks.opening] * (self._has_tools or thinking.may_interrupt)]
        events += [self.calls.start] * (self._has_tools and not self._format.is_only_at_start)
        event = self._format.reading(either(*events)) if events else NOTHING
        yield from self._after_thinking()
        while (yield from unread.until(event, self._say)):
            if silent and (yield from unread.match(compiled(either(*silent).pattern))):
                continue
            if found := (yield from unread.match(compiled(marks.opening.pattern))):
                yield from self._think(found[0], thinking.is_separated and thinking.may_interrupt)
                yield from self._after_thinking()
            elif not (yield from self._calls(is_at_start=False)):
                self._say(unread.take(1))
        if not (yield from self._calls(is_at_start=False)):  # what is left is at most the start of a mark
            self._say(unread.take(len(unread.rest)))

    def _after_thinking(self) -> Reading[None]:
        """Or at the start of a reply."""
        if self._thinking.is_separated and not self._has_words:
            yield from self._open_thoughts()
        yield from self._calls(is_at_start=True)

    def _calls(self, is_at_start: bool) -> Reading[bool]:
        if not (self._has_tools and (yield from self.calls.group(is_at_start))):
            return False
        self._words = _Trimmed(has_begun=self._has_words)
        return True
