"""A model's chat templates, rendered as transformers renders them."""

import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from loguru import logger

from launcher.front.core.errors import template_error
from launcher.front.core.json_reader import read_json
from launcher.front.core.limits import MAX_NAME_CHARACTERS
from launcher.front.core.messages import Message, PastToolCall
from launcher.front.core.template_sandbox import Sandbox, template_json
from shard.files import read_optional_json

Json = dict[str, Any]

# {% generation %} only marks text for training. A block that always runs keeps its white-space rules.
_TRAINING_MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


_SANDBOX = Sandbox()


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        source = _TRAINING_MARK.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        self._template = _SANDBOX.from_string(source, special_tokens)
        self._special_tokens = special_tokens.keys()
        tree = _SANDBOX.parse(source)
        self._shows_tools = any(name.name == "tools" for name in tree.find_all(jinja2.nodes.Name))
        self._shows_calls = "tool_calls" in source
        self._knows_developer = "developer" in source

    def render(
        self,
        messages: Sequence[Message],
        variables: Json,
        tools: list[Json] | None = None,
        tool_prompt: str = "",
    ) -> str:
        """A chat that ends in the assistant's words is left open, for the model to continue them."""
        for name in variables.keys() & self._special_tokens:
            if len(str(variables[name])) > MAX_NAME_CHARACTERS:  # the template repeats it for each message
                raise template_error(f"`{name}` must have at most {MAX_NAME_CHARACTERS} characters")
        turns = [self._turn(message) for message in messages]
        end_mark = uuid.uuid4().hex
        if tools:
            listing = "" if self._shows_tools else template_json(tools) + "\n"
            asking = next((turn for turn in reversed(turns) if turn["role"] != "assistant"), turns[-1])
            asking["content"] += f"\n---\n{listing}{tool_prompt}"
        elif messages[-1].is_open:
            turns[-1]["content"] += end_mark
        context = {"add_generation_prompt": True, "documents": None, **variables}
        try:
            text = _SANDBOX.render(self._template, {**context, "messages": turns, "tools": tools})
        except Exception as error:  # a template is a program, and may fail in any way
            raise template_error(str(error)) from None
        before, found, _ = text.partition(end_mark)
        if not found:
            return text
        # With no words to continue, a line break at the end is the template's own.
        return before.rstrip(None if messages[-1].text.strip() else " ")

    def _turn(self, message: Message) -> Json:
        extras = {key: value for key, value in (message.model_extra or {}).items() if value is not None}
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        turn = {"role": role, "content": message.text, **extras}
        calls = [_call(call) for call in message.tool_calls or ()]
        if calls and self._shows_calls:
            turn["tool_calls"] = calls
        elif calls:
            functions = [call["function"] for call in calls]
            lines = [
                template_json({"name": each["name"], "parameters": each["arguments"]}) for each in functions
            ]
            turn["content"] = "\n".join(filter(None, [message.text, *lines]))
        return turn


def _call(call: PastToolCall) -> Json:
    """Clients send arguments as JSON text; templates expect an object."""
    arguments: object = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments, _ = read_json(arguments.encode())
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


class ChatTemplates:
    """A model has none, one, or several by name. A broken one costs the model only its chat routes."""

    def __init__(self, settings: Json) -> None:
        declared = settings.get("chat_template") or []
        if isinstance(declared, str):
            declared = {"default": declared}
        elif isinstance(declared, list):
            declared = {entry["name"]: entry["template"] for entry in declared}
        self._templates: dict[str, ChatTemplate] = {}
        self._lack = "template not found: this model has no default chat template, so use /v1/completions"
        for name in declared.keys() & {"default", "tool_use"}:
            try:
                self._templates[name] = ChatTemplate(declared[name], _special_tokens(settings))
            except jinja2.TemplateSyntaxError as error:
                self._note_broken(name, f"is broken at line {error.lineno}: {error}")
            except (RecursionError, SyntaxError):  # Python's own limits on the code that Jinja writes
                self._note_broken(name, "is nested too deeply")

    def _note_broken(self, name: str, fault: str) -> None:
        self._lack = f"the model's {name} chat template {fault}"
        logger.warning(f"Chat requests may fail: {self._lack}")

    @classmethod
    def load(cls, folder: Path) -> "ChatTemplates":
        older = read_optional_json(folder / "special_tokens_map.json")
        return cls({**older, **read_optional_json(folder / "tokenizer_config.json")})

    def choose(self, with_tools: bool) -> ChatTemplate:
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise template_error(self._lack)
        return self._templates[name]


def _special_tokens(settings: Json) -> dict[str, str]:
    tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}
