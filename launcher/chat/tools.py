"""The tools that a conversation offers, and what the model may do with them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from launcher.chat.call_format import CallFormat
from launcher.chat.errors import ToolError
from launcher.chat.formats import PLAIN
from launcher.chat.sandbox import template_json
from launcher.chat.templates import Json

NO_TOOL = "no_tool"  # reserved, as in TGI

_FORM = '{"name": ..., "parameters": {...}}'
_MUST_CALL = "Call the function that best serves this request. Reply only with {}."
_MAY_CALL = "To call one of these functions, reply only with {}."
_SEVERAL = " To make several calls, reply with a JSON list of them."
_MAY_ANSWER = " If you need no function, or already have its result, give your answer instead."


class Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: Json | None = None  # a JSON schema
    strict: bool = False

    @property
    def schema(self) -> Json:
        return {"type": "object", **(self.parameters or {"properties": {}})}


def _tidied(schema: Any) -> Any:
    """Templates expect each object to have properties, and join a default to other text."""
    if isinstance(schema, list):
        return [*map(_tidied, schema)]
    if not isinstance(schema, dict):
        return schema
    tidy = {
        # A property may be called `default`.
        key: {name: _tidied(each) for name, each in value.items()}
        if key == "properties" and isinstance(value, dict)
        else _tidied(value)
        for key, value in schema.items()
    }
    if not isinstance(schema.get("default", ""), str):
        tidy["default"] = template_json(schema["default"])
    return {"properties": {}, **tidy} if schema.get("type") == "object" else tidy


@dataclass(frozen=True)
class ToolOffer:
    tools: Sequence[Tool]
    is_optional: bool = True  # the model may answer instead
    allows_several: bool = True  # calls in one reply
    asks_for_several: bool = False  # the client said so, and did not leave it to the default

    @classmethod
    def of(
        cls,
        tools: Sequence[Tool],
        choice: str = "auto",
        only: Collection[str] | None = None,
        several: bool | None = None,
    ) -> "ToolOffer | None":
        """`choice` is auto, required or none. `only` names the tools that may be called."""
        if choice == "none":
            return None
        names = {tool.name for tool in tools}
        if len(names) < len(tools) or NO_TOOL in names:
            raise ToolError(f"each tool needs a name of its own, other than `{NO_TOOL}`")
        for name in only or ():
            if name not in names:
                raise ToolError(f"Tool with name {name} not found")
        tools = tools if only is None else [tool for tool in tools if tool.name in only]
        if not tools and choice == "required":
            raise ToolError("`tool_choice` demands a call, but there are no `tools`")
        for tool in tools:
            if tool.schema["type"] != "object":
                raise ToolError(f"the `parameters` of {tool.name} must be a schema of type `object`")
        return cls(tools, choice == "auto", several is not False, bool(several)) if tools else None

    def instruction(self, calls: CallFormat, is_binding: bool) -> str:
        """For a model whose template does not say how to call."""
        form, several = calls.write([("NAME", {"ARGUMENT": "VALUE"})]), ""
        if calls is PLAIN:
            # Told of a list that it was not trained on, a weak model may never end it.
            form, several = _FORM, _SEVERAL * (self.asks_for_several if is_binding else self.allows_several)
        if self.is_optional:
            return _MAY_CALL.format(form) + several + _MAY_ANSWER
        return _MUST_CALL.format(form) + several

    def listing(self, tidies: bool = False) -> list[Json]:
        """The tools as chat templates expect them."""
        return [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": _tidied(tool.schema) if tidies else tool.parameters or tool.schema,
                },
            }
            for tool in self.tools
        ]
