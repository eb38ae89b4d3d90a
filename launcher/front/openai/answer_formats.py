"""The ways in which OpenAI's and vLLM's clients say what form an answer must have."""
# ruff: noqa: RUF012 (these are pydantic models, which ruff cannot see from here)

from typing import Any

from pydantic import Field, model_validator

from launcher.chat.messages import Items
from launcher.front.core.bodies import Body, Grammar
from shard.types import GrammarType

_GUIDED = "guided_"  # vLLM's older keys are those of `structured_outputs` with this before them
_GUIDED_KEYS = ("json", "regex", "choice", "grammar", "whitespace_pattern")
_OPERATORS = {ord(sign): "\\" + sign for sign in r"\.+*?()|[]{}^$"}


class ResponseFormat(Grammar):
    """The schema may also be given as `schema`."""

    @model_validator(mode="before")
    @classmethod
    def _read_schema_as_value(cls, given: object) -> object:
        if not isinstance(given, dict) or given.get("schema") is None:
            return given
        if given.get("value") is not None or given.get("json_schema") is not None:
            raise ValueError("the schema is given twice: keep one")
        rest = {
            key: value
            for key, value in given.items()
            if key not in ("schema", "name", "strict", "description")
        }
        return {
            **rest,
            "value": {"schema": given["schema"]} if given.get("type") == "json_schema" else given["schema"],
        }


class _ContextFree(Grammar):
    @property
    def kind(self) -> GrammarType:
        return GrammarType.CONTEXT_FREE


class StructuredOutputs(Body):
    """One of these. Each may also stand in the body itself, as `guided_json` and so on."""

    schema_: str | dict[str, Any] | None = Field(default=None, alias="json", description="A JSON schema.")
    json_object: bool = False
    regex: str | None = Field(default=None, min_length=1)
    choice: Items[str] | None = Field(default=None, min_length=1)
    grammar: str | None = Field(default=None, min_length=1, description="In GBNF or Lark.")

    ignored = frozenset({"disable_fallback"})
    neutral = {"disable_additional_properties": (False,), "disable_any_whitespace": (False,)}
    advice = {
        "disable_additional_properties": "put `additionalProperties: false` in the schema",
        "structural_tag": "use `tools`, or `grammar`",
    }

    @model_validator(mode="after")
    def _require_one(self) -> "StructuredOutputs":
        if len(self.grammars()) > 1:
            raise ValueError("give only one of `json`, `json_object`, `regex`, `choice` and `grammar`")
        return self

    def grammars(self) -> list[Grammar]:
        """The one, or none."""
        choice = self.choice and f"(?:{'|'.join(each.translate(_OPERATORS) for each in self.choice)})"
        return [
            *[Grammar(type="json", value=self.schema_)] * (self.schema_ is not None),
            *[Grammar(type="json_object")] * self.json_object,
            *(Grammar(type="regex", value=pattern) for pattern in (self.regex, choice) if pattern),
            *[_ContextFree(type="regex", value=self.grammar)] * bool(self.grammar),
        ]


class AnswerFormats(Body):
    """For a body to inherit."""

    structured_outputs: StructuredOutputs = StructuredOutputs()

    @classmethod
    def respelt(cls, document: dict[str, Any]) -> dict[str, Any]:
        guided = {key: document.pop(_GUIDED + key) for key in _GUIDED_KEYS if _GUIDED + key in document}
        document.pop("guided_decoding_backend", None)  # any enforces the same
        if guided and document.get("structured_outputs"):
            raise ValueError(f"give `structured_outputs` or `{_GUIDED}{next(iter(guided))}`, not both")
        return {**document, "structured_outputs": guided} if guided else document

    def grammar_beside(self, own: Grammar | None) -> Grammar | None:
        """`own` is the format in the API's own key."""
        given = self.structured_outputs.grammars()
        if given and own and own.kind:
            raise ValueError("the answer's format is given twice, in `structured_outputs` too: keep one")
        return given[0] if given else own
