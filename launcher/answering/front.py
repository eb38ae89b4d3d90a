"""`python -m launcher.answering.front SHARD_CONFIG_JSON`: the HTTP side of this task."""

import os
import signal
import sys
from contextlib import closing

from launcher.front.__main__ import CONFIG_VARIABLE
from launcher.http_config import HttpConfig
from shard.config import ShardConfig
from shard.jobs.frame import run_job
from shard.log_errors import withhold_stray_messages


def serve(shard_config_json: str) -> None:
    # uvicorn takes these over while it serves, and raises the signal again once it has drained.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    from launcher.answering.routes import create_answer_server
    from launcher.answering.service import AnswerService
    from launcher.front.server import bind
    from shard.answering.wire import EncoderClient

    config = HttpConfig.from_json(os.environ.pop(CONFIG_VARIABLE))
    with bind(config.hostname, config.port) as listener, closing(EncoderClient(config.socket_path)) as client:
        service = AnswerService(config, ShardConfig.from_json(shard_config_json), client)
        withhold_stray_messages()
        create_answer_server(service).run([listener])


if __name__ == "__main__":
    run_job(serve)
