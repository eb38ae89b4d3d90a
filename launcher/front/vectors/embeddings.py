"""OpenAI's /v1/embeddings, and TEI's /embed and /similarity."""

import base64
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from launcher.chat.messages import Items
from launcher.front.core.bodies import Body, Count, Document
from launcher.front.core.callers import IDENTIFYING_KEYS
from launcher.front.core.errors import invalid
from launcher.front.core.reply_writer import Reply, to_json
from launcher.front.vectors.bodies import TextsBody
from launcher.front.vectors.service import Vectors, VectorService, json_list
from launcher.front.vectors.texts import Input, Reading, empty
from shard.backends.base import Rows

Inputs = str | Items[str] | Items[Count] | Items[Items[Count]]

_NUMBERS_PER_CHARACTER = 4  # that can be written in the time that one character takes to tokenise
_LEAST_LENGTH = 1e-12


class _EmbeddingBody(TextsBody):
    dimensions: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="Keep only so many of a vector's first numbers."
    )


class EmbedBody(_EmbeddingBody):
    inputs: Inputs
    normalize: bool = True

    neutral = {"encoding_format": ("float",)}  # noqa: RUF012
    advice = {"encoding_format": "use /v1/embeddings", "input": "use `inputs`, or /v1/embeddings"}  # noqa: RUF012


class EmbeddingsBody(_EmbeddingBody):
    input: Inputs
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    normalize: bool | None = Field(default=None, description="By default, as the model's files say.")
    truncate_prompt_tokens: int | None = Field(
        default=None, ge=-1, description="Cut each text to this many tokens. -1: all that fit."
    )

    ignored = frozenset(IDENTIFYING_KEYS)
    neutral = {"add_special_tokens": (True,)}  # noqa: RUF012

    def reading(self, key: str, longest: int) -> Reading:
        reading, kept = super().reading(key, longest), self.truncate_prompt_tokens
        if kept is None:
            return reading
        if kept == 0 or kept > longest:
            raise invalid(f"`truncate_prompt_tokens` must be from 1 to {longest}, or -1")
        return reading._replace(kept_tokens=longest if kept < 0 else kept)


class Sentences(Body):
    source_sentence: str
    sentences: Items[str]


class SimilarityBody(TextsBody):
    inputs: Sentences


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(TypedDict):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


async def embed(service: VectorService, document: Document, reply: Reply) -> None:
    body = await service.parse(EmbedBody, document)
    rows, _ = await _embedded(service, body, "inputs", body.normalize, document, reply)
    await _send(service, reply, rows, lambda: json_list(row.tolist() for row in rows))


async def embeddings(service: VectorService, document: Document, reply: Reply) -> None:
    body = await service.parse(EmbeddingsBody, document)
    normalises = service.pooled.files.normalises if body.normalize is None else body.normalize
    rows, tokens = await _embedded(service, body, "input", normalises, document, reply)

    def data() -> Iterator[Embedding]:
        for at, row in enumerate(rows):
            written = _base64(row) if body.encoding_format == "base64" else row.tolist()
            yield {"object": "embedding", "index": at, "embedding": written}

    frame: EmbeddingsReply = {
        "object": "list",
        "data": [],
        "model": service.model.answering(body.model),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    before, _, after = to_json(frame).partition("[]")
    await _send(service, reply, rows, lambda: [before, *json_list(data()), after])


async def similarity(service: VectorService, document: Document, reply: Reply) -> None:
    body = await service.parse(SimilarityBody, document)
    if not body.inputs.sentences:
        raise empty("inputs.sentences")
    inputs = [(text,) for text in (body.inputs.source_sentence, *body.inputs.sentences)]
    rows, _ = await service.vectors(
        inputs, body.reading("inputs", service.limits.max_input_tokens), document, reply
    )
    rows = _unit(rows[:, : service.pooled.dimensions])
    await reply.json((rows[1:] @ rows[0]).tolist())


async def embed_by_shape(service: VectorService, document: Document, reply: Reply) -> None:
    keys = document.value if isinstance(document.value, dict) else {}
    route = embeddings if "input" in keys else similarity if isinstance(keys.get("inputs"), dict) else embed
    await route(service, document, reply)


async def _embedded(
    service: VectorService, body: _EmbeddingBody, key: str, normalises: bool, document: Document, reply: Reply
) -> Vectors:
    most = service.pooled.dimensions
    if (dimensions := body.dimensions or most) > most:
        raise invalid(f"`dimensions` must be at most {most}, which is all that this model has")
    inputs = _inputs(getattr(body, key), key, service.config.allow_token_ids)
    rows, tokens = await service.vectors(
        inputs, body.reading(key, service.limits.max_input_tokens), document, reply
    )
    return Vectors(_unit(rows[:, :dimensions]) if normalises else rows[:, :dimensions], tokens)


def _inputs(given: str | list, key: str, allows_ids: bool) -> list[Input]:
    each = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    if each and not isinstance(each[0], str) and not allows_ids:
        raise invalid(
            f"`{key}` holds token ids, which may be those of another tokenizer and would then give wrong "
            "vectors. Send text: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
            "If the ids are this model's own, start the server with --allow-token-ids"
        )
    return [(one,) if isinstance(one, str) else one for one in each]


def _unit(rows: Rows) -> Rows:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(_LEAST_LENGTH))


def _base64(row: Rows) -> str:
    return base64.b64encode(row.astype("<f4").tobytes()).decode()


async def _send(service: VectorService, reply: Reply, rows: Rows, parts: Callable[[], list[str]]) -> None:
    await reply.json_parts(await service.compute(rows.size // _NUMBERS_PER_CHARACTER, parts))
