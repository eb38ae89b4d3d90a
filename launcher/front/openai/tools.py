"""Tool calls: a grammar that allows only valid calls, and a reader for what the model then writes.

A call is written as {"name": NAME, "parameters": {...}}, and declining to call as {"name": "no_tool"}.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from launcher.front.core.bodies import Grammar
from launcher.front.core.errors import tool_error
from launcher.front.openai.bodies import ChatBody, Function

NO_TOOL = "no_tool"

_HOW_TO_CALL = (
    'Call the function that best serves this request. Reply only with {"name": ..., "parameters": {...}}.'
)
_HOW_TO_DECLINE = f' If you can answer without a function, reply {{"name": "{NO_TOOL}"}}.'
_NAME = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")')


@dataclass(frozen=True)
class ToolOffer:
    functions: list[Function]
    optional: bool  # the model may decline

    @classmethod
    def of(cls, body: ChatBody) -> "ToolOffer | None":
        choice = body.tool_choice
        if choice == "none" or (choice == "auto" and not body.tools):
            return None
        if body.response_format and body.response_format.type != "text":
            raise tool_error("Grammar and tools are mutually exclusive")
        functions = [tool.function for tool in body.tools]
        names = {function.name for function in functions}
        if len(names) < len(functions) or NO_TOOL in names:
            raise tool_error(f"each tool needs a name of its own, other than `{NO_TOOL}`")
        if choice in ("auto", "required"):
            if not functions:
                raise tool_error("`tool_choice` is `required`, but there are no `tools`")
            return cls(functions, optional=choice == "auto")
        name = choice if isinstance(choice, str) else choice.function.name
        if name not in names:
            raise tool_error(f"Tool with name {name} not found")
        return cls([function for function in functions if function.name == name], optional=False)

    def instruction(self) -> str:
        return _HOW_TO_CALL + (_HOW_TO_DECLINE if self.optional else "")

    def listing(self) -> list[dict[str, Any]]:
        """The tools as chat templates expect them."""
        return [
            {
                "type": "function",
                "function": {
                    "name": function.name,
                    "description": function.description or "",
                    "parameters": function.parameters or {"type": "object", "properties": {}},
                },
            }
            for function in self.functions
        ]

    def grammar(self) -> Grammar:
        calls, definitions = [], {}
        for index, function in enumerate(self.functions):
            home = f"#/$defs/tool{index}"
            definitions[f"tool{index}"] = _moved(_arguments_schema(function), home)
            calls.append(_exactly(name={"const": function.name}, parameters={"$ref": home}))
        if self.optional:
            calls.append(_exactly(name={"const": NO_TOOL}))
        return Grammar(type="json", value={"anyOf": calls, "$defs": definitions})


def _exactly(**properties: object) -> dict[str, object]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _arguments_schema(function: Function) -> dict[str, Any]:
    # The shard keeps an object that lists its properties to those, so the model invents no arguments.
    schema = {"type": "object", "properties": {}, **(function.parameters or {})}
    if schema["type"] != "object":
        raise tool_error(f"the `parameters` of {function.name} must be a schema of type `object`")
    return {key: value for key, value in schema.items() if key not in ("$id", "$schema")}


def _moved(schema: object, home: str) -> object:
    """The schema with its references to itself pointing below `home`."""
    if isinstance(schema, list):
        return [_moved(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    target = schema.get("$ref")
    if isinstance(target, str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = home + target[1:]
    return moved


class CallReader:
    """Picks the name and the arguments out of a call as it is written, wherever its tokens are cut."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.complete = False
        self._opening = ""
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def add(self, text: str) -> str:
        """The part of this text that belongs to the arguments."""
        if self.name is None:
            self._opening += text
            if not (match := _NAME.match(self._opening)):
                return ""
            self.name = json.loads(match[1])
            text = self._opening[match.end() :]
        return "".join(filter(self._is_in_arguments, text))

    def _is_in_arguments(self, character: str) -> bool:
        if self.complete or (self._depth == 0 and character != "{"):
            return False
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character in "{}":
            self._depth += 1 if character == "{" else -1
            self.complete = self._depth == 0
        return True
