"""The rules that every request body follows, and the parameters that every route's body comes down to."""

import difflib
import functools
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from launcher.chat.messages import Items, Name
from launcher.front.core.callers import IDENTIFYING_KEYS, Caller
from launcher.front.core.errors import invalid
from shard.types import Frame, GrammarType

Count = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]

Prompt = str | list[int]  # text, or token ids
# What a model reads in place of the media in a tool's result. To refuse them would end the chat, as the
# client sends that result again with every turn.
IMAGE_NOTE, SOUND_NOTE, FILE_NOTE = (
    f"[{what} is left out here, because you can read only text.]"
    for what in ("An image", "A sound", "A file")
)


class Document(NamedTuple):
    """A request's JSON, not yet checked."""

    value: object
    size: int  # in bytes
    caller: Caller


class Body(BaseModel):
    """An object in which null means absent, and a key that we would not honour is refused."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()  # keys that ask for nothing in the output
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}  # unsupported keys, and their values for "off"
    advice: ClassVar[dict[str, str]] = {}  # what to do in place of an unsupported key

    @model_validator(mode="before")
    @classmethod
    def _screen_keys(cls, document: object) -> object:
        if not isinstance(document, dict):
            return document
        given = cls.respelt({key: value for key, value in document.items() if value is not None})
        for key, value in given.items():
            if key not in _keys(cls) and key not in cls.ignored and value not in cls.neutral.get(key, ()):
                raise ValueError(f"`{key[:100]}` is not supported: {cls._advise(key)}")
        return given

    @classmethod
    def respelt(cls, document: dict[str, Any]) -> dict[str, Any]:
        """With any other names of its keys replaced."""
        return document

    @classmethod
    def _advise(cls, key: str) -> str:
        if key in cls.advice:
            return cls.advice[key]
        similar = difflib.get_close_matches(key[:100], _keys(cls), n=1, cutoff=0.8)
        return f"did you mean `{similar[0]}`?" if similar and key not in cls.neutral else "leave it out"


@functools.cache
def _keys(shape: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in shape.model_fields.items())


class Grammar(Body):
    """`value` is a regular expression or a JSON schema. OpenAI's `response_format` forms work too."""

    type: Literal["json", "json_object", "json_schema", "regex", "text"]
    value: str | dict[str, Any] | None = None
    json_schema: dict[str, Any] | None = None

    advice = {"schema": "give the schema as `value`"}

    @property
    def kind(self) -> GrammarType:
        return {"text": GrammarType.NONE, "regex": GrammarType.REGEX}.get(self.type, GrammarType.JSON)


class Parameters(Body):
    max_new_tokens: Count | None = Field(
        default=None, description="By default, all that --max-total-tokens allows."
    )
    do_sample: bool = Field(
        default=False, description="A temperature other than 1, or any filter, also samples."
    )
    temperature: float | None = None
    top_k: Annotated[int, Field(lt=2**31)] | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Seed | None = None
    stop: Items[str] = Field(
        default=[], description="Generation ends with the token that completes one of these."
    )
    truncate: Count | None = Field(
        default=None, description="Keep only this many of the prompt's last tokens."
    )
    grammar: Grammar | None = None
    watermark: bool = False
    best_of: Count = Field(default=1, description="Sample this many sequences and return the likeliest.")
    return_full_text: bool | None = Field(
        default=None, description="Put the prompt before the generated text."
    )
    details: bool = Field(default=False, description="Return each token and the finish reason.")
    decoder_input_details: bool = Field(
        default=False, description="Return the prompt's tokens and logprobs too."
    )
    top_n_tokens: Count = Field(
        default=0, description="Return this many of the likeliest tokens at each step."
    )
    adapter_id: Name | None = Field(default=None, description="One of the adapters that /v1/models lists.")

    ignored = frozenset({"use_cache"})
    neutral = {"num_beams": (1,), "num_return_sequences": (1,)}
    advice = {
        **dict.fromkeys(IDENTIFYING_KEYS, "put it beside `parameters`"),
        "max_length": "use `max_new_tokens`",
        "max_tokens": "use `max_new_tokens`",
        "stop_sequences": "use `stop`",
    }

    @property
    def lists_tokens(self) -> bool:
        return self.details or self.decoder_input_details or self.top_n_tokens > 0

    @property
    def has_grammar(self) -> bool:
        return self.grammar is not None and self.grammar.type != "text"


class Options(Parameters):
    """With what only OpenAI's and Anthropic's routes offer. No body has this shape."""

    n: int = 1
    presence_penalty: float = 0.0
    min_p: float = 0.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    grammar_after: str = ""
    frames: tuple[Frame, ...] = ()
    shard_stops: list[str] | None = None  # if the route looks for the other stop strings itself
    kept_tokens: int | None = None  # as `truncate`, but of any size. -1: as many as leave room for the output
    may_be_cut: bool = False  # `max_new_tokens` is lowered to the room that is left, and not refused

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.frames)


BodyT = TypeVar("BodyT", bound=Body)


def parse(shape: type[BodyT], document: object, is_text: bool = False) -> BodyT:
    """If the document `is_text`, as a URL's query is, its numbers and switches are spelt out."""
    try:
        return shape.model_validate(document, strict=False if is_text else None)
    except ValidationError as error:
        # Of a union's branches, the one that got furthest is the one that the client meant.
        problem = max(error.errors(), key=lambda each: len(_path(each, document)))
        raise invalid(_describe(problem, document)) from None


def _describe(problem: ErrorDetails, document: object) -> str:
    path = ".".join(_path(problem, document) or map(str, problem["loc"][:2]))  # a key may have been respelt
    if problem["type"] == "missing":
        return f"`{path}` is required"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"]) + (f" (in `{path}`)" if path else "")
    # pydantic's messages open with a noun, such as "Input" or "List".
    cause = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    return f"`{path}` {cause.partition(' ')[2]}" if path else "the body must be a JSON object"


def _path(problem: ErrorDetails, document: Any) -> list[str]:
    """The problem's place in the document, without pydantic's labels for the branches of a union."""
    path = []
    for step in problem["loc"]:
        in_list = isinstance(document, list) and isinstance(step, int)
        if in_list or (isinstance(document, dict) and document.get(step) is not None):
            document = document[step]
            path.append(str(step))
    return [*path, str(problem["loc"][-1])] if problem["type"] == "missing" else path
