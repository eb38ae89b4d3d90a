"""The keys that chats, completions and responses all have."""

from pydantic import Field, model_validator

from launcher.chat.messages import Items
from launcher.front.core.bodies import Grammar, Options
from launcher.front.core.sampled_body import SampledBody
from launcher.front.openai.answer_formats import AnswerFormats


class SharedBody(SampledBody, AnswerFormats):
    stop: str | Items[str] = Field(default=[], description="The reply ends just before the first of these.")
    truncate_prompt_tokens: int | None = Field(
        default=None, ge=-1, description="Keep only this many of the prompt's last tokens. -1: all that fit."
    )

    @model_validator(mode="after")
    def _check_format_and_truncation(self) -> "SharedBody":
        self.answer_format()
        if self.truncate_prompt_tokens == 0:
            raise ValueError("`truncate_prompt_tokens` must be strictly positive, or -1")
        return self

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def answer_format(self) -> Grammar | None:
        """Raises ValueError if it is given twice."""
        raise NotImplementedError

    def parameters(self) -> Options:
        options = super().parameters()
        options.stop, options.grammar = self.stops, self.answer_format()
        options.kept_tokens = self.truncate_prompt_tokens
        return options
