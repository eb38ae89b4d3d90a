"""Request bodies of the OpenAI-style routes, and how they map onto TGI's parameters."""
# ruff: noqa: RUF012 (these are pydantic models, which ruff cannot see from here)

from typing import Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from launcher.front.core.bodies import Body, Count, Grammar, Items, Name, Parameters, Seed
from launcher.front.core.limits import MAX_MESSAGES, MAX_PAST_CALLS, MAX_TOOLS
from launcher.front.core.messages import Message, Part


class FunctionName(Part):
    name: Name = Field(min_length=1)


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasChoices("parameters", "arguments")
    )


class Tool(Part):
    type: Literal["function"]
    function: Function


class NamedTool(Part):
    function: FunctionName


class StreamOptions(Body):
    include_usage: bool = False

    neutral = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}


class OpenAiBody(Body):
    model: Name | None = Field(default=None, description="Any name will do: one model is served.")
    max_tokens: Count | None = Field(default=None, description="By default, all that the slot has room for.")
    temperature: float | None = Field(default=None, description="0 decodes greedily.")
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: Count | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Seed | None = None
    stop: str | Items[str] = Field(default=[], description="The reply ends just before the first of these.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    ignored = frozenset(
        {"metadata", "parallel_tool_calls", "prompt_cache_key", "safety_identifier", "service_tier", "user"}
    )
    neutral = {
        "best_of": (1,),
        "echo": (False,),
        "logit_bias": ({}, []),
        "modalities": (["text"],),
        "n": (1,),
        "presence_penalty": (0,),
        "store": (False,),
    }
    advice = {
        "adapter_id": Parameters.advice["adapter_id"],
        "functions": "use `tools`",
        "max_new_tokens": "use `max_tokens`",
        "n": "send one request for each choice",
        "presence_penalty": "use `frequency_penalty` or `repetition_penalty`",
    }

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def parameters(self) -> Parameters:
        # At temperature 0 a filter would turn sampling back on, and none changes the likeliest token.
        sampled = self.temperature != 0
        return Parameters(
            max_new_tokens=self.max_tokens,
            do_sample=sampled,
            temperature=self.temperature if sampled else None,
            top_p=self.top_p if sampled and self.top_p != 1 else None,
            top_k=self.top_k if sampled and self.top_k else None,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            stop=self.stops,
        )


class CompletionBody(OpenAiBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 20}]}
    )

    prompt: str | Items[str]
    suffix: str | None = Field(default=None, description="Not supported.")

    neutral = {**OpenAiBody.neutral, "logprobs": (False,)}
    advice = {**OpenAiBody.advice, "logprobs": "use /generate with `details` and `top_n_tokens`"}

    @field_validator("prompt")
    @classmethod
    def _require_a_prompt(cls, prompt: str | list[str]) -> str | list[str]:
        if prompt == []:
            raise ValueError("give at least one prompt")
        return prompt


class ChatBody(OpenAiBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}]
        }
    )

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: Count | None = Field(default=None, description="Another name for `max_tokens`.")
    presence_penalty: float = Field(
        default=0, gt=-2, le=2, description="As in TGI, x other than 0 means a repetition penalty of x + 2."
    )
    logprobs: bool = False
    top_logprobs: Count = 0
    response_format: Grammar | None = None
    tools: Items[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: str | NamedTool = Field(
        default="auto", description="auto, none, required, or a tool's name."
    )
    tool_prompt: str | None = Field(
        default=None, description="Replaces the instruction on how to call a tool."
    )
    chat_template_kwargs: dict[str, Any] = Field(
        default={}, description="More variables for the chat template."
    )

    @field_validator("messages")
    @classmethod
    def _limit_past_calls(cls, messages: list[Message]) -> list[Message]:
        if (count := sum(len(message.tool_calls or ()) for message in messages)) > MAX_PAST_CALLS:
            raise ValueError(f"a chat must have at most {MAX_PAST_CALLS} tool calls, not {count}")
        return messages

    @model_validator(mode="after")
    def _merge_token_limits(self) -> "ChatBody":
        if self.max_tokens is None:
            self.max_tokens = self.max_completion_tokens
        elif self.max_completion_tokens not in (None, self.max_tokens):
            raise ValueError("`max_tokens` and `max_completion_tokens` disagree: give one of them")
        return self

    @model_validator(mode="after")
    def _merge_penalties(self) -> "ChatBody":
        if self.presence_penalty:
            if self.repetition_penalty is not None:
                raise ValueError("`presence_penalty` sets `repetition_penalty`: give one of them")
            self.repetition_penalty = self.presence_penalty + 2
        return self

    def parameters(self) -> Parameters:
        chat_only = {"top_n_tokens": self.top_logprobs, "grammar": self.response_format}
        return super().parameters().model_copy(update=chat_only)
