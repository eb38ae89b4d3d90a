"""A model's chat templates, rendered as transformers renders them."""

import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
from loguru import logger

from launcher.chat.errors import TemplateError
from launcher.chat.messages import THOUGHT_KEYS, Message, PastToolCall
from launcher.chat.sandbox import LimitError, Sandbox, template_json
from launcher.limits import MAX_NAME_CHARACTERS, read_json
from shard.system.files import read_optional_json

Json = dict[str, Any]

# {% generation %} only marks text for training. A block that always runs keeps its white-space rules.
_TRAINING_MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_AS_A_PART = "thinking as a part of the content"  # as Mistral's templates want it

_SANDBOX = Sandbox()


class TemplateLimitError(TemplateError):
    """The chat is too large, in whatever way it is laid out."""


def _for_inference(source: str) -> str:
    return _TRAINING_MARK.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)


def parse_template(source: str) -> jinja2.nodes.Template:
    return _SANDBOX.parse(_for_inference(source))


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._template = _SANDBOX.from_string(_for_inference(source), special_tokens)
        self._special_tokens = special_tokens.keys()
        tree = parse_template(source)
        self.source = source
        self.names = {name.name for name in tree.find_all(jinja2.nodes.Name)}  # of all its variables
        self.shows_tools = "tools" in self.names
        self.shows_calls = "tool_calls" in source
        self._knows_developer = "developer" in source

    def render(
        self,
        messages: Sequence[Message],
        variables: Json,
        tools: list[Json] | None = None,
        tool_prompt: str = "",
        continues: bool | None = None,
        own_listing: bool = True,
    ) -> str:
        """By default, a chat that ends in the assistant's words is left open for the model to continue.

        The first question gets `tool_prompt`, and the tools too unless the template's `own_listing` has them.
        """
        for name in variables.keys() & self._special_tokens:
            if len(str(variables[name])) > MAX_NAME_CHARACTERS:  # the template repeats it for each message
                raise TemplateError(f"`{name}` must have at most {MAX_NAME_CHARACTERS} characters")
        turns = [self._turn(message) for message in messages]
        is_listed = own_listing and self.shows_tools
        if tools and (tool_prompt or not is_listed):
            listing = "" if is_listed else template_json(tools) + "\n"
            asking = next((turn for turn in turns if turn["role"] == "user"), turns[0])
            asking["content"] += f"\n---\n{listing}{tool_prompt}"
        end_mark = uuid.uuid4().hex
        if messages[-1].is_open if continues is None else continues:
            turns[-1]["content"] += f"{end_mark} "
        if self._reads_only_parts:
            turns = [*map(_in_parts, turns)]
        if self._thought_key == _AS_A_PART:
            turns = [*map(_with_thought_as_a_part, turns)]
        text = self._run(turns, tools if own_listing else None, variables)
        before, found, after = text.partition(end_mark)
        if found and not messages[-1].text.strip():  # with no words, a last line break is the template's own
            return before.rstrip(" ")
        return before.rstrip() if found and not after.startswith(" ") else before  # the template trims

    def render_turns(self, turns: list[Json], variables: Json) -> str:
        """Of any roles, with nothing added."""
        return self._run([*map(_in_parts, turns)] if self._reads_only_parts else turns, None, variables)

    def _run(self, turns: list[Json], tools: list[Json] | None, variables: Json) -> str:
        context = {"add_generation_prompt": True, "documents": None, **variables}
        try:
            return _SANDBOX.render(self._template, {**context, "messages": turns, "tools": tools})
        except LimitError as error:
            raise TemplateLimitError(str(error)) from None
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateError(str(error)) from None

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Some templates of models that also see images drop a message whose content is a string."""
        turn = {"role": "user", "content": uuid.uuid4().hex}

        def shows(given: Json) -> bool:
            try:
                return turn["content"] in self._run([given], None, {})
            except TemplateError:
                return False

        return not shows(turn) and shows(_in_parts(turn))

    @cached_property
    def _thought_key(self) -> str:
        """Where the template looks for an earlier turn's thinking."""
        if re.search(r"""type['"\]\s]*==\s*['"]thinking""", self.source) and "reasoning" not in self.source:
            return _AS_A_PART
        read = (key for key in THOUGHT_KEYS if re.search(rf"""(\.|\[['"]|get\(['"]){key}\b""", self.source))
        return next(read, THOUGHT_KEYS[0])

    def _turn(self, message: Message) -> Json:
        extras = {key: value for key, value in (message.model_extra or {}).items() if value is not None}
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        turn = {"role": role, "content": message.text, **extras}
        if message.thought:
            turn[self._thought_key] = message.thought
        if message.tool_calls:
            turn["tool_calls"] = [*map(call_of, message.tool_calls)]
        return turn


def _in_parts(turn: Json) -> Json:
    return {**turn, "content": [{"type": "text", "text": turn["content"]}]}


def _with_thought_as_a_part(turn: Json) -> Json:
    if _AS_A_PART not in turn:
        return turn
    parts = (turn if isinstance(turn["content"], list) else _in_parts(turn))["content"]
    return {**turn, "content": [{"type": "thinking", "thinking": turn[_AS_A_PART]}, *parts]}


def call_of(call: PastToolCall) -> Json:
    """Clients send arguments as JSON text; templates expect an object."""
    arguments: object = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments, _ = read_json(arguments.encode().strip() or b"{}")
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": {} if arguments is None else arguments},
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

    @property
    def source(self) -> str:
        return "\n".join(template.source for template in self._templates.values())

    def choose(self, with_tools: bool) -> ChatTemplate:
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise TemplateError(self._lack)
        return self._templates[name]


def _special_tokens(settings: Json) -> dict[str, str]:
    tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}
