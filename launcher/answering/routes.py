"""The built-in front's server, with this task's routes in place of those that generate."""

from typing import Any

import uvicorn
from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from launcher.answering import bodies
from launcher.answering.service import AnswerService
from launcher.front.app import base_app
from launcher.front.core.errors import ApiError
from launcher.front.core.request_lifetime import Exchange
from launcher.front.routes import GET_ROUTES, ROUTES
from launcher.front.server import server_for
from shard import __version__
from shard.answering.spans import Answer
from shard.version import commit

_ANSWERING = ("/invocations", "/")
_HEALTH = ("/health", "/ping", "/")


def create_answer_server(service: AnswerService) -> uvicorn.Server:
    app = base_app(service)
    generating = [("POST", route.path) for route in ROUTES] + [("GET", route.path) for route in GET_ROUTES]
    for method, path in generating:
        if path not in _ANSWERING:
            app.add_api_route(path, _refuse, methods=[method], include_in_schema=False)
    _add_routes(app, service)
    document = _describe(app)
    app.openapi = lambda: document  # type: ignore[method-assign]
    return server_for(app, service)


async def _refuse() -> Response:
    raise ApiError(
        404,
        "route",
        "This route is for text generation, and this server's task is question answering: "
        f"POST {bodies.EXAMPLE} to /invocations",
    )


def _add_routes(app: FastAPI, service: AnswerService) -> None:
    config, encoder, sha = service.config, service.encoder, commit()

    async def answer() -> Response:
        return Exchange(service, AnswerService.answer, counted=True)

    for path in _ANSWERING:
        app.post(path, summary="Answer questions", response_model=Answer | list[Answer | list[Answer]])(
            answer
        )

    async def health() -> Response:
        if not await service.health.passes():
            raise ApiError(503, "healthcheck", "unhealthy")
        return Response()

    for path in _HEALTH:
        app.get(path, summary="Check the encoder", response_class=Response)(health)
        app.head(path, include_in_schema=False)(health)

    @app.get("/info", summary="Describe the model and the limits")
    async def info() -> dict[str, str | int | None]:
        return {
            "model_id": config.model_id,
            "model_sha": config.model_sha,
            "model_dtype": encoder.dtype,
            "model_device_type": encoder.backend + ("-emulated" if encoder.emulate else ""),
            "model_pipeline_tag": "question-answering",
            "max_batch_size": encoder.max_batch_size,
            "max_concurrent_requests": config.max_concurrent_requests,
            "max_client_batch_size": config.max_client_batch_size,
            "max_input_tokens": encoder.max_input_tokens,
            "max_question_characters": bodies.MAX_QUESTION_CHARACTERS,
            "max_context_characters": bodies.MAX_CONTEXT_CHARACTERS,
            "max_windows": bodies.MAX_WINDOWS,
            "max_top_k": bodies.MAX_TOP_K,
            "router": "neuron-shard",
            "version": __version__,
            "sha": sha,
        }


def _describe(app: FastAPI) -> dict[str, Any]:
    """The routes read their own bodies, so FastAPI does not know them."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    shapes = TypeAdapter(bodies.BareBody | bodies.InputsBody | list[bodies.Questions])
    schema = shapes.json_schema(ref_template="#/components/schemas/{model}")
    document["components"]["schemas"] |= schema.pop("$defs")
    for path in _ANSWERING:
        content = {"application/json": {"schema": schema}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return document
