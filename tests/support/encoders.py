"""The front of a task that generates nothing, in this process, before an encoder that a test can hold up."""

import tempfile
import threading
from contextlib import contextmanager
from dataclasses import replace

from launcher.front.routes import APIS
from launcher.front.server import bind, create_server
from launcher.http_config import HttpConfig
from shard.backends.load import load_encoder
from shard.checkpoint.spec import ModelSpec
from shard.engine.device import Device
from shard.engine.encoding import Encoding
from shard.server import start_server
from shard.wire.client import ShardClient
from tests.support.fronts import http_client
from tests.support.shards import wait_until


class Gated:
    def __init__(self, encoder):
        self.encoder, self.batches, self.open = encoder, [], threading.Event()
        self.capabilities = encoder.capabilities
        self.open.set()

    def encode(self, windows):
        self.batches.append(len(windows))
        assert self.open.wait(60)
        return self.encoder.encode(windows)


@contextmanager
def encoder_front(config, encoder=None, **fields):
    """An httpx client, with the encoder and the server as attributes."""
    encoder, embedding = Gated(encoder or load_encoder(config)), ModelSpec.of(config).outline.embedding
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, bind("127.0.0.1", 0) as listener:
        shard = start_server(
            Encoding(encoder, embedding, Device()), replace(config, socket_path=f"{scratch}/s")
        )
        with ShardClient(f"{scratch}/s") as channel:
            http = HttpConfig(f"{scratch}/s", "tiny", config.model_dir, task=config.task, **fields)
            server = create_server(APIS[config.task].service(http, channel))
            thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
            thread.start()
            try:
                wait_until(lambda: server.started)
                with http_client(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                    client.encoder, client.server, client.shard = encoder, server, shard
                    client.channel = channel
                    yield client
            finally:
                encoder.open.set()
                server.should_exit = True
                thread.join(60)
                shard.stop(0).wait()
