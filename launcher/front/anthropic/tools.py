"""A request's `tools` and `tool_choice`, and which of those tools the model is offered."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from launcher.chat.demands import schema_text
from launcher.chat.errors import ToolError
from launcher.chat.messages import Items, Name, Part
from launcher.chat.tools import Tool, ToolOffer
from launcher.front.anthropic.client_tools import CLIENT_TOOLS
from launcher.front.core.bodies import Body, Count

_SEARCH = "tool_search_tool_"
_HOSTED = (_SEARCH, "advisor_", "code_execution_", "mcp_toolset", "web_fetch_", "web_search_")


class ToolDefinition(Part):
    type: Name | None = Field(default=None, description="`custom`, or one of Anthropic's own.")
    name: Name = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool | None = Field(default=None, description="Hold every call to the schema.")
    defer_loading: bool | None = Field(default=None, description="Hide it until a message names it.")
    allowed_callers: Items[Name] | None = None
    max_wait_seconds: Count | None = Field(default=None, description="Of the tool `wait`.")

    @model_validator(mode="after")
    def _check_kind(self) -> "ToolDefinition":
        if self.is_hosted:
            return self
        if self.type not in (None, "custom", *CLIENT_TOOLS):
            raise ValueError(
                f"a tool of the type `{self.type}` is not supported: "
                "leave out `type`, and describe it with `name` and `input_schema`"
            )
        if not self.name or (self.input_schema is None and self.type not in CLIENT_TOOLS):
            raise ValueError("a tool needs `name` and `input_schema`")
        return self

    @property
    def is_hosted(self) -> bool:
        """Whether Anthropic's servers would run it, or the code that calls it."""
        return (self.type or "").startswith(_HOSTED) or "direct" not in (self.allowed_callers or ["direct"])

    def tool(self) -> Tool:
        known = CLIENT_TOOLS.get(self.type or "", Tool(self.name))
        examples = [f"Example input: {schema_text(each)}" for each in self.input_examples or ()]
        limit = self.max_wait_seconds and f"It waits at most {self.max_wait_seconds} seconds."
        description = "\n".join(
            filter(None, [self.description or known.description, limit or None, *examples])
        )
        return Tool(self.name, description, self.input_schema or known.parameters, bool(self.strict))


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _check_name(self) -> "ToolChoice":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("give `name` with the type `tool`, and with no other")
        return self

    def offer(self, tools: Sequence[ToolDefinition], available: Mapping[str, bool]) -> ToolOffer | None:
        """`available` has the tools that the messages have brought in or withdrawn. Raises ToolError."""
        # With a hosted search left out, nothing could bring in a deferred tool.
        defers = not any((tool.type or "").startswith(_SEARCH) for tool in tools)
        offered = [
            tool.tool()
            for tool in tools
            if not tool.is_hosted
            and available.get(tool.name, not (defers and tool.defer_loading) or tool.name == self.name)
        ]
        is_forced = self.type in ("any", "tool")
        if is_forced and not any(self.name in (None, tool.name) for tool in offered):
            for tool in tools:
                if tool.is_hosted and self.name in (None, tool.name):
                    raise ToolError(
                        f"`tool_choice` demands `{tool.name or tool.type}`, a hosted tool that this server "
                        "cannot run: use the type `auto`, or a tool that the client runs"
                    )
            if any(self.name in (None, tool.name) for tool in tools):
                raise ToolError(
                    "`tool_choice` demands a call, but each tool that it allows is deferred or withdrawn: "
                    "offer one with no `defer_loading` or `tool_removal`"
                )
        several = None if self.disable_parallel_tool_use is None else not self.disable_parallel_tool_use
        only = None if self.name is None else [self.name]
        return ToolOffer.of(offered, "required" if is_forced else self.type, only, several)
