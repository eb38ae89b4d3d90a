"""The listening socket, and uvicorn from its start to the end of its drain."""

import asyncio
import logging
import socket
from functools import partial
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from loguru import logger

from launcher.front.app import create_app
from launcher.front.connections import ACCEPTED_AT_ONCE, Connection, Connections, connection_cap
from launcher.front.core.base_service import BaseService
from launcher.front.core.errors import shutting_down
from launcher.limits import IDLE_SECONDS, MAX_HEAD_BYTES
from shard.system.log_errors import without_message
from shard.types import SetupError

_BACKLOG = 2048
_DEADLINE_CHECK_SECONDS = 0.25
_FAREWELL_SECONDS = 0.3  # for the last events to be written, once the drain is over


def bind(hostname: str, port: int) -> socket.socket:
    listener = None
    try:
        # asyncio turns Nagle's delay off only on sockets that name their protocol, as these do.
        family, kind, protocol, _, address = socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener is not None:
            listener.close()
        cause = f"Cannot listen on {hostname} port {port}: {error.strerror}"
        raise SetupError(cause, "choose another --port or --hostname.") from error
    return listener


def bind_private(path: str) -> socket.socket:
    """The path is in a folder that only this user can enter."""
    Path(path).unlink(missing_ok=True)  # that of a front which died
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    return listener


def create_server(service: BaseService) -> uvicorn.Server:
    """Once told to exit, it takes no new connection and gives its requests `drain_seconds` to finish."""
    for name in ("uvicorn", "asyncio", "opentelemetry"):
        library_log = logging.getLogger(name)
        library_log.handlers, library_log.propagate = [_ToLoguru()], False
    return _Server(create_app(service), service)


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, service: BaseService) -> None:
        self._service = service
        cap = connection_cap(service.config.max_concurrent_requests)
        self._connections = Connections(cap, service.config.payload_limit)
        settings = uvicorn.Config(
            app,
            loop="asyncio",
            http=partial(Connection, self._connections),  # type: ignore[arg-type]
            backlog=ACCEPTED_AT_ONCE,
            h11_max_incomplete_event_size=2 * MAX_HEAD_BYTES,  # a Connection refuses first, and says why
            lifespan="on",
            ws="none",
            log_config=None,
            log_level="error",  # its only warnings are about clients, and Connection has its own
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=int(IDLE_SECONDS),
        )
        super().__init__(settings)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # To asyncio, `backlog` is both the kernel's queue and how many it accepts at once.
        for listener in sockets or ():
            listener.listen(_BACKLOG)
        self._check_deadlines()

    def _check_deadlines(self) -> None:
        asyncio.get_running_loop().call_later(_DEADLINE_CHECK_SECONDS, self._check_deadlines)
        self._connections.end_overdue()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if (seconds := self._service.config.drain_seconds) is not None:
            asyncio.get_running_loop().call_later(seconds, self._cut_off)
        await super().shutdown(sockets)

    def _cut_off(self) -> None:
        if self.server_state.tasks:
            seconds = self._service.config.drain_seconds
            logger.warning(f"Requests that were still running after {seconds:g} s were cut off")
        self._service.cut_off.set_result(None)
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._connections.end_all, shutting_down())


class _ToLoguru(logging.Handler):
    """Leaves out an exception's message and asyncio's details, which may quote a request."""

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().partition("\n")[0]
        if record.exc_info and (error := record.exc_info[1]):
            text += f": {without_message(error)}"
        logger.log(record.levelname, text)
