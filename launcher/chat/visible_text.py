"""The text of a reply, the same whether it is streamed or not."""

from collections.abc import Collection, Sequence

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
