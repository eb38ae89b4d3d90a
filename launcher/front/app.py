"""The FastAPI application: access, health, /info, /metrics and the routes of `routes.py`."""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.routing import compile_path

from launcher.front.adapters.routes import add_adapter_routes
from launcher.front.core import request_ids
from launcher.front.core.access import OPEN_PATHS, Access
from launcher.front.core.base_service import BaseService
from launcher.front.core.errors import (
    AnthropicErrorReply,
    ApiError,
    ErrorReply,
    anthropic_status,
    is_anthropic_path,
)
from launcher.front.core.request_lifetime import Exchange
from launcher.front.core.workers import Worker
from launcher.front.routes import APIS, Api, GetRoute, Route
from shard import __version__
from shard.tasks import RANK, TASKS, Task
from shard.version import commit

Json = dict[str, Any]

_REFUSALS = {
    400: "The body is not JSON",
    401: "The API key is missing or wrong",
    413: "The body exceeds the payload limit",
    415: "The content type is not application/json",
    422: "The request is not valid",
}
_FAILURES = {424: "The shard failed", 429: "The queue is full"}


def create_app(service: BaseService) -> FastAPI:
    app, api = _base_app(service), APIS[service.config.task]
    for route in api.routes:
        _add_post(app, service, route)
    for get_route in api.get_routes:
        _add_get(app, service, get_route)
    _refuse_other_tasks(app, TASKS[service.config.task], api)
    _add_health(app, service)
    _add_info(app, service, api)
    with_key = service.config.api_key is not None
    app.openapi = cache(partial(describe, app, api, with_key))  # type: ignore[method-assign]
    return app


def _base_app(service: BaseService) -> FastAPI:
    app = FastAPI(
        title="neuron-shard",
        version=__version__,
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
        lifespan=lambda _: service.running(),
        exception_handlers={HTTPException: _no_such_route, ApiError: _refusal},
    )
    add_adapter_routes(app, service)
    app.add_middleware(Access, service=service)
    if origins := service.config.cors_allow_origin:
        app.add_middleware(  # outside the key's check, since a browser sends its preflight with no key
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[request_ids.HEADER, request_ids.ANTHROPIC_HEADER],
        )
    app.add_middleware(request_ids.RequestIds)
    scraper = Worker("metrics")  # rendering takes milliseconds, and needs no key

    @app.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return PlainTextResponse(await scraper.run(service.metrics.render))

    return app


def _add_post(app: FastAPI, service: BaseService, route: Route) -> None:
    name = route.handler.__name__
    is_taken = any(getattr(each, "operation_id", None) == name for each in app.routes)
    operation_id = None if is_taken else name

    @app.post(route.path, summary=route.summary, operation_id=operation_id)
    async def post() -> Response:
        return Exchange(service, route.handler, counted=route.runs_model)


def _add_get(app: FastAPI, service: BaseService, route: GetRoute) -> None:
    @app.get(
        route.path, summary=route.summary, operation_id=route.handler.__name__, response_model=route.reply
    )
    async def get(request: Request) -> Response:
        return JSONResponse(route.handler(service, request.path_params))


def _refuse_other_tasks(app: FastAPI, task: Task, api: Api) -> None:
    def refusal(other: Task) -> Callable[[], Awaitable[Response]]:
        fix = f"POST {task.scoring.example_body} to /invocations" if task.scoring else "start a second server"
        # Text Embeddings Inference has all its routes for every model, and answers 424 on the wrong one.
        status, kind = (424, "backend") if task.pools and other.pools else (404, "route")

        async def refuse() -> Response:
            cause = f"This route is for {other.title}, and this server's task is {task.title}"
            raise ApiError(status, kind, f"{cause}: {fix}")

        return refuse

    taken = {route.path for routes in (api.routes, api.get_routes) for route in routes}
    for name, other in APIS.items():
        for method, routes in (("POST", other.routes), ("GET", other.get_routes)):
            for path in (route.path for route in routes if route.path not in taken):
                owner = RANK if path == "/rerank" else TASKS[name]
                app.add_api_route(path, refusal(owner), methods=[method], include_in_schema=False)
                taken.add(path)


def _add_health(app: FastAPI, service: BaseService) -> None:
    async def health() -> Response:
        passes, details = await service.health.passes(), service.health_details()
        if passes:
            return JSONResponse(details) if details else Response()
        return JSONResponse({**ErrorReply(error="unhealthy", error_type="healthcheck"), **details}, 503)

    for path in ("/health", "/ping", "/"):
        gone = {"model": ErrorReply, "description": "The shard does not answer"}
        app.get(path, summary="Check the shard", response_class=Response, responses={503: gone})(health)
        app.head(path, include_in_schema=False)(health)


def _add_info(app: FastAPI, service: BaseService, api: Api) -> None:
    config, limits = service.config, service.limits
    described = {
        "model_id": config.model_id,
        "model_sha": config.model_sha,
        "model_dtype": service.shard.dtype,
        "model_device_type": service.shard.device_type,
        "model_pipeline_tag": config.task,
        "max_batch_size": limits.slots * (len(config.replica_sockets) or 1),
        "max_concurrent_requests": config.max_concurrent_requests,
        "max_client_batch_size": config.max_client_batch_size,
        "max_input_tokens": limits.max_input_tokens,
        **api.limits(service),
        "router": "neuron-shard",
        "version": __version__,
        "sha": commit(),
    }

    @app.get("/info", summary="Describe the model and the limits", response_model=api.info)
    async def info() -> object:
        return described


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    cause = (
        f"{error.detail}: {request.method:.20} {request.scope['path']:.200}. The routes are listed at /docs"
    )
    body = ApiError(error.status_code, "route", cause).body_for(request.scope, request_ids.request_id.get())
    return JSONResponse(body, error.status_code, error.headers)


async def _refusal(request: Request, error: ApiError) -> Response:
    body = error.body_for(request.scope, request_ids.request_id.get())
    return JSONResponse(body, error.status_for(request.scope))


def describe(app: FastAPI, api: Api, with_key: bool) -> Json:
    """The API's description. Routes read their own bodies, so FastAPI cannot work it out by itself."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    shapes = {
        ErrorReply,
        AnthropicErrorReply,
        *(shape for route in api.routes for shape in (route.body, route.reply, route.event)),
    }
    found, definitions = TypeAdapter.json_schemas(
        [(shape, "validation", TypeAdapter(shape)) for shape in shapes if shape is not None],
        ref_template="#/components/schemas/{model}",
    )
    schemas: dict[object, Json] = {shape: {"schema": schema} for (shape, _), schema in found.items()}
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(definitions["$defs"])
    for route in api.routes:
        operation = document["paths"][route.path]["post"]
        operation["requestBody"] = {"required": True, "content": {"application/json": schemas[route.body]}}
        operation["responses"] = _responses(route, schemas)
    if with_key:
        components["securitySchemes"] = {
            "api_key": {"type": "http", "scheme": "bearer"},
            "x_api_key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        for path in document["paths"].keys() - OPEN_PATHS:
            for operation in document["paths"][path].values():
                operation["security"] = [{name: []} for name in components["securitySchemes"]]
    for get_route in api.get_routes:
        _, path, variables = compile_path(get_route.path)
        document["paths"][path]["get"]["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in variables
        ]
    return document


def _responses(route: Route, schemas: dict[object, Json]) -> Json:
    forms = {"application/json": route.reply, "text/event-stream": route.event}
    content = {media_type: schemas[shape] for media_type, shape in forms.items() if shape is not None}
    responses = {"200": {"description": "The reply, or one event of a stream", "content": content}}
    is_anthropic = is_anthropic_path(route.path)
    error = {"application/json": schemas[AnthropicErrorReply if is_anthropic else ErrorReply]}
    for status, meaning in {**_REFUSALS, **(_FAILURES if route.runs_model else {})}.items():
        # Of the statuses that Anthropic's API merges, the last has the widest meaning.
        code = anthropic_status(status) if is_anthropic else status
        responses[str(code)] = {"description": meaning, "content": error}
    return responses
