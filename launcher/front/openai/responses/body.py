"""The request body of /v1/responses, and the conversation that it means."""
# ruff: noqa: RUF012 (these are pydantic models, which ruff cannot see from here)

import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from launcher.chat.conversation import Conversation
from launcher.chat.messages import Items
from launcher.front.core.bodies import Body, Count, Grammar, Options
from launcher.front.openai.answer_formats import ResponseFormat
from launcher.front.openai.responses.history import History
from launcher.front.openai.responses.input_items import STATELESS, Effort, InputItem
from launcher.front.openai.responses.tool_kinds import ListedTools
from launcher.front.openai.responses.toolbox import Choice, Toolbox
from launcher.front.openai.shared_body import SharedBody
from launcher.limits import MAX_MESSAGES, MAX_PAST_CALLS
from shard.types import GrammarType

# All but the first are about what no response of ours holds.
Included = Literal[
    "message.output_text.logprobs", "reasoning.encrypted_content", "code_interpreter_call.outputs",
    "computer_call_output.output.image_url", "file_search_call.results", "message.input_image.image_url",
    "web_search_call.action.sources", "web_search_call.results",
]  # fmt: skip

_ECHOED = ("metadata", "text", "tool_choice", "tools")
_ABOUT_WHAT_IS_LEFT_OUT = {"image", "max_tool_calls"}  # the second counts the calls of hosted tools


class TextOptions(Body):
    format: ResponseFormat | None = None

    ignored = frozenset({"verbosity"})


class Reasoning(Effort):
    context: Literal["auto", "all_turns", "current_turn"] = Field(
        default="auto", description="`current_turn` hides the thinking before the user's last message."
    )

    ignored = frozenset({"generate_summary", "summary"})  # the client gets all of the thinking
    neutral = {"mode": ("standard",)}


class ResponsesBody(SharedBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 20}]})

    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=MAX_MESSAGES + MAX_PAST_CALLS)]
    instructions: str | None = None
    max_output_tokens: Annotated[Count, Field(gt=0)] | None = None
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    tools: ListedTools = []
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool | None = Field(default=None, description="Whether a reply may hold several.")
    include: Items[Included] = []
    top_logprobs: Count = 0
    chat_template_kwargs: dict[str, Any] = Field(
        default={}, description="More variables for the chat template."
    )
    metadata: dict[str, Any] = {}
    client_metadata: dict[str, Any] = {}

    ignored = (
        SharedBody.ignored
        | _ABOUT_WHAT_IS_LEFT_OUT
        | {"access_programs", "storage_routing", "stream_options"}
    )
    neutral = {
        "background": (False,),
        "context_management": ([],),
        "store": (False,),
        "truncation": ("disabled",),
    }
    advice = {
        **SharedBody.advice,
        **dict.fromkeys(["background", "conversation", "previous_response_id", "store"], STATELESS),
        "max_tokens": "use `max_output_tokens`",
        "messages": "use `input`",
        "reasoning_effort": "use `reasoning.effort`",
        "response_format": "use `text.format`",
        "truncation": "shorten `input`, or use `truncate_prompt_tokens`",
    }

    @classmethod
    def respelt(cls, document: dict[str, Any]) -> dict[str, Any]:
        for key in _ECHOED:
            try:
                json.dumps(document.get(key), allow_nan=False)
            except ValueError:
                raise ValueError(f"`{key}` holds a number that is too large: keep it below 1e308") from None
        return super().respelt(document)

    def answer_format(self) -> Grammar | None:
        return self.grammar_beside(self.text.format)

    @property
    def has_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    @property
    def is_from_codex(self) -> bool:
        return any(key.startswith("x-codex-") for key in self.client_metadata)

    def conversation(self) -> tuple[Conversation, Toolbox]:
        """The toolbox says which of the client's tools a call means."""
        toolbox = Toolbox(self.tools)
        history = History(toolbox, self.reasoning.effort)
        if self.instructions:
            history.say("system", self.instructions)
        if isinstance(self.input, str):
            history.say("user", self.input)
        else:
            for item in self.input:
                history.add(item)
        if self.reasoning.context == "current_turn":
            history.forget_earlier_thoughts()
        grammar = self.answer_format()
        conversation = Conversation(
            history.messages(),
            variables=self.chat_template_kwargs,
            effort=history.effort,
            offer=toolbox.offer(self.tool_choice, self.parallel_tool_calls),
            answer=grammar.kind if grammar else GrammarType.NONE,
            stops=self.stops,
            stop_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
        )
        return conversation, toolbox

    def parameters(self) -> Options:
        options = super().parameters()
        options.max_new_tokens = self.max_output_tokens
        options.details, options.top_n_tokens = self.has_logprobs, self.top_logprobs
        return options
