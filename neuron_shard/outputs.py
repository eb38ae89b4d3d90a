"""What a caller gets back, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # from 1. None for a chosen token that is not among the alternatives
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int  # among the `n` of one prompt
    text: str
    token_ids: list[int]  # all that the model wrote, with any stop and the end of the text
    finish_reason: str | None  # stop, length or tool_calls
    logprobs: list[dict[int, Logprob]] | None = None  # for each token, by id: itself and its alternatives
    cumulative_logprob: float | None = None
    reasoning: str = ""  # a chat's thinking
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form


@dataclass
class StreamOutput(CompletionOutput):
    """What a stream adds to one completion. Only the last has a `finish_reason`."""

    prompt_index: int = 0


@dataclass
class RequestOutput:
    request_id: str  # the input's index
    prompt: str | None  # for a chat, as its template wrote it. None if it was given as ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]  # in the order of the model's classes
    labels: list[str]  # in the same order

    @property
    def label(self) -> str:
        """The likeliest."""
        return self.labels[self.probs.index(max(self.probs))]


@dataclass
class ScoringOutput:
    score: float


Output = TypeVar("Output")


@dataclass
class PoolingRequestOutput(Generic[Output]):
    request_id: str  # the input's index
    outputs: Output
    finished: bool = True
