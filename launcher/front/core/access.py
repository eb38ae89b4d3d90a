"""Who may call at all: the API key, and web pages that pose as the server's own origin."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from loguru import logger
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.front.core.base_service import BaseService
from launcher.front.core.errors import ApiError
from launcher.front.core.reply_writer import Reply
from launcher.front.core.request_ids import request_id

OPEN_PATHS = ("/health", "/ping", "/metrics")  # for probes and scrapers. They name no model or adapter


class Access:
    """ASGI middleware, so that a new route is closed unless it is listed above."""

    def __init__(self, app: ASGIApp, service: BaseService) -> None:
        self._app = app
        self._config, self._metrics = service.config, service.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            headers = Headers(scope=scope)
            if error := self._refusal(headers):
                logger.warning(f"Request {request_id.get()} failed with {error.status} ({error.error_type})")
                if scope["method"] == "POST":
                    self._metrics.requests.inc()
                    self._metrics.failures.labels(error.error_type).inc()
                await Reply(scope, send).fail(error)
                return
        await self._app(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if (key := self._config.api_key) is not None:
            if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in _keys(headers)):
                cause = "Send the server's API key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
                return ApiError(401, "unauthorized", cause)
        elif self._is_rebound(headers.get("origin", ""), headers.get("host", "")):
            cause = "A web page may call this server only if --cors-allow-origin names its origin"
            return ApiError(403, "origin", cause)
        return None

    def _is_rebound(self, origin: str, host: str) -> bool:
        """A page whose own name was pointed at this machine (DNS rebinding) needs no CORS to read replies."""
        if not host or origin.partition("://")[2] != host or not _is_loopback(self._config.hostname):
            return False
        return not ({origin, "*"} & set(self._config.cors_allow_origin) or _is_local_origin(origin))


def _keys(headers: Headers) -> list[str]:
    """Either will do: Anthropic's clients may send both, with one of them meant for another server."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [*[token] * (scheme.lower() == "bearer"), *headers.getlist("x-api-key")[:1]]


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def _is_local_origin(origin: str) -> bool:
    try:
        return _is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False
