"""A request's `tools` and `tool_choice`, and which of those tools the model is offered."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from launcher.chat.demands import schema_text
from launcher.chat.errors import ToolError
from launcher.chat.messages import Items, Name, Part
from launcher.chat.templates import Json
from launcher.chat.tools import Tool, ToolOffer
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


def _field(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _file_commands(*more: str, **fields: Json) -> Json:
    return {
        "type": "object",
        "properties": {
            "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *more]},
            "path": _field("string", "The file or folder"),
            "view_range": {**_field("array", "view: the first and last line"), "items": {"type": "integer"}},
            "file_text": _field("string", "create: the whole text"),
            "old_str": _field("string", "str_replace: a text that occurs exactly once"),
            "new_str": _field("string", "str_replace: what takes its place"),
            "insert_line": _field("integer", "insert: the line after which to insert, or 0 for the start"),
            "insert_text": _field("string", "insert: the new lines"),
            **fields,
        },
        "required": ["command"] if "rename" in more else ["command", "path"],
    }


# The tools that Anthropic defines and a client runs. Claude knows them by heart, but other models do not.
_BASH = Tool(
    "bash",
    "Runs a command in a bash shell, which keeps its state between calls.",
    {
        "type": "object",
        "properties": {
            "command": _field("string", "The command to run"),
            "restart": _field("boolean", "Start a new shell instead"),
        },
    },
)
_EDITOR = Tool("str_replace_based_edit_tool", "Views, creates and edits text files.", _file_commands())
_MEMORY = Tool(
    "memory",
    "Keeps notes between conversations, as files under /memories. View that folder before you start a task.",
    _file_commands(
        "delete",
        "rename",
        old_path=_field("string", "rename: the present path"),
        new_path=_field("string", "rename: the new path"),
    ),
)
_WAIT = Tool(
    "wait",
    "Waits for the result of a call that is still running. Use it when you have nothing else to do.",
    {"type": "object", "properties": {"timeout_seconds": _field("integer", "The longest to wait")}},
)

CLIENT_TOOLS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20250728": _EDITOR,  # older editors take other arguments
    "memory_20250818": _MEMORY,
    "wait_20261101": _WAIT,
}
