"""Reads one sequence's tokens as an assistant's answer: its thinking, its content and its tool calls."""

from typing import NamedTuple

from launcher.front.openai.call_finder import CallFinder, Found
from launcher.front.openai.thinking import Phase, Thinking
from launcher.front.openai.visible_text import Opening, VisibleText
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
        self, opening: Opening, visible: VisibleText, thinking: Thinking | None, finder: CallFinder | None
    ) -> None:
        self.tokens = 0
        self.thought_tokens = 0
        self.finish_reason: str | None = None
        self._opening = opening
        self._visible = visible
        self._thinking = thinking
        self._finder = finder
        self._unreported: list[Generation] = []
        self._latest = Piece("", [], None)

    @property
    def skipped_thinking(self) -> bool:
        return (
            self._thinking is not None and self._thinking.phase is Phase.ANSWERING and not self.thought_tokens
        )

    @property
    def ended_in_a_call(self) -> bool:
        return self._finder is not None and self._finder.is_in_a_call

    @property
    def is_thinking(self) -> bool:
        return self._thinking is not None and self._thinking.phase is not Phase.ANSWERING

    @property
    def ended_in_thought(self) -> bool:
        """Whether the model stopped of its own accord, with its thinking still open."""
        is_open = self._thinking is not None and self._thinking.phase is Phase.THINKING
        return is_open and self.finish_reason == "stop"

    def add(self, generation: Generation) -> list[Piece]:
        generation = self._opening.respell(generation)
        self.tokens += 1
        self._unreported.append(generation)
        is_last = generation.generated_text is not None
        thought, text = self._separate(generation, self._visible.text_of(generation), is_last)
        pieces = [Piece(thought, [], None, is_thought=True)]
        parts = self._finder.add(text, is_last) if self._finder else [Found(text)]
        for part in parts:
            if part.call is None:
                pieces.append(Piece(self._visible.cut(part.text), [], None))
            elif self._finder and not self._visible.has_stopped:
                pieces.append(Piece(self._visible.release(), [], None))
                pieces.append(Piece(part.text, [], None, self._finder.names[part.call], part.call))
        if is_last:
            pieces.append(Piece(self._visible.release(), [], None))
        return self._report([piece for piece in pieces if piece.text], generation)

    def _separate(self, generation: Generation, text: str, is_last: bool) -> tuple[str, str]:
        if self._thinking is None or self._thinking.phase is Phase.ANSWERING:
            return "", text
        if generation.token.special:
            text += next((tag for tag in self._thinking.tags if generation.token.text.endswith(tag)), "")
        was_thinking = self._thinking.phase is Phase.THINKING
        thought, text = self._thinking.add(text, is_last)
        if was_thinking or self._thinking.phase is Phase.THINKING:
            self.thought_tokens = self.tokens
        return thought, text

    def _report(self, pieces: list[Piece], generation: Generation) -> list[Piece]:
        """Each token goes with one piece. One that shows nothing yet may wait for the next piece."""
        if len(pieces) > 1 and not any(piece.tool or piece.is_thought for piece in pieces):
            pieces = [Piece("".join(piece.text for piece in pieces), [], None)]
        self._latest = pieces[-1] if pieces else self._latest
        reason = "stop" if self._visible.has_stopped else self._visible.finish_reason(generation)
        has_lost_a_call = reason == "length" and self._finder is not None and self._finder.expects_a_call
        if reason and self._latest.tool and not (self.ended_in_a_call or has_lost_a_call):
            reason = "tool_calls"
        self.finish_reason = reason
        if not pieces and not reason and (self._finder or self._thinking):
            return []
        *earlier, last = [
            each._replace(tokens=self.tokens) for each in pieces or [self._latest._replace(text="")]
        ]
        reported, self._unreported = self._unreported, []
        return [*earlier, last._replace(generations=reported, finish_reason=reason)]
