import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from launcher.front.routes import APIS
from launcher.front.server import bind_private, create_server
from launcher.http_config import HttpConfig
from launcher.process.private_server import Served
from neuron_shard import LLM, _session
from shard.wire.client import ShardClient
from tests.support.shards import wait_until


class ServerInThread:
    """In a PrivateServer's place: the real front, before a shard that the test runs."""

    def __init__(self, stack, config):
        self._config = config
        self._path = f"{stack.enter_context(tempfile.TemporaryDirectory(dir='/tmp'))}/http"
        self.service = APIS[config.task].service(config, stack.enter_context(ShardClient(config.socket_path)))
        self._server = create_server(self.service)
        listener = stack.enter_context(bind_private(self._path))
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()

    def wait_until_ready(self):
        wait_until(lambda: self._server.started)
        return Served(self._path, self._config.task, 4, "")

    def check(self):
        pass

    def close(self):
        self._server.should_exit = True
        self._thread.join(60)


@pytest.fixture(scope="module")
def llm_before():
    """`llm_before(shard, model_dir, **http_config)` is an LLM with no process, and its front's service."""
    with ExitStack() as stack:

        def start(shard, model_dir, **fields):
            config = HttpConfig(stack.enter_context(shard), "tiny", str(model_dir), **fields)
            server = ServerInThread(stack, config)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(_session, "PrivateServer", lambda *_: server)
                return stack.enter_context(LLM(Path(model_dir))), server.service

        yield start
