"""The `LLM` class. What it stands on is imported only when one is made, so that importing it is quick."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

from neuron_shard.errors import InputError
from neuron_shard.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    StreamOutput,
)
from neuron_shard.params import LoRARequest, Message, Prompt, SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None  # for all inputs, or for each
Loras = LoRARequest | str | Sequence[LoRARequest | str | None] | None  # likewise
Chats = Iterable[Message] | Iterable[Sequence[Message]]

_METHODS = {
    "text-generation": "generate, chat, stream and stream_chat",
    "feature-extraction": "embed",
    "text-classification": "classify",
    "text-ranking": "score",
}


class LLM:
    """A model in processes of its own, which end with `close`, with this object or with this program.

    `settings` are the flags of `neuron-shard serve`, as in `max_total_tokens=4096`. Any thread may call.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: object) -> None:
        from neuron_shard._adapters import Adapters
        from neuron_shard._session import Session

        self._session = Session(model, settings)
        self._close = weakref.finalize(self, self._session.close)
        self._adapters = Adapters(self._session)
        self.model = os.fspath(model)
        self.task = self._session.served.task

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self.model} for {self.task}{'' if self._close.alive else ', closed'}>"

    def __reduce__(self) -> str:
        raise TypeError("An LLM cannot be copied or pickled. Fix: share it between threads, or make another")

    def close(self) -> None:
        """Returns once the device is free. Calls that are under way raise ServerError."""
        self._close()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """Continues each prompt. The results are in the prompts' order."""
        from neuron_shard._generation import answer, completion_asks

        self._require("text-generation")
        asks = completion_asks(prompts, sampling_params, lora_request)
        return answer(self._session, self._adapters, asks, use_tqdm)

    def chat(
        self,
        messages: Chats,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **options: object,
    ) -> list[RequestOutput]:
        """Answers one conversation or several. `options` are further keys of /v1/chat/completions."""
        from neuron_shard._generation import answer, chat_asks

        self._require("text-generation")
        asks = chat_asks(messages, sampling_params, lora_request, {"tools": tools, **options})
        return answer(self._session, self._adapters, asks, use_tqdm)

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
    ) -> Generator[StreamOutput, None, None]:
        """As `generate`, piece by piece. Prompts are read as they are needed, and closing it stops them."""
        from neuron_shard._generation import completion_asks, stream

        self._require("text-generation")
        asks = completion_asks(prompts, sampling_params, lora_request)
        return self._keeping_alive(stream(self._session, self._adapters, asks))

    def stream_chat(
        self,
        messages: Chats,
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **options: object,
    ) -> Generator[StreamOutput, None, None]:
        """As `chat`, piece by piece."""
        from neuron_shard._generation import chat_asks, stream

        self._require("text-generation")
        asks = chat_asks(messages, sampling_params, lora_request, {"tools": tools, **options})
        return self._keeping_alive(stream(self._session, self._adapters, asks))

    def embed(
        self,
        prompts: str | Iterable[str],
        *,
        use_tqdm: bool = True,
        truncate: bool = False,
        normalize: bool | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text. The options are those of /embed."""
        from neuron_shard._pooling import embed

        self._require("feature-extraction")
        options = {"normalize": normalize, "dimensions": dimensions, "prompt_name": prompt_name}
        return embed(self._session, prompts, {"truncate": truncate, **options}, use_tqdm)

    def classify(
        self,
        prompts: str | Iterable[str | tuple[str, str]],
        *,
        use_tqdm: bool = True,
        truncate: bool = False,
        raw_scores: bool = False,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The probability of each class, for each text or pair of texts."""
        from neuron_shard._pooling import classify

        self._require("text-classification", "text-ranking")
        return classify(self._session, prompts, {"truncate": truncate, "raw_scores": raw_scores}, use_tqdm)

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        /,
        *,
        use_tqdm: bool = True,
        truncate: bool = False,
        raw_scores: bool = False,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document suits the one query, or the query in the same place."""
        from neuron_shard._pooling import score

        self._require("text-ranking")
        options = {"truncate": truncate, "raw_scores": raw_scores}
        return score(self._session, queries, documents, options, use_tqdm)

    def post(self, path: str, body: object) -> Any:
        """The JSON reply of any other route of the HTTP API, such as /tokenize."""
        return self._session.post(path, body)

    def _require(self, *tasks: str) -> None:
        if self.task not in tasks:
            raise InputError(
                f"This needs a model for {tasks[0]}, and {self.model} is loaded for {self.task}. "
                f"Fix: use {_METHODS.get(self.task, 'post')}, or load a model with task={tasks[0]!r}"
            )

    def _keeping_alive(
        self, pieces: Generator[StreamOutput, None, None]
    ) -> Generator[StreamOutput, None, None]:
        """Its frame holds `self`, which `LLM(model).stream(...)` would otherwise let go at once."""
        yield from pieces
