"""The kinds of tool that a request may list. The model sees each one that the client runs as a function."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from launcher.chat.errors import ToolError
from launcher.chat.messages import Items, Name, Part
from launcher.chat.templates import Json
from launcher.chat.tools import Tool
from launcher.front.core.bodies import Body
from launcher.front.openai.bodies import Function, FunctionName
from launcher.front.openai.responses.rust_patterns import schema_pattern
from launcher.limits import MAX_TOOLS

_HOSTED = (
    "clock", "code_interpreter", "file_search", "image_generation", "mcp", "programmatic_tool_calling",
    "web_search",
)  # fmt: skip

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_COUNT = {"type": "integer", "minimum": 0, "maximum": 2**31 - 1}


def _object(required: Json, **optional: Json) -> Json:
    properties = {**required, **optional}
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


def _about(schema: Json, description: str) -> Json:
    return {**schema, "description": description}


class ClientTool(Part):
    """Where the function's schema is ours it is strict, since the API's item has room for nothing else."""

    type: str
    defer_loading: bool | None = Field(default=None, description="Shown once a `tool_search` has found it.")
    allowed_callers: Items[Name] | None = None

    @property
    def own_name(self) -> str:
        return self.type

    @property
    def is_direct(self) -> bool:
        """Or else only a program that runs on the server may call it."""
        return self.allowed_callers is None or "direct" in self.allowed_callers

    def as_function(self) -> Tool:
        raise NotImplementedError


class FunctionTool(Function, ClientTool):
    type: Literal["function"]

    @property
    def own_name(self) -> str:
        return self.name

    def as_function(self) -> Tool:
        return Tool(self.name, self.description or "", self.parameters, bool(self.strict))


class FreeText(Body):
    type: Literal["text"]


class InputGrammar(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(FunctionName, ClientTool):
    type: Literal["custom"]
    description: str | None = None
    format: Annotated[FreeText | InputGrammar, Discriminator("type")] | None = None

    @property
    def own_name(self) -> str:
        return self.name

    @property
    def regex(self) -> str | None:
        grammar = self.format
        return grammar.definition if isinstance(grammar, InputGrammar) and grammar.syntax == "regex" else None

    def as_function(self) -> Tool:
        """Raises ToolError."""
        text = _about(_TEXT, "The whole input. The tool gets just this text, with no JSON around it.")
        description = self.description or ""
        if self.regex is not None:
            try:
                text["pattern"] = schema_pattern(self.regex)
            except ValueError as error:
                raise ToolError(f"in the `regex` of the tool {self.name}, {error}") from None
        elif isinstance(
            self.format, InputGrammar
        ):  # a grammar cannot hold a string that is escaped inside another
            description += f"\n\n`input` must fit this Lark grammar:\n{self.format.definition}"
        return Tool(self.name, description.strip(), _object({"input": text}), strict=True)


class LocalShellTool(ClientTool):
    type: Literal["local_shell"]

    def as_function(self) -> Tool:
        schema = _object(
            {"command": _about(_TEXTS, "The program, and then each of its arguments.")},
            env=_about({"type": "object", "additionalProperties": _TEXT}, "More environment variables."),
            timeout_ms=_COUNT,
            user=_TEXT,
            working_directory=_TEXT,
        )
        return Tool(self.type, "Runs one program on the user's machine.", schema, strict=True)


class Skill(Part):
    name: str
    description: str
    path: str


class Environment(Part):
    skills: Items[Skill] | None = None


class ShellTool(ClientTool):
    type: Literal["shell"]
    environment: Environment | None = None

    def as_function(self) -> Tool:
        lines = ["Runs shell commands on the user's machine, one after another."]
        if self.environment and (skills := self.environment.skills):
            lines.append("Before you use one of these skills, read the SKILL.md in its folder:")
            lines += [f"- {skill.name} ({skill.path}): {skill.description}" for skill in skills]
        schema = _object({"commands": _TEXTS}, timeout_ms=_COUNT, max_output_length=_COUNT)
        return Tool(self.type, "\n".join(lines), schema, strict=True)


class ApplyPatchTool(ClientTool):
    type: Literal["apply_patch"]

    def as_function(self) -> Tool:
        diff = (
            "To create a file, each of its lines after a +. To update one, hunks: a line @@, and then lines "
            "that start with a space (kept), - (removed) or + (added). To delete one, leave this out."
        )
        operations = {**_TEXT, "enum": ["create_file", "update_file", "delete_file"]}
        schema = _object({"type": operations, "path": _TEXT}, diff=_about(_TEXT, diff))
        return Tool(self.type, "Creates, updates or deletes one file.", schema, strict=True)


class SearchTool(ClientTool):
    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def as_function(self) -> Tool:
        description = self.description or "Finds more tools, which you can then call."
        return Tool(self.type, description, self.parameters or _object({"query": _TEXT}))


class Namespace(FunctionName):
    type: Literal["namespace"]
    description: str | None = None
    tools: Items[Annotated[FunctionTool | CustomTool, Discriminator("type")]] = Field(max_length=MAX_TOOLS)


class HostedTool(Part):
    """One that OpenAI's servers would run."""

    type: Name


def is_hosted(kind: str) -> bool:
    return kind in _HOSTED or kind.startswith("web_search_")  # its previews and dated versions


def _kind(tool: object) -> str:
    if not isinstance(tool, dict):
        return "function"  # whose shape has the right complaint
    kind, place = str(tool.get("type", "function")), tool.get("environment")
    is_remote = kind == "shell" and isinstance(place, dict) and place.get("type", "local") != "local"
    is_ours_to_search = kind == "tool_search" and tool.get("execution") in (None, "server")
    return "hosted" if is_hosted(kind) or is_remote or is_ours_to_search else kind


def _refuse_others(tool: object) -> object:
    known = ("function", "custom", "namespace", "local_shell", "shell", "apply_patch", "tool_search")
    kind = str(tool.get("type", "function")) if isinstance(tool, dict) else "function"
    if kind not in known and not is_hosted(kind):
        raise ValueError(f"a `{kind[:100]}` tool is not supported: use one of {', '.join(known)}")
    return tool


ListedTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[LocalShellTool, Tag("local_shell")]
    | Annotated[ShellTool, Tag("shell")]
    | Annotated[ApplyPatchTool, Tag("apply_patch")]
    | Annotated[SearchTool, Tag("tool_search")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind),
    BeforeValidator(_refuse_others),
]
ListedTools = Annotated[Items[ListedTool], Field(max_length=MAX_TOOLS)]
