"""A cap on connections, and a deadline for everything that a connection waits for from its client."""

import asyncio
import resource
import time
from collections import OrderedDict
from enum import Enum
from http import HTTPStatus
from typing import Any

import h11
from loguru import logger
from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from launcher import limits
from launcher.front.core.errors import ApiError, overloaded
from launcher.front.core.reply_writer import to_json

# asyncio accepts this many in one turn of the loop, and one that makes way for them is closed four turns on.
ACCEPTED_AT_ONCE = 8
_OTHER_DESCRIPTORS = 64  # for those, and for the process's own files and sockets
_KEPT_FROM_POSTS = 32  # connections, so that a health check always finds one
_READ_BYTES = 16_384  # little enough that parsing the worst of it delays nobody


class Wait(Enum):
    """What the server waits for a client to do."""

    REQUEST = "send a request"
    HEAD = "finish its headers"
    BODY = "finish its body"
    READ = "read its reply"


def connection_cap(max_concurrent_requests: int) -> int:
    wanted = max(limits.MAX_CONNECTIONS, 2 * max_concurrent_requests)
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return wanted
    cap = max(min(wanted, descriptors - _OTHER_DESCRIPTORS), ACCEPTED_AT_ONCE)
    if cap < min(wanted, max_concurrent_requests + _KEPT_FROM_POSTS):
        logger.warning(
            f"The limit of {descriptors} open files allows {cap} connections, too few for "
            f"--max-concurrent-requests {max_concurrent_requests}. Raise it with `ulimit -n`."
        )
    return cap


class Connections:
    """At the cap, a new connection takes the place of the one that has kept the server waiting longest."""

    def __init__(self, cap: int, payload_limit: int) -> None:
        self.payload_limit = payload_limit
        self.buffer = memoryview(bytearray(_READ_BYTES))  # shared: each read is copied out at once
        self._cap = cap
        self._open: set[Connection] = set()
        self._waiting: OrderedDict[Connection, None] = OrderedDict()  # the longest wait comes first

    @property
    def too_many_are_served(self) -> bool:
        return len(self._open) - len(self._waiting) > self._cap - min(_KEPT_FROM_POSTS, self._cap // 4)

    def add(self, connection: "Connection") -> None:
        self._open.add(connection)
        self._waiting[connection] = None
        if len(self._open) > self._cap:
            logger.warning(f"All {self._cap} connections are in use: closing the one that was slowest")
            next(iter(self._waiting)).end(ApiError(429, "overloaded", "The server has too many connections"))

    def update(self, connection: "Connection", is_waiting: bool) -> None:
        self._waiting.pop(connection, None)
        if is_waiting and connection in self._open:
            self._waiting[connection] = None

    def remove(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)

    def end_overdue(self) -> None:
        now = time.monotonic()
        for connection in list(self._waiting):
            connection.check_deadline(now)

    def end_all(self, error: ApiError) -> None:
        for connection in list(self._open):
            connection.end(error)


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's HTTP/1.1, which by itself waits for ever for a request to arrive or a reply to be read."""

    def __init__(self, all_connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._all = all_connections
        self._wait: Wait | None = Wait.REQUEST
        self._wait_cycle: object = None  # the request during which that wait began
        self._since = time.monotonic()
        self._received = 0  # bytes, during that wait

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that pause_writing tells of any byte left unsent
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.remove(self)
        self._unset_keepalive_if_required()  # after a reset, uvicorn's timer would keep the connection
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._all.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._has_sent_request() and self._unparsed() > limits.MAX_HEAD_BYTES:
            self.shutdown()  # after the reply; a client that pipelines then sends the rest again
        else:
            self._received += nbytes
            self.data_received(bytes(self._all.buffer[:nbytes]))
        if self._has_sent_request():
            self.flow.resume_reading()  # only a read can tell of a hang-up
        self._review()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._review()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._review()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._review()

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError(400, "validation", "The request is not valid HTTP/1.1"))

    def check_deadline(self, now: float) -> None:
        earned = min(self._received, self._all.payload_limit) / limits.BODY_BYTES_PER_SECOND
        assert self._wait is not None
        allowed = {
            Wait.REQUEST: limits.IDLE_SECONDS,
            Wait.HEAD: limits.HEAD_SECONDS,
            Wait.BODY: limits.BODY_SECONDS + earned,
            Wait.READ: limits.UNREAD_SECONDS,
        }[self._wait]
        if now - self._since <= allowed:
            return
        cause = f"The client did not {self._wait.value} within {allowed:.0f} s"
        if self._wait is not Wait.REQUEST:
            logger.warning(f"{cause}, so its connection is closed")
        self.end(ApiError(408, "timeout", cause))

    def end(self, error: ApiError) -> None:
        """Closes at once. A request that has no reply yet gets the error."""
        is_unanswered = self._wait is Wait.HEAD or self.conn.our_state is h11.SEND_RESPONSE
        self._all.remove(self)
        if is_unanswered and not self.transport.is_closing():
            has_head = self._wait is not Wait.HEAD
            request: Scope = dict(self.scope) if has_head else {"path": "", "headers": []}
            self.transport.write(_closing_reply(error, request))
        if self.cycle is not None:
            self.cycle.disconnected = True
        self.transport.abort()

    def _refuse(self, error: ApiError) -> None:
        logger.warning(f"A connection was closed with {error.status} ({error.error_type})")
        if self.conn.our_state is h11.IDLE:
            self._wait = Wait.HEAD  # even the first bytes of a request deserve an answer
        self.end(error)

    def _has_sent_request(self) -> bool:
        return self.conn.their_state not in (h11.IDLE, h11.SEND_BODY)

    def _unparsed(self) -> int:
        return len(self.conn.trailing_data[0])

    def _current_wait(self) -> Wait | None:
        if self.flow.write_paused:
            return Wait.READ
        if self.conn.their_state is h11.IDLE:
            return Wait.HEAD if self._unparsed() else Wait.REQUEST
        return None if self._has_sent_request() else Wait.BODY

    def _review(self) -> None:
        """Starts the clock when a wait begins, and refuses a request that passes a limit."""
        before, wait = self._wait, self._current_wait()
        is_new_request = self.cycle is not self._wait_cycle
        if is_new_request or wait is not before:
            self._wait, self._wait_cycle, self._since, self._received = wait, self.cycle, time.monotonic(), 0
            self._all.update(self, wait is not None)
        if self.transport.is_closing():
            return
        if (is_new_request and self._head_is_too_large()) or (
            wait is Wait.HEAD and self._unparsed() > limits.MAX_HEAD_BYTES
        ):
            most = f"{limits.MAX_HEADERS} headers and {limits.MAX_HEAD_BYTES} bytes"
            self._refuse(ApiError(431, "validation", f"A request's head must have at most {most}"))
        elif wait is None and (is_new_request or before is Wait.BODY) and self._is_one_post_too_many():
            self._refuse(overloaded())

    def _head_is_too_large(self) -> bool:
        size = len(self.scope["raw_path"]) + len(self.scope["query_string"])
        size += sum(len(name) + len(value) for name, value in self.headers)
        return len(self.headers) > limits.MAX_HEADERS or size > limits.MAX_HEAD_BYTES

    def _is_one_post_too_many(self) -> bool:
        return self.scope["method"] == "POST" and self._all.too_many_are_served


def _closing_reply(error: ApiError, request: Scope) -> bytes:
    body, code = to_json(error.body_for(request, None)), error.status_for(request)
    status = f"HTTP/1.1 {code} {HTTPStatus(code).phrase}"
    headers = ["content-type: application/json", f"content-length: {len(body)}", "connection: close"]
    return "\r\n".join([status, *headers, "", body]).encode()
