"""Gives each request an id, for its reply's headers and for the logs of the front and the shard."""

import re
import secrets
from collections.abc import Awaitable
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from launcher.front.core.errors import speaks_anthropic

HEADER = "x-request-id"
ANTHROPIC_HEADER = "request-id"
# Enough for UUIDs, base64 and load balancers' ids. Nothing in it can break a header or mislead in a log.
_ACCEPTABLE = re.compile(r"[A-Za-z0-9._:=/+@-]{1,128}")

request_id: ContextVar[str] = ContextVar("request_id", default="")


class RequestIds:
    """ASGI middleware. It keeps a caller's own id if that is acceptable."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get(HEADER, "")
        id_ = given if _ACCEPTABLE.fullmatch(given) else secrets.token_hex(16)
        request_id.set(id_)
        names = (HEADER, ANTHROPIC_HEADER) if speaks_anthropic(scope) else (HEADER,)
        added = [(name.encode(), id_.encode()) for name in names]

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *added]
            return send(message)

        await self._app(scope, receive, send_with_id)
