"""One POST from start to end: the key, the body, a plain or streamed reply, errors and hang-ups.

It speaks ASGI directly, so that a streamed token costs one write and little else.
"""

import asyncio
import hmac
import json
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping

import pydantic_core
from loguru import logger
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from launcher.front.bodies import Document
from launcher.front.errors import ApiError
from launcher.front.service import Service

KEEP_ALIVE_SECONDS = 15.0

_to_escaped_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def to_json(content: object) -> str:
    """ASCII only: some clients split a stream at every Unicode line separator."""
    text = pydantic_core.to_json(content)  # several times faster, but older releases cannot escape
    return text.decode() if text.isascii() else _to_escaped_json(content)


class Reply:
    """The way back to one client."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._streaming = False
        self._openai = False
        self._quiet = True

    async def json(
        self, content: object, headers: Mapping[str, str] | None = None, status: int = 200
    ) -> None:
        await self.json_text(to_json(content), headers, status)

    async def json_text(self, text: str, headers: Mapping[str, str] | None = None, status: int = 200) -> None:
        await self._start(status, "application/json", {"content-length": str(len(text)), **(headers or {})})
        await self._write(text, more=False)

    async def start_stream(self, headers: Mapping[str, str], openai: bool = False) -> None:
        """From here on the status is 200, and an error is an event."""
        self._streaming, self._openai = True, openai
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        await self._start(200, "text/event-stream", {**unbuffered, **headers})

    def events(self, events: Iterable[object]) -> Awaitable[None]:
        self._quiet = False
        return self._write("".join([f"data: {to_json(event)}\n\n" for event in events]))

    async def keep_alive(self) -> None:
        """Keeps proxies from closing a stream that has been silent since the last call."""
        if self._streaming and self._quiet:
            await self._write(":\n\n")
        self._quiet = True

    async def fail(self, error: ApiError) -> None:
        if not self._streaming:
            challenge = {"www-authenticate": "Bearer"} if error.status == 401 else None
            await self.json(error.body(), challenge, error.status)
        elif self._openai:
            await self.events([{"error": {"message": str(error), "http_status_code": error.status}}])
        else:
            await self.events([error.body()])

    async def finish(self) -> None:
        if self._streaming:
            self._streaming = False
            await self._write("data: [DONE]\n\n" if self._openai else "", more=False)

    def _start(self, status: int, content_type: str, headers: Mapping[str, str]) -> Awaitable[None]:
        raw = Headers({"content-type": content_type, **headers}).raw
        return self._send({"type": "http.response.start", "status": status, "headers": raw})

    def _write(self, text: str, more: bool = True) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})


Handler = Callable[[Service, Document, Reply], Awaitable[None]]


class Exchange(Response):
    def __init__(self, service: Service, handler: Handler, counted: bool) -> None:
        super().__init__()
        self._service = service
        self._handler = handler
        self._counted = counted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send)
        try:
            await self._answer(Request(scope, receive), reply)
            failure = None
        except ClientDisconnect:
            logger.info(f"POST {scope['path']} ended early: the client hung up")
            failure = "dropped"
        except Exception as cause:
            error = _report(scope["path"], cause)
            failure = error.error_type
            await reply.fail(error)
        if self._counted:
            metrics = self._service.metrics
            (metrics.failures.labels(failure) if failure else metrics.successes).inc()
        await reply.finish()

    async def _answer(self, request: Request, reply: Reply) -> None:
        if self._counted:
            self._service.metrics.requests.inc()
        config = self._service.config
        _check_key(request.headers, config.api_key)
        document = await _read_json(request, config.payload_limit)
        work = asyncio.ensure_future(self._handler(self._service, document, reply))
        hang_up = asyncio.ensure_future(request.receive())  # all that can follow the body
        try:
            while not (work.done() or hang_up.done()):
                finished, _ = await asyncio.wait(
                    [work, hang_up], timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if not finished:
                    await reply.keep_alive()
            if not work.done():
                raise ClientDisconnect
            work.result()
        finally:
            work.cancel()
            hang_up.cancel()


def _report(path: str, cause: Exception) -> ApiError:
    """Logs a failure without its message, which may quote the prompt."""
    if isinstance(cause, ApiError):
        logger.warning(f"POST {path} failed with {cause.status} ({cause.error_type})")
        return cause
    frames = "".join(traceback.format_tb(cause.__traceback__))
    logger.error(f"POST {path} failed with an unexpected {type(cause).__name__}:\n{frames}")
    return ApiError(500, "incomplete_generation", "Incomplete generation")


def _check_key(headers: Headers, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), api_key.encode()):
        raise ApiError(401, "unauthorized", "Send the server's API key as `Authorization: Bearer KEY`")


async def _read_json(request: Request, limit: int) -> Document:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise ApiError(415, "validation", "Expected request with `Content-Type: application/json`")
    too_large = ApiError(413, "validation", f"The request body exceeds the payload limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    try:
        value = pydantic_core.from_json(bytes(body), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, "validation", f"Failed to parse the request body as JSON: {error}") from None
    return Document(value, len(body))
