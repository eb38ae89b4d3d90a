"""Separates a reasoning model's thinking from its answer."""

from enum import Enum, auto

from tokenizers import Tokenizer

from launcher.front.core.messages import Message


class Phase(Enum):
    UNDECIDED = auto()  # the model may yet open its thinking
    THINKING = auto()
    ENDED = auto()  # only white space has followed the thinking
    ANSWERING = auto()


class Thinking:
    def __init__(self, tokenizer: Tokenizer, prompt: str, continued: Message | None) -> None:
        has_brackets = tokenizer.token_to_id("[THINK]") is not None  # Mistral's
        self.tags = ("[THINK]", "[/THINK]") if has_brackets else ("<think>", "</think>")
        opening, closing = self.tags
        self.phase = Phase.UNDECIDED
        self._held = ""
        self._has_thought = False
        if continued and continued.text.strip():
            is_open = continued.text.rfind(opening) > continued.text.rfind(closing)
            self.phase, self._has_thought = Phase.THINKING if is_open else Phase.ANSWERING, True
        elif prompt.rstrip().endswith(opening):
            self.phase = Phase.THINKING
        elif prompt.rstrip().endswith(closing):  # as templates turn thinking off
            self.phase = Phase.ENDED

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        """The thinking and the answer that this text makes certain, without the white space around tags."""
        opening, closing = self.tags
        text, self._held, thought = self._held + text, "", ""
        if self.phase is Phase.UNDECIDED:
            if text.lstrip().startswith(opening):
                self.phase, text = Phase.THINKING, text.lstrip().removeprefix(opening)
            elif opening.startswith(text.lstrip()) and not is_last:
                self._held, text = text, ""
            else:
                self.phase = Phase.ANSWERING
        if self.phase is Phase.THINKING:
            thought, has_closed, text = (text if self._has_thought else text.lstrip()).partition(closing)
            if has_closed:
                self.phase, thought = Phase.ENDED, thought.rstrip()
            elif not is_last:
                begun = next(
                    closing[:size] for size in range(len(closing), -1, -1) if thought.endswith(closing[:size])
                )
                certain = len(thought.removesuffix(begun).rstrip())
                thought, self._held = thought[:certain], thought[certain:]
            self._has_thought |= bool(thought)
        if self.phase is Phase.ENDED and (text := text.lstrip()):
            self.phase = Phase.ANSWERING
        return thought, text
