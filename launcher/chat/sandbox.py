"""Jinja as transformers sets it up for chat templates, with a bound on a rendering's work and size."""

import json
import threading
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from launcher.limits import MAX_TEMPLATE_STEPS
from shard.types import MAX_PROMPT_CHARACTERS

_TOO_LONG = f"the chat's prompt must have at most {MAX_PROMPT_CHARACTERS} characters"


class LimitError(jinja2.TemplateError):
    pass


def template_json(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Sandbox(ImmutableSandboxedEnvironment):
    """The template is the model's, but a client chooses how often its loops run and what they repeat."""

    intercepted_binops = frozenset({"+"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = template_json
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._rendering = threading.local()

    def render(self, template: jinja2.Template, variables: Mapping[str, object]) -> str:
        self._rendering.steps = 0
        pieces, length = [], 0
        for piece in template.generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_PROMPT_CHARACTERS:
                raise LimitError(_TOO_LONG)
        return "".join(pieces)

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._step()
        return super().getitem(obj, argument)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        """Some templates add the prompt up in a variable, and write it only at their end."""
        total = super().call_binop(context, operator, left, right)
        if isinstance(total, str) and len(total) > MAX_PROMPT_CHARACTERS:
            raise LimitError(_TOO_LONG)
        return total

    def _step(self) -> None:
        # Jinja also calls this while it compiles, outside any rendering.
        steps = self._rendering.steps = vars(self._rendering).get("steps", 0) + 1
        if steps > MAX_TEMPLATE_STEPS:
            raise LimitError(
                f"the chat takes more than {MAX_TEMPLATE_STEPS} steps to render: send fewer messages or tools"
            )
