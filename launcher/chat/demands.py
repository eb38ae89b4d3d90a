"""What each tool's arguments are held to: by the grammar as they are written, or by a check afterwards."""

import json
import re
import threading
from collections.abc import Iterator
from functools import cached_property, partial

import regex

from launcher.chat.errors import AnswerError, ToolError
from launcher.chat.templates import Json
from launcher.chat.tools import Tool, ToolOffer
from shard.grammar.dialects import simplify
from shard.grammar.formats import FORMATS
from shard.grammar.kinds import Kinds, argument_kinds
from shard.grammar.loosening import loosen_each
from shard.grammar.worker import OverLimitError, Worker, WorkerError
from shard.types import MAX_GRAMMAR_CHARACTERS

ANY_OBJECT = {"type": "object"}

_CHECK_SECONDS = 2.0  # of CPU
_CHECKER, _CHECKING = Worker(), threading.Lock()


class Demand:
    def __init__(self, tool: Tool, enforced: Json | None, is_loosened: bool = False) -> None:
        self.tool = tool
        self.enforced = enforced  # None: any object will do
        self.is_loosened = is_loosened  # the grammar lacks some of the tool's rules

    @cached_property
    def kinds(self) -> Kinds:
        return argument_kinds(self.tool.schema if self.enforced is None else self.enforced)

    def fault(self, arguments: str) -> str:
        """Why these do not fit the tool's schema, if they do not. It waits for another process."""
        try:
            with _CHECKING:  # a schema's patterns and references can take any time
                return _CHECKER.run(partial(_fault, json.dumps(self.tool.schema), arguments), _CHECK_SECONDS)
        except (OverLimitError, WorkerError) as error:
            raise AnswerError(
                f"the call of {self.tool.name} could not be checked against its schema: {error}"
            ) from None


def demands_of(offer: ToolOffer) -> dict[str, Demand]:
    """A tool that the model may leave uncalled, and that is not strict, gets what the model writes."""
    bound = [tool for tool in offer.tools if tool.strict or not offer.is_optional]
    if (size := sum(len(schema_text(tool.schema)) for tool in bound)) > MAX_GRAMMAR_CHARACTERS:
        raise ToolError(
            f"the schemas to enforce must have at most {MAX_GRAMMAR_CHARACTERS} characters, not {size}"
        )
    demands = {tool.name: Demand(tool, tool.schema if tool.strict else None) for tool in offer.tools}
    lenient = [tool for tool in bound if not tool.strict]
    try:
        for tool, loose in zip(lenient, loosen_each([tool.schema for tool in lenient]), strict=True):
            demands[tool.name] = Demand(tool, loose, is_loosened=loose != simplify(tool.schema))
    except ValueError as error:
        raise ToolError(f"the `parameters` of a tool cannot be used: {error}") from None
    return demands


def schema_text(schema: object) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _fault(schema_json: str, arguments: str) -> str:
    import jsonschema  # only the worker needs these
    import referencing

    def check_pattern(_: object, pattern: str, value: object, __: object) -> Iterator[Exception]:
        if isinstance(value, str) and not regex.search(_as_in_python(pattern), value):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")

    formats = jsonschema.FormatChecker(())
    for name in FORMATS:
        formats.checks(name)(partial(_has_format, name))
    try:
        schema = simplify(json.loads(schema_json))
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind = jsonschema.validators.extend(kind, {"pattern": check_pattern})
        validator = kind(schema, format_checker=formats, registry=referencing.Registry())  # fetches nothing
        error = jsonschema.exceptions.best_match(validator.iter_errors(json.loads(arguments)))
    except Exception as cause:  # a client's schema can break the validator in any way
        return f"its schema cannot be checked: {cause!s:.200}"
    return f"at {error.json_path:.200}, {error.message:.200}" if error else ""


def _as_in_python(pattern: str) -> str:
    """Of what grammars take beyond `re`, the `regex` package lacks only code points in braces."""
    return re.sub(
        r"\\(?:[xu]\{([0-9a-fA-F]{1,6})\}|.)",
        lambda each: rf"\U{each[1]:0>8}" if each[1] else each[0],
        pattern,
    )


def _has_format(name: str, value: object) -> bool:
    return not isinstance(value, str) or all(re.fullmatch(each, value, re.ASCII) for each in FORMATS[name])
