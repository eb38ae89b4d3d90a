"""Request bodies of the OpenAI-style routes, and how they map onto TGI's parameters."""
# ruff: noqa: RUF012 (these are pydantic models, which ruff cannot see from here)

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import AliasChoices, ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from launcher.chat.answers import VisibleText
from launcher.chat.conversation import Conversation
from launcher.chat.errors import ToolError
from launcher.chat.messages import Items, Message, Name, Part
from launcher.chat.tools import Tool as OfferedTool
from launcher.chat.tools import ToolOffer
from launcher.front.core.bodies import Body, Count, Grammar, Options, Prompt
from launcher.front.openai.answer_formats import ResponseFormat
from launcher.front.openai.shared_body import SharedBody
from launcher.limits import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_PAST_CALLS,
    MAX_TOOLS,
)
from shard.types import GrammarType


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


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool] = Field(max_length=MAX_TOOLS)


class SomeTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def kind_of_choice(choice: object) -> str:
    """A `tool_choice` is a word, one tool, or some tools."""
    if isinstance(choice, dict):
        return "some" if choice.get("type") == "allowed_tools" else "one"
    return "word"


ToolChoice = Annotated[
    Annotated[str, Tag("word")] | Annotated[NamedTool, Tag("one")] | Annotated[SomeTools, Tag("some")],
    Discriminator(kind_of_choice),
]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="Give the counts so far in every chunk.")

    ignored = frozenset({"include_obfuscation"})


class OpenAiBody(SharedBody):
    max_tokens: Count | None = Field(
        default=None, description="By default, all that --max-total-tokens allows."
    )
    fit_max_tokens: bool = Field(default=False, description="Lower `max_tokens` to the room that is left.")
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES, description="How many choices to give for each prompt.")
    response_format: ResponseFormat | None = None
    return_token_ids: bool = Field(default=False, description="Add the ids of the prompt and of each choice.")

    ignored = SharedBody.ignored | {"parallel_tool_calls", "store"}
    neutral = {
        "bad_words": ([],),
        "best_of": (1,),
        "echo": (False,),
        "include_reasoning": (True,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "modalities": (["text"],),
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,),
        "truncation_side": ("left",),
        "use_beam_search": (False,),
    }
    advice = {
        **SharedBody.advice,
        "best_of": "use `n`",
        "function_call": "use `tool_choice`",
        "functions": "use `tools`",
        "max_new_tokens": "use `max_tokens`",
        "reasoning": "use `reasoning_effort`",
    }

    def answer_format(self) -> Grammar | None:
        return self.grammar_beside(self.response_format)

    def visible_text(self) -> VisibleText:
        return VisibleText(self.stops, self.stop_token_ids, self.min_tokens)

    def parameters(self) -> Options:
        options = super().parameters()
        options.max_new_tokens, options.n = self.max_tokens, self.n
        options.may_be_cut = self.fit_max_tokens
        return options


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
    neutral |= {"add_special_tokens": (True,)}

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
    tool_choice: ToolChoice = Field(
        default="auto", description="auto, none, required, a tool's name, or the tools that are allowed."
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

    ignored = OpenAiBody.ignored | {"web_search_options"}  # a hosted tool, which is left out
    neutral = OpenAiBody.neutral | {
        "add_special_tokens": (False,),  # the template has written them
        "function_call": ("auto", "none"),
        "functions": ([],),
    }

    @classmethod
    def respelt(cls, document: dict[str, Any]) -> dict[str, Any]:
        reasoning = document.get("reasoning")
        if isinstance(reasoning, dict) and all(each is None for each in reasoning.values()):
            del document["reasoning"]
        return super().respelt(document)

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
        grammar = self.answer_format()
        return Conversation(
            self.messages,
            self.continues,
            variables,
            self.reasoning_effort,
            offer=self._offer(),
            tool_prompt=self.tool_prompt or "",
            answer=grammar.kind if grammar else GrammarType.NONE,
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
        several = self.parallel_tool_calls if "parallel_tool_calls" in self.model_fields_set else None
        if isinstance(choice, SomeTools):
            names = {tool.function.name for tool in choice.allowed_tools.tools}
            if not names and choice.allowed_tools.mode == "required":
                raise ToolError(
                    "`tool_choice` demands a call, but allows no tool: list one in `allowed_tools`"
                )
            return ToolOffer.of(tools, choice.allowed_tools.mode, names, several)
        if choice in ("auto", "required", "none"):
            return ToolOffer.of(tools, str(choice), several=several)
        name = choice if isinstance(choice, str) else choice.function.name
        return ToolOffer.of(tools, "required", [name], several=False)

    def parameters(self) -> Options:
        options = super().parameters()
        options.details = self.logprobs or (self.return_token_ids and self.stream)
        options.top_n_tokens = self.top_logprobs
        return options
