"""The bodies of /v1/messages and /v1/messages/count_tokens, and the conversation that they mean."""
# ruff: noqa: RUF012 (these are pydantic models, which ruff cannot see from here)

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from launcher.chat.conversation import Conversation
from launcher.chat.messages import Items
from launcher.front.anthropic.blocks import Effort, InputMessage, Texts, only
from launcher.front.anthropic.history import History
from launcher.front.anthropic.tools import ToolChoice, ToolDefinition
from launcher.front.core.bodies import Body, Count, Grammar, Options
from launcher.front.core.errors import invalid
from launcher.front.core.sampled_body import SampledBody
from launcher.limits import MAX_MESSAGES, MAX_TOOLS
from shard.types import GrammarType

_FOR_ANTHROPIC = {  # on billing, caching, routing and versions
    "anthropic_beta", "anthropic_version", "betas", "billing_policy", "cache_control", "diagnostics",
    "fallback_credit_token", "fallbacks", "inference_geo", "speed", "user_profile_id", "workspace_id",
}  # fmt: skip
_FOR_HOSTED_TOOLS = {"container", "mcp_servers", "server_timeout_minutes"}  # which are left out
_HELLO: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello"}]}


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = Field(
        default=None, description="For a chat template that reads `thinking_budget`. It is no hard limit."
    )
    display: Literal["summarized", "omitted", "updates", "titles"] = Field(
        default="summarized", description="`omitted` hides the thinking. The others show all of it."
    )

    ignored = frozenset({"block_binding"})  # no block is bound to its conversation


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Effort):
    format: OutputFormat | None = None

    advice = {"task_budget": "use `max_tokens`"}


class _AllTurns(Body):
    type: Literal["all"]


class _LastTurns(Body):
    type: Literal["thinking_turns"]
    value: Count


class ClearThinking(Body):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | _LastTurns | _AllTurns = _LastTurns(type="thinking_turns", value=1)


_Edit = Annotated[
    ClearThinking, only("an edit", "clear_thinking_20251015", advice="shorten `messages` in the client")
]


class ContextManagement(Body):
    edits: Items[_Edit] = []

    @property
    def thinking_turns(self) -> int | None:
        return min(
            (edit.keep.value for edit in self.edits if isinstance(edit.keep, _LastTurns)), default=None
        )


class CountBody(SampledBody):
    """It takes all that /v1/messages does, so that one body serves for both."""

    model_config = ConfigDict(json_schema_extra={"examples": [_HELLO]})

    messages: Items[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Texts = ""
    max_tokens: Count = 0
    stop_sequences: Items[str] = Field(
        default=[], description="The reply ends just before the first of these."
    )
    tools: Items[ToolDefinition] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = Field(default=None, description="Off, if the template has a switch.")
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: dict[str, Any] = Field(
        default={}, description="More variables for the chat template."
    )

    ignored = SampledBody.ignored | _FOR_ANTHROPIC | _FOR_HOSTED_TOOLS
    neutral = {
        "resumption": ({"type": "disabled"}, {"type": "enabled"})
    }  # no reply offers a token to resume with
    advice = {
        **SampledBody.advice,
        "compaction": "shorten `messages` in the client",
        "reasoning_effort": "use `output_config.effort`",
        "response_format": "use `output_config.format`",
        "safeguards": "leave it out, and check the calls in the client",  # as Claude Code then does
        "stop": "use `stop_sequences`",
        "resumption": "send the reply so far as the last message",
    }

    @classmethod
    def respelt(cls, document: dict[str, Any]) -> dict[str, Any]:
        if "thread" in document:
            refusal = invalid("`thread` is not supported: this server keeps no state, so send all `messages`")
            # On this code the SDK's tool runner, which asks for a thread by default, goes on without one.
            refusal.details = {"error_code": "thread_unsupported_request"}
            raise refusal
        config = document.get("output_config", {})
        if "output_format" in document and isinstance(config, dict):  # its name while it was in beta
            if config.get("format") is not None:
                raise ValueError("give `output_config.format` or `output_format`, not both")
            document["output_config"] = {**config, "format": document.pop("output_format")}
        return document

    def conversation(self) -> Conversation:
        """Raises ApiError or ChatError."""
        history = History(self.system, self.messages)
        if self.output_config.format and history.chat[-1].is_open:
            raise invalid(
                "`output_config.format` binds a whole reply, so the last message cannot be the assistant's: "
                "leave out one of the two"
            )
        if (turns := self.context_management.thinking_turns) is not None:
            history.keep_thinking(turns)
        tools = [
            *(tool for tool in self.tools if tool.name not in history.defined),
            *history.defined.values(),
        ]
        if len(tools) > MAX_TOOLS:
            raise invalid(f"`tools` and `messages` must define at most {MAX_TOOLS} tools, not {len(tools)}")
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        budget = self.thinking and self.thinking.budget_tokens
        return Conversation(
            history.chat,
            history.chat[-1].is_open,
            {**({"thinking_budget": budget} if budget else {}), **self.chat_template_kwargs},
            effort=next((config.effort for config in reversed(configs) if config.effort), None),
            thinks=self.thinking is not None and self.thinking.type != "disabled",
            offer=self.tool_choice.offer(tools, history.available),
            answer=GrammarType.JSON if self.output_config.format else GrammarType.NONE,
            stops=self.stop_sequences,
            stop_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
        )


class MessagesBody(CountBody):
    """A request to Anthropic's Messages API."""

    model_config = ConfigDict(json_schema_extra={"examples": [{**_HELLO, "max_tokens": 20}]})

    max_tokens: Count = Field(description="It is lowered to the room left. 0 only computes the prompt.")

    def parameters(self) -> Options:
        options = super().parameters()
        options.max_new_tokens = max(self.max_tokens, 1)  # the shard makes no fewer
        options.may_be_cut, options.stop = True, self.stop_sequences
        if answer := self.output_config.format:
            options.grammar = Grammar(type="json", value=answer.schema_)
        return options
