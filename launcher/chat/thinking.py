"""The marks around a model's thinking, and where a prompt leaves it."""

import re
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from launcher.chat.marks import Mark, exact, mark


class ThinkingMarks(NamedTuple):
    opening: Mark
    closing: str
    before_words: Mark = Mark()  # these three are no part of the reply
    after_words: str = ""
    header: Mark = Mark()  # of any other kind of message


def _pair(opening: str, closing: str) -> ThinkingMarks:
    return ThinkingMarks(exact(opening), closing)


THINK = _pair("<think>", "</think>")
_KNOWN = (
    _pair("[THINK]", "[/THINK]"),  # Mistral
    _pair("<|channel>thought", "<channel|>"),  # Gemma 4
    _pair("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    _pair("◁think▷", "◁/think▷"),  # Kimi
)
_TAG = re.compile(r"</((?:\w+[:|])?think(?::\w+)?)>")  # makers put their names beside it


def marks_in(template: str, added_tokens: Iterable[str]) -> ThinkingMarks | None:
    """Those of the template, or else of the tokenizer."""
    for text in (template, "\n".join(added_tokens)):
        tags = [
            _pair(f"<{name}>", f"</{name}>") for name in sorted(_TAG.findall(text), key=len, reverse=True)
        ]
        for marks in (*_KNOWN, *tags):
            if marks.closing in text:
                return marks
    return THINK if THINK.opening.written in template else None


class Phase(Enum):
    UNDECIDED = auto()  # the model may yet open its thinking
    THINKING = auto()
    ENDED = auto()  # the template has closed it, as templates turn it off
    ANSWERING = auto()  # a message with words is being continued


class Thinking(NamedTuple):
    """How it stands at the start of one reply."""

    marks: ThinkingMarks = THINK
    is_separated: bool = False  # if not, it stays in the content, and only keeps calls from being found
    may_interrupt: bool = False  # the opening is a special token, so it is one also in the midst of words
    is_known: bool = False  # the model has the marks, so the opening is one also at the start of a line
    phase: Phase = Phase.UNDECIDED

    @classmethod
    def of(
        cls, marks: ThinkingMarks | None, is_wanted: bool | None, holds_special: Callable[[str], bool]
    ) -> "Thinking":
        is_separated = marks is not None if is_wanted is None else is_wanted
        may_interrupt = holds_special((marks or THINK).opening.written)
        return cls(marks or THINK, is_separated, may_interrupt, is_known=bool(marks or is_wanted))

    @property
    def later_opening(self) -> Mark:
        """In the midst of words, one that is ordinary text counts only at the start of a line."""
        return self.marks.opening if self.may_interrupt else mark(exact("\n"), self.marks.opening)

    def after(self, prompt: str, continued: str) -> "Thinking":
        opening, closing = self.marks.opening.written, self.marks.closing
        if continued.strip():
            latest = continued.rpartition(closing)[2]
            is_open = opening in latest if self.may_interrupt else latest.lstrip().startswith(opening)
            return self._replace(phase=Phase.THINKING if is_open else Phase.ANSWERING)
        if prompt.rstrip().endswith(opening):
            return self._replace(phase=Phase.THINKING)
        return self._replace(phase=Phase.ENDED if prompt.rstrip().endswith(closing) else Phase.UNDECIDED)
