"""One POST from start to end: it is answered, it fails, its client hangs up, or the server stops."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from loguru import logger
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from launcher.chat.errors import ChatError
from launcher.front.core.base_service import BaseService
from launcher.front.core.bodies import Document
from launcher.front.core.callers import Caller
from launcher.front.core.errors import ApiError, chat_error, invalid, overloaded, shutting_down
from launcher.front.core.memory_budget import Reserve
from launcher.front.core.reply_writer import Reply
from launcher.front.core.request_ids import request_id
from launcher.limits import TooManyValuesError, read_json
from shard.system.log_errors import without_message

KEEP_ALIVE_SECONDS = 15.0

Handler = Callable[[Any, Document, Reply], Awaitable[None]]  # it takes its task's service
_BYTES_PER_VALUE = 100  # about what a parsed value takes


class Exchange(Response):
    """Runs a route's handler, and cancels it once its reply can no longer be delivered."""

    def __init__(self, service: BaseService, handler: Handler, counted: bool) -> None:
        super().__init__()
        self._service: BaseService = service
        self._handler = partial(handler, service)
        self._counted = counted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        metrics, tracing = self._service.metrics, self._service.tracing
        if self._counted:
            metrics.requests.inc()
        request = Request(scope, receive)
        traced = (
            tracing.request(scope["path"], request.headers, request_id.get()) if tracing else nullcontext()
        )
        with (
            self._service.memory.share() as reserve,
            self._service.output_budget.share() as for_output,
            traced,
        ):
            reply = Reply(scope, send, reserve)
            failure = await self._attempt(request, reply, for_output)
            await reply.finish()
            if tracing and failure:
                tracing.mark_failed(failure)
        if self._counted:
            (metrics.failures.labels(failure) if failure else metrics.successes).inc()

    async def _attempt(self, request: Request, reply: Reply, for_output: Reserve) -> str | None:
        """The type of the failure, if there was one."""
        subject = f"Request {request_id.get()}: POST {request.scope['path']}"
        try:
            document = await read_request(self._service, request, reply.reserve, for_output)
            await self._answer(document, request, reply)
        except ClientDisconnect:
            logger.info(f"{subject} ended early: the client hung up")
            return "dropped"
        except Exception as cause:
            error = _report(subject, cause, request.scope)
            await reply.fail(error)
            # The traceback leads to the request's body and back to the error, in a cycle that would
            # keep the body until the next full garbage collection.
            cause.__traceback__ = None
            return error.error_type
        return None

    async def _answer(self, document: Document, request: Request, reply: Reply) -> None:
        work = asyncio.ensure_future(self._handler(document, reply))
        hang_up = asyncio.ensure_future(request.receive())  # all that can follow the body
        cut_off, displaced = self._service.cut_off, document.caller.displaced
        possible: list[asyncio.Future[Any]] = [work, hang_up, cut_off, displaced]
        try:
            while not work.done():
                if hang_up.done():
                    raise ClientDisconnect
                if cut_off.done() and not reply.is_settled:
                    raise shutting_down()
                if displaced.done() and not reply.is_settled:
                    raise overloaded()
                endings = [each for each in possible if not each.done()]
                ended, _ = await asyncio.wait(
                    endings, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if not ended:
                    await reply.keep_alive()
            work.result()
        finally:
            work.cancel()
            hang_up.cancel()


def _report(subject: str, cause: Exception, request: Scope) -> ApiError:
    """Logs a failure without its message, which may quote the prompt."""
    if isinstance(cause, ChatError):
        cause = chat_error(cause)
    if isinstance(cause, ApiError):
        logger.warning(f"{subject} failed with {cause.status_for(request)} ({cause.error_type})")
        return cause
    logger.error(f"{subject} failed with an unexpected {without_message(cause)}")
    return ApiError(500, "incomplete_generation", "Incomplete generation")


async def read_request(
    service: BaseService, request: Request, reserve: Reserve, reserve_output: Reserve
) -> Document:
    """The way in from one client: its body, and who it is from."""
    body = await _read_body(request, service.config.payload_limit, reserve)
    try:
        # A byte costs about a fiftieth as much to parse as to tokenise.
        value, values = await service.compute(len(body) // 50, partial(read_json, body))
    except TooManyValuesError as error:
        raise invalid(str(error)) from None
    except ValueError as error:
        raise ApiError(400, "validation", f"Failed to parse the request body as JSON: {error}") from None
    reserve(values * _BYTES_PER_VALUE)
    address = request.client.host if request.client else ""
    return Document(value, len(body), Caller.of(service.config, address, value, reserve_output))


async def _read_body(request: Request, limit: int, reserve: Reserve) -> bytes:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise ApiError(415, "validation", "Expected request with `Content-Type: application/json`")
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    async for chunk in request.stream():
        _check_size(len(body) + len(chunk), limit)
        reserve(len(chunk))
        body += chunk
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, "validation", f"The request body exceeds the payload limit of {limit} bytes")
