"""`python -m launcher.front`, as the launcher starts it."""

import os
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

from loguru import logger

from launcher.http_config import CONFIG_VARIABLE, HttpConfig
from shard.system.log_errors import withhold_stray_messages
from shard.system.logs import configure_logging
from shard.types import SetupError


def main() -> int:
    # uvicorn takes these over while it serves, and raises the signal again once it has drained.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    configure_logging(os.environ.get("LOG_LEVEL", "INFO"), "tgi")
    try:
        if CONFIG_VARIABLE not in os.environ:
            raise SetupError(f"{CONFIG_VARIABLE} is not set", "run `neuron-shard serve --router builtin`.")
        return _serve(HttpConfig.from_json(os.environ.pop(CONFIG_VARIABLE)))
    except SetupError as error:
        logger.error(str(error))
        return 1


def _serve(config: HttpConfig) -> int:
    # Imported only now, so that a signal during these slow imports is already a clean exit.
    from launcher.front.routes import APIS
    from launcher.front.server import bind, bind_private, create_server
    from shard.wire.client import ShardClient, ShardError

    socket_path = _first_to_answer(config.replica_sockets) if config.replica_sockets else config.socket_path
    listener = (
        bind_private(config.private_socket) if config.private_socket else bind(config.hostname, config.port)
    )
    with listener, ShardClient(socket_path) as client:
        try:
            server = create_server(APIS[config.task].service(config, client))
        except ShardError as error:
            cause = f"The front cannot start: {error}"
            raise SetupError(cause, "start the shard before the front.") from error
        withhold_stray_messages()
        server.run([listener])
    return 0 if server.started else 1


def _first_to_answer(sockets: Sequence[str]) -> str:
    """Any replica can say what the model is. Some may be down, and a frozen one still listens."""
    from shard.wire.client import ShardClient

    # Closing the clients ends the calls that are still waiting.
    with ThreadPoolExecutor(len(sockets)) as pool, ExitStack() as clients:
        calls = {pool.submit(clients.enter_context(ShardClient(path)).health): path for path in sockets}
        return next((calls[call] for call in as_completed(calls) if not call.exception()), sockets[0])


if __name__ == "__main__":
    sys.exit(main())
