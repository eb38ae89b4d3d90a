"""Embeddings, classes and scores, through the routes of Text Embeddings Inference."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any, TypeVar

from launcher.client.dispatch import Call, Event
from neuron_shard._session import Session, collected, encoded, refusal
from neuron_shard.outputs import ClassificationOutput, EmbeddingOutput, PoolingRequestOutput, ScoringOutput

Json = dict[str, Any]
Output = TypeVar("Output")
Group = Sequence[int]  # the inputs of one request

_MOST_TEXTS, _MOST_CHARACTERS = 32, 1_000_000  # of one request


def embed(
    session: Session, prompts: Any, options: Json, shows_progress: bool
) -> list[PoolingRequestOutput[EmbeddingOutput]]:
    texts = _texts(prompts)
    return _pooled(
        session,
        "/embed",
        _groups(range(len(texts)), [*map(len, texts)]),
        lambda group: {"inputs": [texts[each] for each in group], **options},
        lambda reply: map(EmbeddingOutput, reply),
        shows_progress,
    )


def classify(
    session: Session, prompts: Any, options: Json, shows_progress: bool
) -> list[PoolingRequestOutput[ClassificationOutput]]:
    inputs = [
        [_text(number, text) for text in (each if isinstance(each, tuple | list) else [each])]
        for number, each in enumerate(_several(prompts))
    ]
    [described] = session.get("/info")["model_type"].values()

    def in_the_models_order(classes: list[Json]) -> ClassificationOutput:
        classes.sort(key=lambda each: described["label2id"][each["label"]])
        return ClassificationOutput([each["score"] for each in classes], [each["label"] for each in classes])

    return _pooled(
        session,
        "/predict",
        _groups(range(len(inputs)), [sum(map(len, each)) for each in inputs]),
        lambda group: {"inputs": [inputs[each] for each in group], **options},
        lambda reply: map(in_the_models_order, reply),
        shows_progress,
    )


def score(
    session: Session, given_queries: Any, given_documents: Any, options: Json, shows_progress: bool
) -> list[PoolingRequestOutput[ScoringOutput]]:
    queries, documents = _texts(given_queries), _texts(given_documents)
    queries *= len(documents) if len(queries) == 1 else 1
    if len(queries) != len(documents):
        cause = f"There are {len(queries)} queries and {len(documents)} documents"
        raise refusal(None, f"{cause}: give one query for all, or one for each")
    lengths = [*map(len, documents)]
    by_query = groupby(sorted(range(len(queries)), key=queries.__getitem__), queries.__getitem__)
    return _pooled(
        session,
        "/rerank",
        [group for _, numbers in by_query for group in _groups(numbers, lengths)],
        lambda group: {"query": queries[group[0]], "texts": [documents[each] for each in group], **options},
        lambda reply: (
            ScoringOutput(each["score"]) for each in sorted(reply, key=lambda each: each["index"])
        ),
        shows_progress,
    )


def _pooled(
    session: Session,
    path: str,
    groups: Sequence[Group],
    body_of: Callable[[Group], Json],
    read: Callable[[Any], Iterable[Output]],
    shows_progress: bool,
) -> list[PoolingRequestOutput[Output]]:
    count = sum(map(len, groups))
    # Requests take turns in the encoder, so more than fill it would only make each end later.
    width = 2 + session.served.width * len(groups) // (count or 1)

    def outputs(groups: Sequence[Group]) -> Generator[tuple[int, PoolingRequestOutput[Output]], None, None]:
        calls = (Call(group, path, encoded(_given(body_of(group)), None)) for group in groups)
        with closing(session.outcomes(calls, width)) as outcomes:
            for group, outcome in outcomes:
                if isinstance(outcome, Event) or outcome.status == 200:
                    for number, output in zip(group, read(outcome.value), strict=True):
                        yield number, PoolingRequestOutput(str(number), output)
                elif len(group) > 1:  # one at a time, to learn which was refused
                    yield from outputs([[number] for number in group])
                else:
                    raise refusal(group[0], outcome.message)

    return collected("Reading", outputs(groups), count, shows_progress)


def _groups(numbers: Iterable[int], lengths: Sequence[int]) -> list[Group]:
    """The longest come first, so a group's first text bounds its size."""
    groups: list[list[int]] = []
    for number in sorted(numbers, key=lambda each: -lengths[each]):
        if not groups or len(groups[-1]) >= min(
            _MOST_TEXTS, _MOST_CHARACTERS / (lengths[groups[-1][0]] or 1)
        ):
            groups.append([])
        groups[-1].append(number)
    return [*groups]


def _given(body: Json) -> Json:
    return {key: value for key, value in body.items() if value is not None}


def _several(given: Any) -> Iterable[Any]:
    return [given] if isinstance(given, str | bytes | dict) else given


def _texts(given: Any) -> list[str]:
    return [_text(number, each) for number, each in enumerate(_several(given))]


def _text(number: int, given: object) -> str:
    text = given["prompt"] if isinstance(given, dict) and set(given) == {"prompt"} else given
    if not isinstance(text, str):
        raise refusal(number, f"it must be a str, not a {type(text).__name__}")
    return text
