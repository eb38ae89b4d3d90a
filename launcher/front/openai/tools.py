"""The tools that a chat offers, a grammar that allows only valid calls, and a reader for one call."""

import json
import re
from dataclasses import dataclass
from typing import Any

from launcher.front.core.bodies import Grammar
from launcher.front.core.chat_prompts import PLAIN_CALLS, CallFormat
from launcher.front.core.errors import tool_error
from launcher.front.core.validation import grammar_text, schema_of
from launcher.front.openai.bodies import ChatBody, Function
from shard.grammar.dialects import Schema, rewrite
from shard.grammar.loosening import loosen
from shard.types import Embedding

NO_TOOL = "no_tool"  # reserved, as in TGI

_FORM = '{"name": ..., "parameters": {...}}'
_MUST_CALL = f"Call the function that best serves this request. Reply only with {_FORM}."
_MAY_CALL = f"To call one of these functions, reply only with {_FORM}."
_SEVERAL = " To make several calls, reply with a JSON list of them."
_MAY_ANSWER = " If you need no function, or already have its result, give your answer instead."
_NAME = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")')
_OPENING_KEYWORDS = {"properties", "additionalProperties", "$ref", "allOf", "anyOf", "oneOf"}


def squeezed(text: str) -> str:
    return "".join(text.split())


def call_starts(name: str) -> tuple[str, str]:
    """How a call of this tool begins. Llama 3 sometimes writes the second form."""
    named = f'"name": {json.dumps(name, ensure_ascii=False)}'
    return "{" + named, '{"type": "function", ' + named


@dataclass(frozen=True)
class ToolOffer:
    functions: list[Function]
    optional: bool  # the model may answer instead
    several: bool = False  # one reply may hold several calls
    answer_format: Grammar | None = None
    asks_for_several: bool = False  # the client said so, and did not leave it to the default

    @classmethod
    def of(cls, body: ChatBody) -> "ToolOffer | None":
        choice = body.tool_choice
        if choice == "none" or (choice == "auto" and not body.tools):
            return None
        answer_format = (
            body.response_format if body.response_format and body.response_format.type != "text" else None
        )
        if answer_format and answer_format.type == "regex":
            raise tool_error("Grammar and tools are mutually exclusive")
        functions = [tool.function for tool in body.tools]
        names = {function.name for function in functions}
        if len(set(map(squeezed, names))) < len(functions) or NO_TOOL in names:
            raise tool_error(f"each tool needs a name of its own, other than `{NO_TOOL}`")
        if choice in ("auto", "required"):
            if not functions:
                raise tool_error("`tool_choice` is `required`, but there are no `tools`")
            is_auto = choice == "auto"
            several = body.parallel_tool_calls
            is_asked = several and "parallel_tool_calls" in body.model_fields_set
            return cls(functions, is_auto, several, answer_format if is_auto else None, is_asked)
        name = choice if isinstance(choice, str) else choice.function.name
        if name not in names:
            raise tool_error(f"Tool with name {name} not found")
        return cls([function for function in functions if function.name == name], optional=False)

    @property
    def is_binding(self) -> bool:
        """Whether the grammar holds the whole reply, which leaves no room for free words."""
        return not self.optional or self.answer_format is not None

    @property
    def _takes_a_list(self) -> bool:
        """Forced into a list that it was not trained on, a weak model may never end it."""
        return self.asks_for_several if self.is_binding else self.several

    def instruction(self) -> str:
        several = _SEVERAL if self._takes_a_list else ""
        return _MAY_CALL + several + _MAY_ANSWER if self.optional else _MUST_CALL + several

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

    def embedding(self, calls: CallFormat) -> Embedding:
        """Lets the model write its calls in its own format, with the grammar holding each."""
        cues = tuple(start for function in self.functions for start in call_starts(function.name))
        openings = tuple(dict.fromkeys(filter(None, [calls.opening, calls.opening.strip()])))
        return Embedding(cues, openings, waits=not self.is_binding, repeats=self.several)

    def grammar(self, calls: CallFormat = PLAIN_CALLS) -> Grammar:
        """A call, a list of calls, or an answer in the client's format."""
        # The shard's refusal of a schema gives the place of the fault, which thus names the tool.
        homes = {
            f"tool{index}_{re.sub('[^A-Za-z0-9_]', '_', function.name[:64])}": function
            for index, function in enumerate(self.functions)
        }
        definitions = {home: _moved(_arguments_schema(function), home) for home, function in homes.items()}
        grammar_text(definitions)  # refuses an oversized one before the work of loosening
        definitions |= _loosened({home: definitions[home] for home in homes if not homes[home].strict})
        definitions["call"] = {"anyOf": [self._call(each.name, home, calls) for home, each in homes.items()]}
        replies = [_reference("call")]
        if self._takes_a_list or calls.in_list:
            most = {} if self.several else {"maxItems": 1}
            replies.append({"type": "array", "items": _reference("call"), "minItems": 1, **most})
        if self.answer_format:
            definitions["response_format"] = _moved(schema_of(self.answer_format), "response_format")
            replies.append(_reference("response_format"))
        return Grammar(type="json", value={"anyOf": replies, "$defs": definitions})

    def _call(self, name: str, home: str, calls: CallFormat) -> Schema:
        properties = {"name": {"const": name}, calls.key: _reference(home)}
        required = [*properties]
        if calls.has_id:
            properties["id"] = {"type": "string", "pattern": "^[A-Za-z0-9]{9}$"}
        if not self.is_binding or (calls.is_native and not calls.opening):
            properties = {"type": {"const": "function"}, **properties}
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }


def _reference(home: str) -> Schema:
    return {"$ref": f"#/$defs/{home}"}


def _arguments_schema(function: Function) -> Schema:
    # The shard keeps an object that lists its properties to those, so the model invents no arguments.
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise tool_error(f"the `parameters` of {function.name} must be a schema of type `object`")
    return {**schema, "additionalProperties": True} if _OPENING_KEYWORDS.isdisjoint(schema) else schema


def _moved(schema: Schema, home: str) -> Any:
    """The schema with its references to itself pointing to its place among the definitions."""

    def repointed(part: Schema) -> Schema:
        target = part.get("$ref")
        is_local = isinstance(target, str) and (target == "#" or target.startswith("#/"))
        return {**part, **_reference(home + str(target)[1:])} if is_local else part

    return rewrite({key: value for key, value in schema.items() if key not in ("$id", "$schema")}, repointed)


def _loosened(definitions: Schema) -> Schema:
    """All in one call, so that they share its allowance of time."""
    if not definitions:
        return {}
    try:
        loose: Schema = loosen({"anyOf": [*map(_reference, definitions)], "$defs": definitions})["$defs"]
    except ValueError as error:
        raise tool_error(f"the `parameters` of a tool cannot be used: {error}") from None
    return loose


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
