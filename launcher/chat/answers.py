"""Reads one sequence's tokens as an assistant's answer: its thinking, its content and its tool calls."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from launcher.chat.conversation import Conversation
from launcher.chat.errors import AnswerError
from launcher.chat.reader import Part, Reader
from launcher.chat.visible_text import Opening, VisibleText
from shard.text import Vocabulary
from shard.types import Generation


class Piece(NamedTuple):
    text: str  # of the content, the thinking, or a call's arguments
    generations: list[Generation]
    finish_reason: str | None
    tool: str | None = None
    call: int = 0  # the number of the call in its answer
    is_thought: bool = False
    tokens: int = 0  # in the answer so far

    @property
    def source(self) -> tuple[bool, str | None, int]:
        """Neighbours that agree in this are parts of one text."""
        return self.is_thought, self.tool, self.call


class Answer:
    def __init__(
        self,
        conversation: Conversation,
        vocabulary: Vocabulary,
        reader: Reader,
        special_stops: Sequence[str],
        is_plain: bool,
    ) -> None:
        """`special_stops` hold special tokens, and end a reply anywhere. The other stops end only content."""
        self.tokens = 0
        self.thought_tokens = 0
        self.finish_reason: str | None = None  # stop, length or tool_calls
        self._conversation, self._reader, self._is_plain = conversation, reader, is_plain
        self._eos_ids = vocabulary.eos_ids
        keeps_space = bool(conversation.continued.strip()) or conversation.answer.is_exact
        self._opening = Opening(vocabulary, keeps_space)
        others = [stop for stop in conversation.stops if stop not in special_stops]
        self._whole, self._content = (
            VisibleText(stops, conversation.stop_ids, conversation.min_tokens)
            for stops in (special_stops, others)
        )
        self._waiting: deque[tuple[str, bool]] = deque()  # texts that `_whole` holds, and if they are special
        self._unreported: list[Generation] = []
        self._latest = Piece("", [], None)
        self._calls_given = 0  # a stop string may come before a call, in the same token

    @property
    def whole_calls(self) -> int:
        """Any further one is unfinished."""
        return min(self._reader.calls.whole, self._calls_given)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply."""
        return self._content.stop or self._whole.stop

    @property
    def may_wait(self) -> bool:
        """Whether `add` could have to wait for another process."""
        return self._reader.calls.may_wait

    def add(self, generation: Generation) -> list[Piece]:
        """Raises AnswerError."""
        generation = self._opening.respell(generation)
        self.tokens += 1
        self._unreported.append(generation)
        was_thinking = self._reader.is_thinking
        parts = self._read(generation)
        if was_thinking or self._reader.is_thinking or any(part.is_thought for part in parts):
            self.thought_tokens += 1
        pieces = []
        for text, is_thought, call in parts:
            if call is None and not is_thought:
                pieces.append(Piece(self._content.cut(text), [], None))
            elif not self._content.stop:
                self._calls_given = self._calls_given if call is None else call + 1
                tool = None if call is None else self._reader.calls.names[call]
                pieces += [
                    Piece(self._content.release(), [], None),
                    Piece(text, [], None, tool, call or 0, is_thought),
                ]
        self.finish_reason = self._reason(generation)
        if self.finish_reason:
            pieces.append(Piece(self._content.release(), [], None))
        return self._report([piece for piece in pieces if piece.text])

    def _read(self, generation: Generation) -> list[Part]:
        token, is_last = generation.token, generation.generated_text is not None
        self._content.text_of(generation)
        plain = self._whole.text_of(generation)
        is_silent = token.id in self._eos_ids or (is_last and token.id in self._conversation.stop_ids)
        special = "" if is_silent else token.text[len(plain) :]
        self._waiting += [(plain, False), (special, True)]
        left = len(self._whole.cut(plain + special)) + (len(self._whole.release()) if is_last else 0)
        parts = []
        while left:
            text, is_special = self._waiting.popleft()
            if len(text) > left:
                self._waiting.appendleft((text[left:], is_special))
            parts += self._reader.add(text[:left], is_special) if text else []
            left -= min(len(text), left)
        if is_last or self._whole.stop:
            parts += self._reader.end(is_cut=self._whole.finish_reason(generation) == "length")
        return parts

    def _reason(self, generation: Generation) -> str | None:
        reader, offer = self._reader, self._conversation.offer
        has_stopped = self.stop_string or reader.is_full
        reason = "stop" if has_stopped else self._whole.finish_reason(generation)
        if (
            reason == "stop"
            and reader.is_thinking
            and self._conversation.is_binding
            and generation.token.id in self._eos_ids
        ):
            raise AnswerError(
                "the model ended inside its thinking, before the call or the format that was asked for: "
                "send the request again, or turn thinking off in `chat_template_kwargs`"
            )
        if reason and reader.has_lost_a_call:
            return "length"
        has_all_calls = reason == "stop" or (reason and offer and not offer.allows_several)
        return "tool_calls" if has_all_calls and self.whole_calls else reason

    def _report(self, pieces: list[Piece]) -> list[Piece]:
        """Each token goes with one piece. One that shows nothing yet may wait for the next piece."""
        if len(pieces) > 1 and not any(piece.tool or piece.is_thought for piece in pieces):
            pieces = [Piece("".join(piece.text for piece in pieces), [], None)]
        self._latest = pieces[-1] if pieces else self._latest
        if not (pieces or self.finish_reason or self._is_plain):
            return []
        *earlier, last = [
            each._replace(tokens=self.tokens) for each in pieces or [self._latest._replace(text="")]
        ]
        reported, self._unreported = self._unreported, []
        return [*earlier, last._replace(generations=reported, finish_reason=self.finish_reason)]
