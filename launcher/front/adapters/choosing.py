"""Gives each request its own view of the adapters, with the one that SageMaker's header names."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.front.core.base_service import BaseService
from launcher.front.core.errors import invalid
from launcher.front.core.reply_writer import Reply
from launcher.front.core.served_model import ADAPTER_HEADER
from launcher.front.core.service import Service


class Choosing:
    """ASGI middleware, so that no route can overlook the header."""

    def __init__(self, app: ASGIApp, service: BaseService) -> None:
        self._app = app
        self._model = service.model if isinstance(service, Service) else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        named = header_text(Headers(scope=scope), ADAPTER_HEADER)
        if self._model:
            with self._model.for_request(named):
                await self._app(scope, receive, send)
        elif named:
            refusal = invalid(f"{ADAPTER_HEADER} names an adapter, and only text generation has any")
            await Reply(scope, send).fail(refusal)
        else:
            await self._app(scope, receive, send)


def header_text(headers: Headers, name: str) -> str:
    """Starlette reads a header as Latin-1, and clients send UTF-8. Repeats are joined, as HTTP has it."""
    return ", ".join(headers.getlist(name)).encode("latin-1").decode(errors="replace")
