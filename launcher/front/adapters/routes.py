"""The routes. They are not an `Exchange`, since a change goes on to its end when its client hangs up."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from loguru import logger
from pydantic import ConfigDict, Field
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from launcher.front.adapters.choosing import Choosing, header_text
from launcher.front.core.adapter_keeper import AdapterKeeper, not_loaded, refused
from launcher.front.core.base_service import BaseService
from launcher.front.core.bodies import Body, BodyT, Count, parse
from launcher.front.core.errors import ApiError
from launcher.front.core.request_ids import request_id
from launcher.front.core.request_lifetime import read_request
from launcher.front.core.served_model import Adapter
from launcher.front.core.service import Service

_ALIAS_HEADER = "X-Amzn-SageMaker-Adapter-Alias"  # what SageMaker's user calls the adapter


class LoadBody(Body):
    lora_name: str
    lora_path: str = Field(description="A folder in --adapter-root, as a whole path or from there.")
    load_inplace: bool = Field(default=False, description="Replace any adapter of this name.")

    neutral = {"is_3d_lora_weight": (False,)}  # noqa: RUF012


class UnloadBody(Body):
    lora_name: str

    ignored = frozenset({"lora_int_id", "lora_path"})  # as in vLLM


class UpdateBody(Body):
    model_config = ConfigDict(strict=False)  # as SageMaker's own containers take "true" for true

    src: str | None = Field(default=None, description="A folder in --adapter-root, to load in its place.")
    preload: bool = Field(default=True, description="Every adapter is loaded at once.")
    pin: bool = Field(default=False, description="No adapter is ever evicted.")


class RegisterBody(UpdateBody):
    name: str
    src: str = Field(description="A folder in --adapter-root, as a whole path or from there.")


class Page(Body):
    limit: Count = Field(default=100, ge=1)
    next_page_token: Count = 0


class _Routes:
    def __init__(self, service: Service, keeper: AdapterKeeper) -> None:
        self._service, self._keeper = service, keeper

    async def load_lora_adapter(self, request: Request) -> Response:
        body = await self._body(LoadBody, request)
        await self._keeper.load(body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload_lora_adapter(self, request: Request) -> Response:
        body = await self._body(UnloadBody, request)
        await self._keeper.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    async def register_adapter(self, request: Request) -> Response:
        body = await self._body_or_query(RegisterBody, request)
        await self._keeper.load(body.name, body.src, replaces=False)
        return _status(request, body.name, "registered")

    async def update_adapter(self, request: Request) -> Response:
        body, name = await self._body_or_query(UpdateBody, request), self._named(request).version.name
        if body.src is not None:
            await self._keeper.load(name, body.src, replaces=True)
        return _status(request, name, "updated")

    async def unregister_adapter(self, request: Request) -> Response:
        await self._keeper.unload(name := request.path_params["name"])
        return _status(request, name, "unregistered")

    async def describe_adapter(self, request: Request) -> Response:
        return JSONResponse(_description(self._named(request)))

    async def list_adapters(self, request: Request) -> Response:
        page, adapters = _query(Page, request), list(self._service.model.adapters.values())
        end = page.next_page_token + page.limit
        more = {"nextPageToken": str(end)} if end < len(adapters) else {}
        return JSONResponse({**more, "adapters": [*map(_description, adapters[page.next_page_token : end])]})

    def _named(self, request: Request) -> Adapter:
        if (name := request.path_params["name"]) not in self._service.model.adapters:
            raise not_loaded(name)
        return self._service.model.adapters[name]

    async def _body(self, shape: type[BodyT], request: Request) -> BodyT:
        if request.query_params:
            raise refused("Send the parameters in the JSON body, and none in the URL")
        with self._service.memory.share() as reserve:
            document = await read_request(self._service, request, reserve, reserve)
        return _parsed(shape, document.value)

    async def _body_or_query(self, shape: type[BodyT], request: Request) -> BodyT:
        """LMI takes them in the URL. So could any web page, which needs no leave to POST without JSON."""
        if not request.query_params or "origin" in request.headers:
            return await self._body(shape, request)
        async for chunk in request.stream():
            if chunk:
                raise refused("Send the parameters in the URL or in a JSON body, and not in both")
        return _query(shape, request)


def _query(shape: type[BodyT], request: Request) -> BodyT:
    return _parsed(shape, dict(request.query_params), is_text=True)


def _parsed(shape: type[BodyT], document: object, is_text: bool = False) -> BodyT:
    try:
        return parse(shape, document, is_text)
    except ApiError as error:
        raise refused(str(error)) from None


def _description(adapter: Adapter) -> dict[str, object]:
    return {"name": adapter.version.name, "src": adapter.version.src, "preload": True, "pin": True}


def _status(request: Request, name: str, done: str) -> Response:
    return JSONResponse({"status": f"Adapter {header_text(request.headers, _ALIAS_HEADER) or name} {done}"})


_Handler = Callable[[_Routes, Request], Awaitable[Response]]
_ROUTES: tuple[tuple[str, str, _Handler, type[Body] | None, str], ...] = (
    ("POST", "/v1/load_lora_adapter", _Routes.load_lora_adapter, LoadBody, "Load an adapter (vLLM)"),
    ("POST", "/v1/unload_lora_adapter", _Routes.unload_lora_adapter, UnloadBody, "Unload an adapter (vLLM)"),
    ("POST", "/adapters", _Routes.register_adapter, RegisterBody, "Load an adapter (SageMaker)"),
    ("GET", "/adapters", _Routes.list_adapters, None, "List the adapters (SageMaker)"),
    ("POST", "/adapters/{name:path}/update", _Routes.update_adapter, UpdateBody, "Replace it (SageMaker)"),
    ("GET", "/adapters/{name:path}", _Routes.describe_adapter, None, "Describe an adapter (SageMaker)"),
    ("DELETE", "/adapters/{name:path}", _Routes.unregister_adapter, None, "Unload an adapter (SageMaker)"),
)


def add_adapter_routes(app: FastAPI, service: BaseService) -> None:
    """Before any middleware that should come first, such as the check of the API key."""
    app.add_middleware(Choosing, service=service)
    for method, path, handler, body, summary in _ROUTES:
        described: dict[str, object] = {
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in compile_path(path)[2]
            ]
        }
        if body:
            described["requestBody"] = {"content": {"application/json": {"schema": body.model_json_schema()}}}
        app.add_api_route(
            path,
            _endpoint(service, handler),
            methods=[method],
            summary=summary,
            operation_id=handler.__name__,
            openapi_extra=described,
            include_in_schema=service.config.adapter_store is not None,
        )


def _endpoint(service: BaseService, handler: _Handler) -> Callable[[Request], Awaitable[Response]]:
    async def attempt(request: Request) -> Response:
        if not isinstance(service, Service):
            raise ApiError(404, "route", "Only a server for text generation has adapters")
        if service.keeper is None:
            raise ApiError(
                404,
                "route",
                "Adapters cannot be changed while this server runs: start it with --adapter-root, "
                "the folder that they may come from",
            )
        return await handler(_Routes(service, service.keeper), request)

    async def answer(request: Request) -> Response:
        try:
            return await attempt(request)
        except ClientDisconnect:
            return Response(status_code=400)
        except ApiError as error:
            subject = f"Request {request_id.get()}: {handler.__name__}"
            logger.warning(f"{subject} failed with {error.status} ({error.error_type})")
            return _failure(error)

    return answer


def _failure(error: ApiError) -> Response:
    """In vLLM's form, which its SageMaker image also gives. No client of TGI calls these routes."""
    kind = "InvalidUserInput" if error.status < 500 else "InternalServerError"
    kind = "NotFoundError" if error.status == 404 else kind
    described = {"message": str(error), "type": kind, "param": None, "code": error.status}
    return JSONResponse({"error": described, "error_type": error.error_type}, error.status)
