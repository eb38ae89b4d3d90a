"""The API's description. Routes read their own bodies, so FastAPI cannot work it out by itself."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter
from starlette.routing import compile_path

from launcher.front.core.access import OPEN_PATHS
from launcher.front.core.errors import AnthropicErrorReply, ErrorReply, anthropic_status, is_anthropic_path
from launcher.front.routes import Api, Route

Json = dict[str, Any]

_REFUSALS = {
    400: "The body is not JSON",
    401: "The API key is missing or wrong",
    413: "The body exceeds the payload limit",
    415: "The content type is not application/json",
    422: "The request is not valid",
}
_FAILURES = {424: "The shard failed", 429: "The queue is full"}


def describe(app: FastAPI, api: Api, with_key: bool) -> Json:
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
