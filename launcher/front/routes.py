"""Each task's routes: what answers each, and what /docs says of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.front.answers.bodies import BareBody, InputsBody, Questions
from launcher.front.answers.route import answer, limits_of_answers
from launcher.front.answers.spans import Answer
from launcher.front.anthropic.bodies import CountBody, MessagesBody
from launcher.front.anthropic.messages import count_tokens, messages
from launcher.front.anthropic.replies import MessageEvent, MessageReply, TokenCount
from launcher.front.core.base_service import BaseService
from launcher.front.core.bodies import Document
from launcher.front.core.encoding import EncodingService
from launcher.front.core.reply_writer import Reply
from launcher.front.core.request_lifetime import Handler
from launcher.front.core.service import Service
from launcher.front.core.token_spans import TokenSpan
from launcher.front.core.workers import VALIDATION_WORKERS
from launcher.front.openai.bodies import ChatBody, CompletionBody
from launcher.front.openai.chat import chat_completions, chat_tokenize
from launcher.front.openai.completions import completions
from launcher.front.openai.models import list_models, retrieve_model
from launcher.front.openai.replies import (
    ChatEvent,
    ChatReply,
    ChatTokenizeReply,
    CompletionReply,
    Model,
    ModelList,
)
from launcher.front.openai.responses.body import ResponsesBody
from launcher.front.openai.responses.route import Response, ResponseEvent, responses
from launcher.front.tgi.generate import (
    GenerateBody,
    generate,
    generate_stream,
    tokenize,
)
from launcher.front.tgi.pipeline import PipelineBody, generate_like_a_pipeline
from launcher.front.tgi.replies import GenerateEvent, GenerateReply, Info, PipelineReply
from launcher.front.vectors.embeddings import (
    EmbedBody,
    EmbeddingsBody,
    EmbeddingsReply,
    SimilarityBody,
    embed,
    embed_by_shape,
    embeddings,
    similarity,
)
from launcher.front.vectors.labels import (
    PredictBody,
    Prediction,
    Rank,
    RerankBody,
    label_by_shape,
    label_for_sagemaker,
    predict,
    rerank,
)
from launcher.front.vectors.service import VectorService, limits_of_vectors
from launcher.http_config import HttpConfig
from shard.tasks import ANSWER, CLASSIFY, EMBED, GENERATE, RANK
from shard.wire.client import ShardClient


@dataclass(frozen=True)
class Route:
    path: str
    handler: Handler
    summary: str
    body: Any  # this and the next two are types, unions included
    reply: Any = None
    event: Any = None
    runs_model: bool = True


@dataclass(frozen=True)
class GetRoute:
    path: str
    handler: Callable[[Any, Mapping[str, str]], object]  # is given the path's parameters
    summary: str
    reply: Any


@dataclass(frozen=True)
class Api:
    """The HTTP side of a task."""

    service: Callable[[HttpConfig, ShardClient], BaseService]
    routes: Sequence[Route]
    get_routes: Sequence[GetRoute]
    limits: Callable[[Any], Mapping[str, object]]  # from the service, what /info adds to that of every task
    info: Any = dict[str, Any]  # the type of that reply


def _limits_of_generation(service: Service) -> dict[str, object]:
    return {
        "max_best_of": service.config.max_best_of,
        "max_stop_sequences": service.config.max_stop_sequences,
        "max_total_tokens": service.limits.max_total_tokens,
        "max_batch_total_tokens": service.pool_tokens * (len(service.config.replica_sockets) or 1),
        "validation_workers": VALIDATION_WORKERS,
        "docker_label": None,
    }


async def invocations(service: Service, document: Document, reply: Reply) -> None:
    keys = document.value if isinstance(document.value, dict) and "inputs" not in document.value else {}
    if "messages" in keys:
        await chat_completions(service, document, reply)
    elif "prompt" in keys:
        await completions(service, document, reply)
    else:
        await generate_like_a_pipeline(service, document, reply)


ROUTES: Sequence[Route] = (
    Route("/generate", generate, "Generate text", GenerateBody, GenerateReply),
    Route("/generate_stream", generate_stream, "Stream tokens", GenerateBody, event=GenerateEvent),
    Route("/", generate_like_a_pipeline, "Generate or stream", PipelineBody, PipelineReply, GenerateEvent),
    Route("/v1/chat/completions", chat_completions, "Continue a chat", ChatBody, ChatReply, ChatEvent),
    Route(
        "/v1/completions", completions, "Complete prompts", CompletionBody, CompletionReply, CompletionReply
    ),
    Route("/v1/responses", responses, "Respond, keeping no state", ResponsesBody, Response, ResponseEvent),
    Route("/v1/messages", messages, "Continue a chat (Anthropic)", MessagesBody, MessageReply, MessageEvent),
    Route(
        "/invocations",
        invocations,
        "Generate, chat or complete, by the body's shape (SageMaker)",
        PipelineBody | ChatBody | CompletionBody,
        PipelineReply | ChatReply | CompletionReply,
        GenerateEvent | ChatEvent | CompletionReply,
    ),
    Route("/tokenize", tokenize, "Tokenize a prompt", GenerateBody, list[TokenSpan], runs_model=False),
    Route("/chat_tokenize", chat_tokenize, "Tokenize a chat", ChatBody, ChatTokenizeReply, runs_model=False),
    Route(
        "/v1/messages/count_tokens",
        count_tokens,
        "Count a chat's tokens (Anthropic)",
        CountBody,
        TokenCount,
        runs_model=False,
    ),
)

GET_ROUTES: Sequence[GetRoute] = (
    GetRoute("/v1/models", list_models, "List the model and its adapters", ModelList),
    GetRoute("/v1/models/{id:path}", retrieve_model, "Describe the model or an adapter", Model),
)
_ANSWER_ROUTES = [
    Route(
        path,
        answer,
        "Answer questions",
        BareBody | InputsBody | list[Questions],
        Answer | list[Answer | list[Answer]],
    )
    for path in ("/invocations", "/")
]
_AS_SAGEMAKER = "Any of the other routes, by the body's shape (SageMaker)"
_EMBEDDED = EmbedBody | EmbeddingsBody | SimilarityBody, list[list[float]] | EmbeddingsReply | list[float]
_EMBED_ROUTES = (
    Route("/v1/embeddings", embeddings, "Embed texts (OpenAI)", EmbeddingsBody, EmbeddingsReply),
    Route("/embed", embed, "Embed texts", EmbedBody, list[list[float]]),
    Route("/similarity", similarity, "Compare texts with one, by cosine", SimilarityBody, list[float]),
    *(Route(path, embed_by_shape, _AS_SAGEMAKER, *_EMBEDDED) for path in ("/invocations", "/")),
)
_PREDICTED = list[Prediction] | list[list[Prediction]]
_LABELLED = RerankBody | PredictBody, list[Rank] | _PREDICTED
_LABEL_ROUTES = (
    Route("/rerank", rerank, "Order texts by how well they suit a query", RerankBody, list[Rank]),
    Route("/predict", predict, "Classify texts or pairs", PredictBody, _PREDICTED),
    Route("/invocations", label_for_sagemaker, _AS_SAGEMAKER, *_LABELLED),
    Route("/", label_by_shape, _AS_SAGEMAKER, *_LABELLED),
)
APIS = {
    GENERATE.name: Api(Service, ROUTES, GET_ROUTES, _limits_of_generation, Info),
    ANSWER.name: Api(EncodingService, _ANSWER_ROUTES, (), limits_of_answers),
    EMBED.name: Api(VectorService, _EMBED_ROUTES, GET_ROUTES, limits_of_vectors),
    CLASSIFY.name: Api(VectorService, _LABEL_ROUTES, GET_ROUTES, limits_of_vectors),
    RANK.name: Api(VectorService, _LABEL_ROUTES, GET_ROUTES, limits_of_vectors),
}
