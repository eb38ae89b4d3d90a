"""Reads one sequence's tokens as an assistant's answer: its thinking, its content and its tool calls."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from launcher.chat.conversation import Conversation
from launcher.chat.errors import AnswerError
from launcher.chat.reader import Part, Reader
from shard.text import Vocabulary
from shard.types import FinishReason, Generation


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


class Opening:
    """A chat's reply is a text of its own, so on a SentencePiece model its first word has no space."""

    def __init__(self, vocabulary: Vocabulary, continues: bool = False) -> None:
        self._vocabulary = vocabulary
        self._has_begun = continues

    def respell(self, generation: Generation) -> Generation:
        if self._has_begun:
            return generation
        self._has_begun = not generation.token.special
        as_first = self._vocabulary.as_first
        return generation._replace(
            token=as_first(generation.token), top_tokens=tuple(map(as_first, generation.top_tokens))
        )


class VisibleText:
    """Leaves out special tokens, a stop token, and everything from the first stop string on."""

    def __init__(self, stops: Sequence[str], stop_ids: Collection[int] = (), min_tokens: int = 0) -> None:
        self.stop: str | None = None  # the one that has been met
        self._stops = stops
        self._stop_ids = stop_ids
        self._early_tokens = min_tokens + 1  # as in the shard, a stop string is ignored while any are left
        self._held = ""  # might be the start of a stop string

    def add(self, generation: Generation) -> str:
        """The text that this token makes safe to show."""
        text = self.cut(self.text_of(generation))
        return text if generation.generated_text is None else text + self.release()

    def text_of(self, generation: Generation) -> str:
        """Each token must pass here once."""
        self._early_tokens = max(self._early_tokens - 1, 0)
        text = generation.token.text
        if generation.token.special or self._is_stop_token(generation):
            return text[: text.rfind("\ufffd") + 1]  # what was waiting for the rest of a character
        return text

    def cut(self, text: str) -> str:
        if self.stop:
            return ""
        if not self._stops:
            return text
        text = self.release() + text
        if matches := [(place, stop) for stop in self._stops if (place := text.find(stop)) >= 0]:
            if self._early_tokens:
                return text
            place, self.stop = min(matches)
            return text[:place]
        for place in range(max(len(text) - max(map(len, self._stops)), 0), len(text)):
            if any(stop.startswith(text[place:]) for stop in self._stops):
                self._held = text[place:]
                return text[:place]
        return text

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def finish_reason(self, generation: Generation) -> str | None:
        """OpenAI's word for why this token, just added, is the last."""
        if (result := generation.generated_text) is None:
            return None
        has_stopped = self.stop or self._is_stop_token(generation)
        return "length" if result.finish_reason == FinishReason.LENGTH and not has_stopped else "stop"

    def _is_stop_token(self, generation: Generation) -> bool:
        return generation.generated_text is not None and generation.token.id in self._stop_ids
