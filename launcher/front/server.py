"""The listening socket and uvicorn."""

import logging
import socket

import uvicorn
from loguru import logger

from launcher.front.app import create_app
from launcher.front.service import Service
from shard.types import SetupError

# Longer than a load balancer keeps an idle connection, so that it never sends on one that we are closing.
_IDLE_CONNECTION_SECONDS = 620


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


def create_server(service: Service) -> uvicorn.Server:
    """Once told to exit, it takes no new connection and finishes the requests that it has."""
    logging.getLogger("uvicorn").handlers = [_ToLoguru()]
    settings = uvicorn.Config(
        create_app(service),
        lifespan="on",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
    )
    return uvicorn.Server(settings)


class _ToLoguru(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger.log(record.levelname, self.format(record))
