import socket
from pathlib import Path

import pytest

from launcher.process.shard_process import SocketClaim
from launcher.process.signals import StopSignals
from launcher.process.supervisor import Supervisor
from shard.config import ShardConfig
from shard.types import SetupError


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    return "shard-0"


@pytest.fixture
def claim(path):
    claim = SocketClaim(path)
    yield claim
    claim.release()


def start_shard(path):
    Supervisor(StopSignals(True)).start_shard(ShardConfig("model", socket_path=path))


def start_replicas(path):
    Supervisor(StopSignals(True)).start_replicas(ShardConfig("model", socket_path=path, backend="cpu"), 2)


@pytest.mark.parametrize("start", [SocketClaim, start_shard, start_replicas])
def test_a_server_that_is_refused_leaves_the_place_of_a_replica_that_is_down(claim, path, start):
    claim.keep_place()
    with pytest.raises(SetupError, match="for a shard that is not up"):
        start(path)
    assert Path(path).is_socket()


def test_a_server_that_listens_is_named_as_such(claim, path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        with pytest.raises(SetupError, match="Another server is listening"):
            SocketClaim(path)


def test_a_path_that_cannot_be_used_says_why_and_leaves_no_lock(path, tmp_path):
    Path(path).touch()
    with pytest.raises(SetupError, match="is not a socket"):
        SocketClaim(path)
    with pytest.raises(SetupError, match="missing or not writable"):
        SocketClaim(f"nowhere/{path}")
    assert [each.name for each in tmp_path.iterdir()] == [path]
