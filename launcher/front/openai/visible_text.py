"""The text of an OpenAI-style reply, the same whether it is streamed or not."""

from collections.abc import Sequence

from shard.text import Vocabulary
from shard.types import FinishReason, Generation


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
    """Leaves out special tokens, and everything from the first stop string on."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""  # might be the start of a stop string
        self._stopped = False

    def add(self, generation: Generation) -> str:
        """The text that this token makes safe to show."""
        text = "" if self._stopped else generation.token.text
        if generation.token.special:  # it also brings any text that was waiting for the rest of a character
            text = text[: text.rfind("\ufffd") + 1]
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        matches = [place for stop in self._stops if (place := text.find(stop)) >= 0]
        if matches:
            self._stopped = True
            return text[: min(matches)]
        if generation.generated_text is None:
            for place in range(len(text)):
                if any(stop.startswith(text[place:]) for stop in self._stops):
                    self._held = text[place:]
                    return text[:place]
        return text

    def finish_reason(self, generation: Generation) -> str | None:
        """OpenAI's word for why this token, just added, is the last."""
        if (result := generation.generated_text) is None:
            return None
        return "length" if result.finish_reason == FinishReason.LENGTH and not self._stopped else "stop"
