"""TEI's /rerank and /predict."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from typing_extensions import NotRequired, TypedDict

from launcher.chat.messages import Items
from launcher.front.core.bodies import Body, Document
from launcher.front.core.errors import ApiError, invalid
from launcher.front.core.reply_writer import Reply, to_json
from launcher.front.vectors.bodies import TextsBody
from launcher.front.vectors.service import VectorService, json_list
from launcher.front.vectors.texts import Texts
from shard.backends.base import Rows

Function = Literal["softmax", "sigmoid", "none"]
_BY_PROBLEM: dict[object, Function] = {"multi_label_classification": "sigmoid", "regression": "none"}


class RerankBody(TextsBody):
    query: str
    texts: Items[str]
    raw_scores: bool = Field(default=False, description="The model's logits, and not their sigmoids.")
    return_text: bool = False

    advice = {"documents": "use `texts`", "top_n": "take the first of the reply"}  # noqa: RUF012


class Pair(Body):
    text: str
    text_pair: str | None = None


class PredictBody(TextsBody):
    inputs: str | Pair | Items[str] | Items[Items[str]] | Items[Pair] = Field(
        description="A text, a list that is one pair, or a list of lists that each hold a text or a pair."
    )
    raw_scores: bool = Field(default=False, description="The model's logits.")
    top_k: Annotated[int, Field(ge=1)] | None = Field(default=None, description="By default, all labels.")
    function_to_apply: Function | None = None


class Rank(TypedDict):
    index: int
    text: NotRequired[str]
    score: float


class Prediction(TypedDict):
    score: float
    label: str


async def rerank(service: VectorService, document: Document, reply: Reply) -> None:
    if service.pooled.width != 1:
        raise ApiError(
            424, "backend", "model is not a re-ranker model: it has several labels, so use /predict"
        )
    body = await service.parse(RerankBody, document)
    reading = body.reading("texts", service.limits.max_input_tokens)
    logits, _ = await service.vectors([(body.query, text) for text in body.texts], reading, document, reply)
    scores = _applied("none" if body.raw_scores else "sigmoid", logits)[:, 0].tolist()
    ranks: list[Rank] = [
        {"index": at, "text": body.texts[at], "score": scores[at]}
        if body.return_text
        else {"index": at, "score": scores[at]}
        for at in _best_first(logits[:, 0])
    ]
    await reply.json(ranks)


async def predict(service: VectorService, document: Document, reply: Reply, flat: bool = False) -> None:
    """The hub's clients, which send `parameters`, expect a list for each input also where there is one."""
    body = await service.parse(PredictBody, document)
    if body.raw_scores and body.function_to_apply not in (None, "none"):
        raise invalid("`raw_scores` and `function_to_apply` contradict each other: leave one out")
    is_from_hub = isinstance(document.value, dict) and "parameters" in document.value
    inputs, is_batch = _inputs(body, lists_are_pairs=not is_from_hub)
    reading = body.reading("inputs", service.limits.max_input_tokens)
    logits, _ = await service.vectors(inputs, reading, document, reply)
    labels = service.pooled.labels
    usual = _BY_PROBLEM.get(service.spec.raw.get("problem_type"), "softmax" if labels[1:] else "sigmoid")

    def predictions(row: Rows, scores: np.ndarray) -> list[Prediction]:
        return [{"score": float(scores[at]), "label": labels[at]} for at in _best_first(row)[: body.top_k]]

    def parts() -> list[str]:
        scores = _applied("none" if body.raw_scores else body.function_to_apply or usual, logits)
        results = map(predictions, logits, scores)
        return json_list(results) if is_batch or (is_from_hub and not flat) else [to_json(next(results))]

    await reply.json_parts(await service.compute(logits.size, parts))


async def label_by_shape(
    service: VectorService, document: Document, reply: Reply, flat: bool = False
) -> None:
    if isinstance(document.value, dict) and "query" in document.value:
        await rerank(service, document, reply)
    else:
        await predict(service, document, reply, flat)


async def label_for_sagemaker(service: VectorService, document: Document, reply: Reply) -> None:
    await label_by_shape(service, document, reply, flat=True)


def _inputs(body: PredictBody, lists_are_pairs: bool) -> tuple[list[Texts], bool]:
    """And whether they came as a batch. To TEI a list of strings is one pair, and to the hub a batch."""
    given = body.inputs
    if isinstance(given, str | Pair):
        return [_texts(given)], False
    if lists_are_pairs and given and isinstance(given[0], str):
        return [_texts([str(each) for each in given])], False
    return list(map(_texts, given)), True


def _texts(given: str | Pair | list[str]) -> Texts:
    if isinstance(given, str):
        return (given,)
    if isinstance(given, Pair):
        return (given.text,) if given.text_pair is None else (given.text, given.text_pair)
    if len(given) not in (1, 2):
        raise invalid(
            f"a list of strings in `inputs` is one text or one pair, and this has {len(given)}. "
            'For a batch, put each text in a list of its own: [["a"], ["b"], ["c"]]'
        )
    return (given[0], given[1]) if given[1:] else (given[0],)


def _applied(function: Function, logits: Rows) -> np.ndarray:
    exact = logits.astype(np.float64)
    if function == "none":
        return exact
    total = np.logaddexp(exact, 0) if function == "sigmoid" else np.logaddexp.reduce(exact, 1, keepdims=True)
    return np.exp(exact - total)


def _best_first(logits: Rows) -> list[int]:
    return np.argsort(-logits, kind="stable").tolist()
