"""Several replicas inside the test's own process."""

import tempfile
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from shard.config import ShardConfig
from shard.engine.engine import Engine
from shard.replicas.identity import Identity, socket_paths
from shard.replicas.lockstep import Lockstep
from shard.server import start_server
from tests.support.backends import AppendingBackend
from tests.support.shards import make_engine


class Replica(NamedTuple):
    socket_path: str
    engine: Engine
    backend: object
    server: object


@contextmanager
def running_replicas(model_dir, count=3, load=AppendingBackend, **fields):
    with tempfile.TemporaryDirectory(prefix="shard") as folder, ExitStack() as stack:
        sockets, replicas = socket_paths(f"{folder}/socket-0", count), []
        for number, path in enumerate(sockets):
            engine, backend = make_engine(model_dir, load, **fields)
            lockstep = Lockstep(engine, Identity(number, sockets))
            server = start_server(engine, ShardConfig("", socket_path=path), lockstep)
            stack.callback(engine.device.close)
            stack.callback(lambda server=server: server.stop(None).wait())
            replicas.append(Replica(path, engine, backend, server))
        yield replicas
