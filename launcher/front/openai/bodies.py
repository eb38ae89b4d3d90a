"""Request bodies of the OpenAI-style routes, and how they map onto TGI's parameters."""
# ruff: noqa: RUF012 (these are pydantic models, which ruff cannot see from here)

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from launcher.chat.conversation import Conversation
from launcher.chat.messages import Items, Message, Name, Part
from launcher.chat.tools import Tool as OfferedTool
from launcher.chat.tools import ToolOffer
from launcher.chat.visible_text import VisibleText
from launcher.front.core.bodies import Body, Count, Grammar, Options, Prompt
from launcher.front.core.callers import IDENTIFYING_KEYS
from launcher.front.core.served_model import ServedModel
from launcher.limits import (
    MAX_CHOICES,
    MAX_LOGIT_BIASES,
    MAX_MESSAGES,
    MAX_PAST_CALLS,
    MAX_STOP_TOKEN_IDS,
    MAX_TOOLS,
)
from shard.types import GrammarType

Bias = Annotated[float, Field(ge=-100, le=100)]


class FunctionName(Part):
    name: Name = Field(min_length=1)


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasChoices("parameters", "arguments")
    )
    strict: bool | None = Field(default=None, description="Refuse a schema that cannot be enforced in full.")


class Tool(Part):
    type: Literal["function"]
    function: Function


class NamedTool(Part):
    function: FunctionName


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="Give the counts so far in every chunk.")

    neutral = {"include_obfuscation": (False,)}


class ResponseFormat(Grammar):
    """The schema may also be given as `schema`."""

    @model_validator(mode="before")
    @classmethod
    def _read_schema_as_value(cls, given: object) -> object:
        if not isinstance(given, dict) or given.get("schema") is None:
            return given
        if given.get("value") is not None or given.get("json_schema") is not None:
            raise ValueError("the schema is given twice: keep one")
        rest = {
            key: value
            for key, value in given.items()
            if key not in ("schema", "name", "strict", "description")
        }
        return {
            **rest,
            "value": {"schema": given["schema"]} if given.get("type") == "json_schema" else given["schema"],
        }


class OpenAiBody(Body):
    model: Name | None = Field(
        default=None, description="The model or an adapter. Without adapters, any name."
    )
    max_tokens: Count | None = Field(default=None, description="By default, all that the slot has room for.")
    temperature: float | None = Field(default=None, description="0 decodes greedily.")
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31, description="0 and -1 turn it off.")
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="-1 draws a random one.")
    stop: str | Items[str] = Field(default=[], description="The reply ends just before the first of these.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES, description="How many choices to give for each prompt.")
    presence_penalty: float = Field(
        default=0, ge=-2, le=2, description="Taken from the logit of each token that the output already has."
    )
    min_p: float | None = Field(default=None, ge=0, le=1)
    logit_bias: dict[str, Bias] = Field(default={}, description="Added to the logits of these token ids.")
    min_tokens: Count = Field(default=0, description="Nothing ends the output before so many tokens.")
    stop_token_ids: Items[Count] = Field(default=[], max_length=MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None

    ignored = IDENTIFYING_KEYS | {"parallel_tool_calls", "service_tier"}
    neutral = {
        "best_of": (1,),
        "echo": (False,),
        "include_stop_str_in_output": (False,),
        "modalities": (["text"],),
        "skip_special_tokens": (True,),
        "store": (False,),
    }
    advice = {
        "adapter_id": "name the adapter in `model`",
        "best_of": "use `n`",
        "functions": "use `tools`",
        "max_new_tokens": "use `max_tokens`",
    }

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_biased_ids(cls, biases: object) -> object:
        if isinstance(biases, dict):
            if len(biases) > MAX_LOGIT_BIASES:
                raise ValueError(f"at most {MAX_LOGIT_BIASES} tokens may have a bias, not {len(biases)}")
            for key in biases:
                if not (key.isascii() and key.isdigit() and len(key) < 10):
                    raise ValueError(f"`{key[:100]}` is not a token id")
        return {} if biases == [] else biases

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def visible_text(self) -> VisibleText:
        return VisibleText(self.stops, self.stop_token_ids, self.min_tokens)

    def options(self, model: ServedModel) -> Options:
        """With the model's defaults for what the client left out, and the adapter that it named."""
        adapter = model.adapter(self.model)
        unset = {
            name: value
            for name, value in model.texts(adapter).defaults.items()
            if name not in self.model_fields_set
        }
        options = self.model_copy(update=unset).parameters()
        options.adapter_id = adapter
        return options

    def parameters(self) -> Options:
        # At temperature 0 a filter would turn sampling back on, and none changes the likeliest token.
        sampled = self.temperature != 0
        return Options(
            max_new_tokens=self.max_tokens,
            do_sample=sampled,
            temperature=self.temperature if sampled else None,
            top_p=self.top_p if sampled and self.top_p != 1 else None,
            top_k=self.top_k if sampled and self.top_k not in (0, -1) else None,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=None if self.seed is None or self.seed == -1 else self.seed % 2**64,
            stop=self.stops,
            grammar=self.response_format,
            n=self.n,
            presence_penalty=self.presence_penalty,
            min_p=self.min_p if sampled and self.min_p else 0,
            logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
            min_tokens=self.min_tokens,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )


class CompletionBody(OpenAiBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 20}]}
    )

    prompt: str | Items[str] | Items[Count] | Items[Items[Count]] = Field(
        description="A text or a list of token ids, or a list of either."
    )
    suffix: str | None = Field(default=None, description="Not supported.")
    echo: bool = Field(default=False, description="Put the prompt, and its logprobs if asked for, first.")
    logprobs: Count | None = Field(default=None, description="Add logprobs, with so many alternatives.")

    neutral = {key: values for key, values in OpenAiBody.neutral.items() if key != "echo"}

    @field_validator("prompt")
    @classmethod
    def _require_a_prompt(cls, prompt: object) -> object:
        if prompt == []:
            raise ValueError("give at least one prompt")
        return prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _read_false_as_absent(cls, logprobs: object) -> object:
        return None if logprobs is False else logprobs

    @property
    def prompts(self) -> Sequence[Prompt]:
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return cast(Sequence[Prompt], [self.prompt] if is_single else self.prompt)

    def parameters(self) -> Options:
        options = super().parameters()
        options.top_n_tokens = self.logprobs or 0
        options.details, options.return_full_text = self.logprobs is not None, self.echo
        options.decoder_input_details = self.echo and options.details
        if self.max_tokens == 0 and not self.min_tokens:
            options.max_new_tokens = 1  # the shard makes no fewer, and the reply leaves it out
        return options


class ChatBody(OpenAiBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}]
        }
    )

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: Count | None = Field(default=None, description="Another name for `max_tokens`.")
    logprobs: bool = False
    top_logprobs: Count = 0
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
    parallel_tool_calls: bool = Field(default=True, description="Whether a reply may hold several calls.")
    continue_final_message: bool | None = Field(
        default=None, description="By default, a last message that is the assistant's is continued."
    )
    add_generation_prompt: bool | None = None
    reasoning_effort: Name | None = Field(default=None, description="For a chat template that reads it.")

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
    def _check_continuing(self) -> "ChatBody":
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("`continue_final_message` and `add_generation_prompt` cannot both be true")
        if self.continue_final_message and not self.messages[-1].is_open:
            raise ValueError("`continue_final_message` needs the assistant's words as the last message")
        return self

    @property
    def continues(self) -> bool:
        if self.continue_final_message is None:
            return self.messages[-1].is_open and not self.add_generation_prompt
        return self.continue_final_message

    def conversation(self) -> Conversation:
        variables = self.chat_template_kwargs
        if self.add_generation_prompt is not None:
            variables = {**variables, "add_generation_prompt": self.add_generation_prompt}
        offer = self._offer()
        has_format = self.response_format and not (offer and not offer.is_optional)
        return Conversation(
            self.messages,
            self.continues,
            variables,
            self.reasoning_effort,
            offer=offer,
            tool_prompt=self.tool_prompt or "",
            answer=self.response_format.kind if self.response_format and has_format else GrammarType.NONE,
            stops=self.stops,
            stop_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
        )

    def _offer(self) -> ToolOffer | None:
        functions = (tool.function for tool in self.tools)
        tools = [
            OfferedTool(each.name, each.description or "", each.parameters, bool(each.strict))
            for each in functions
        ]
        choice = self.tool_choice
        if choice in ("auto", "required", "none"):
            several = self.parallel_tool_calls if "parallel_tool_calls" in self.model_fields_set else None
            return ToolOffer.of(tools, str(choice), several=several)
        return ToolOffer.of(
            tools, "required", [choice if isinstance(choice, str) else choice.function.name], several=False
        )

    def parameters(self) -> Options:
        options = super().parameters()
        options.details, options.top_n_tokens = self.logprobs, self.top_logprobs
        return options
