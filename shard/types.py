"""What crosses the wire, as plain records with their limits, and the errors that the project raises."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

PLACEHOLDER_MODELS = ("tgi", "dummy")  # clients that must name a model send these, and mean the base
# The largest request that the shard takes. The built-in front refuses at the same sizes, before queueing.
MAX_PROMPT_CHARACTERS = 2_000_000
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_N_TOKENS = 1024
MAX_PREFILL_TOP_TOKENS = 20
MAX_GRAMMAR_CHARACTERS = 500_000
MAX_WHITE_SPACE = 64  # characters in a row, where a grammar allows any. A model might otherwise pad for ever

# Only the shard checks these, as it reads a grammar.
MAX_FRAME_CHARACTERS = 4_000_000
MAX_GRAMMAR_DEPTH = 128  # levels of JSON, and links in a chain of $ref, allOf, anyOf and oneOf
MAX_FIXED_LENGTH = 50_000  # characters or items that a pattern, a constant or a lower bound demands
MAX_PROPERTIES = 5_000  # of one object
MAX_OPTIONAL_PROPERTIES = 1_000  # of one object; each one slows the choice of every key
MAX_ENUM_VALUES = 20_000
MAX_REFERENCE_CHARACTERS = 2_000  # of a $ref or an $id
MAX_SCHEMA_COMBINATIONS = 100_000  # formed while $ref, allOf, anyOf and oneOf are expanded
MAX_STEP_DIGITS = 4  # of a `multipleOf` with bounds, without its leading zeros


class SetupError(Exception):
    """A mistake in settings, files or packages, worded for the person who has to mend it."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. Fix: {self.fix}"


class RequestError(Exception):
    """A request cannot be served. Nobody else is affected. The message may quote the request."""

    topic = "its grammar or one of its options"  # all that the log gets


class UnknownAdapterError(RequestError):
    topic = "the adapter or model that it names"


class AdapterError(RequestError):
    """An adapter cannot be loaded, and the others stay as they are."""

    topic = "the adapter's files"


class LimitError(RequestError):
    """A call is beyond what the shard can do. The message holds no text of a request, so it may be logged."""


class LogitsError(RequestError):
    """The model gave one request logits that no token can be chosen from."""

    @classmethod
    def of_nan(cls) -> "LogitsError":
        return cls("The model gave non-finite logits. If it runs in float16, serve it with --dtype bfloat16")


class CapacityError(Exception):
    """A batch needs more slots than are free. Nothing has changed."""


class UnknownBatchError(Exception):
    """A Decode names a batch that the shard does not hold."""


class DeviceError(Exception):
    """The back end failed or hangs. The process must be replaced."""


class FinishReason(IntEnum):
    LENGTH = 0
    EOS_TOKEN = 1
    STOP_SEQUENCE = 2


class GrammarType(IntEnum):
    NONE = 0
    JSON = 1
    REGEX = 2
    CONTEXT_FREE = 3  # in GBNF or Lark. Beyond TGI's protocol

    @property
    def is_exact(self) -> bool:
        """Whether such a grammar speaks of every character, white space too."""
        return self in (GrammarType.REGEX, GrammarType.CONTEXT_FREE)


class Pairs(NamedTuple):
    """The names and values of the outermost object, laid out with marks other than JSON's.

    The texts are regular expressions, apart from `value_end`.
    """

    before_name: str
    name: str
    after_name: str
    between: str
    closing: str
    value_end: str = ""  # if there is one, a string has no quotes and runs up to it
    is_padded: bool = False  # a line break at either end of such a string is no part of it


class Notation(NamedTuple):
    """How values are written. The defaults mean JSON."""

    is_python: bool = False  # Python's quotes, escapes and constants are read too
    quote: str = ""  # a string stands between two of these with no escapes, and a name needs none
    pairs: Pairs | None = None

    @property
    def has_tuples(self) -> bool:
        """Not where a string has no quotes, and so may start with a parenthesis."""
        return self.is_python and not (self.pairs and self.pairs.value_end)


class Hole(NamedTuple):
    """A place in a frame for the values of a JSON schema."""

    schema: str
    notation: Notation
    label: str  # what a refusal calls it


class Frame(NamedTuple):
    """A form that an output may take, as rules in llguidance's Lark syntax that start from `reply`.

    They mention the holes as `hole0`, `hole1` and so on. With no holes, they may mention the request's
    `grammar`: as the terminal `ANSWER` if it is a regular expression, or else as the rule `answer`.
    """

    rules: str
    holes: tuple[Hole, ...] = ()
    guide: str = ""  # narrower rules, which lead a model that cannot have the token that it wants
    shortcut: str = ""  # one of those that leads it in place of `reply`, for as long as it fits the output

    @property
    def characters(self) -> int:
        """Without those of the holes' schemas."""
        return len(self.rules) + len(self.guide)


@dataclass(frozen=True, slots=True)
class Sampling:
    """TGI's NextTokenChooserParameters. The defaults mean greedy decoding."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    do_sample: bool = False
    seed: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    watermark: bool = False
    grammar: str = ""
    grammar_type: GrammarType = GrammarType.NONE

    # Beyond TGI's protocol.
    presence_penalty: float = 0.0  # taken once from the logit of each token in the output
    min_p: float = 0.0  # the least probability that a token needs, as a share of the likeliest one's
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar_after: str = ""  # the grammar starts once the output holds this text
    frames: tuple[Frame, ...] = ()  # the output takes one of these forms; with none, it is the grammar's

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammar or self.frames)

    @property
    def is_random(self) -> bool:
        warped = self.temperature != 1 or self.top_k != 0 or self.top_p < 1 or self.typical_p < 1
        return self.do_sample or warped or self.min_p > 0


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    inputs: str
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    truncate: int = 0  # keep this many of the prompt's last tokens; 0 keeps all
    stop_sequences: tuple[str, ...] = ()
    ignore_eos_token: bool = False
    prefill_logprobs: bool = False
    top_n_tokens: int = 0
    add_special_tokens: bool | None = True  # None: the router's protocol cannot say
    adapter_id: str | None = None
    has_image: bool = False

    # Beyond TGI's protocol.
    input_ids: tuple[int, ...] = ()  # the prompt as it is, in place of `inputs`
    min_new_tokens: int = 0  # before so many, nothing but the length ends the output
    stop_token_ids: tuple[int, ...] = ()
    label: str = ""  # the id that the client and the front's log know it by
    prefill_top_tokens: int = 0  # with `prefill_logprobs`: so many of the likeliest in each token's place
    prefill_in_pieces: bool = False  # the prompt's logprobs come in `Step.scored`, not with the first token
    scope: str = ""  # nothing that was computed for a request of another scope is reused for this one

    @property
    def name(self) -> str:
        """For the log."""
        return self.label[:128] or str(self.id)


class Token(NamedTuple):
    id: int
    logprob: float
    text: str
    special: bool = False


class GeneratedText(NamedTuple):
    text: str
    generated_tokens: int
    finish_reason: FinishReason
    seed: int | None


class Generation(NamedTuple):
    """One token of one request. With speculation, a step may hold several for a request, in order."""

    request_id: int
    token: Token
    generated_text: GeneratedText | None = None  # set on the last token
    top_tokens: tuple[Token, ...] = ()
    prefill_tokens: tuple[Token, ...] = ()
    error: str | None = None  # why the request was cut short; TGI's routers never see it
    refused: bool = False  # the error lies in the request, not in the model
    cached_tokens: int = 0  # with the first token: how many of the prompt's were reused
    prefill_top_tokens: tuple[tuple[Token, ...], ...] = ()  # for each prompt token after the first


class ScoredPiece(NamedTuple):
    """The next part of a request's `prefill_tokens` and `prefill_top_tokens`."""

    request_id: int
    tokens: tuple[Token, ...]
    top_tokens: tuple[tuple[Token, ...], ...]


class CachedBatch(NamedTuple):
    id: int
    request_ids: tuple[int, ...]
    max_tokens: int = 0


class Room(NamedTuple):
    """What a pool has for further requests."""

    spare_tokens: int  # that nobody holds, or needs for a prompt that has been started
    is_awaited: bool  # whether a request waits for more than that


class Step(NamedTuple):
    """The reply to Prefill or Decode. A live request may have no Generation in it."""

    generations: list[Generation]
    batch: CachedBatch | None  # None once every request has finished
    forward_ns: int = 0
    decode_ns: int = 0
    total_ns: int = 0
    waiting: tuple[int, ...] = ()  # the live requests that have none
    scored: tuple[ScoredPiece, ...] = ()
    room: Room | None = None  # after a Decode, where there is a pool


class Limits(NamedTuple):
    slots: int
    max_input_tokens: int
    max_total_tokens: int


class AdapterFiles(NamedTuple):
    """An adapter for a running shard. A name must never stand for other files than it once did."""

    name: str  # what requests give as their `adapter_id`
    folder: str
    tokenizer_dir: str = ""  # as in ShardConfig's `adapter_tokenizers`, unless the model's serves


class ShardInfo(NamedTuple):
    dtype: str
    device_type: str


class ShardStats(NamedTuple):
    """What a shard is doing, and its totals since it started."""

    slots: int
    slots_in_use: int
    prompt_tokens: int
    reused_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    device_seconds: float  # spent in the back end's calls
    prompt_logprobs: bool  # whether the engine can give them
    adapters: list[str]
    pool_tokens: int = 0  # that the cache has room for
    pool_tokens_in_use: int = 0  # by the running requests
    waiting_for_blocks: int = 0  # requests
    preemptions: int = 0
