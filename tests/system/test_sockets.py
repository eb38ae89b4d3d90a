import os
import socket
import tempfile

import pytest

from shard.system.sockets import ensure_unused, is_listening
from shard.types import SetupError


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/socket-0"


def test_a_stale_socket_is_removed(path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(path)
    ensure_unused(path)
    assert not os.path.exists(path)


def test_a_live_socket_stays_even_when_its_backlog_is_full(path):
    with socket.socket(socket.AF_UNIX) as live:
        live.bind(path)
        live.listen(0)
        for _ in range(3):
            with pytest.raises(SetupError, match="Another server is listening"):
                ensure_unused(path)
            assert is_listening(path)
    assert os.path.exists(path)
    assert not is_listening(path)
    assert not is_listening(path + "-absent")


def test_another_kind_of_file_stays(path):
    with open(path, "w") as file:
        file.write("precious")
    with pytest.raises(SetupError, match="not a socket"):
        ensure_unused(path)
    assert os.path.getsize(path) == 8


@pytest.mark.parametrize(("suffix", "cause"), [("x" * 100, "longer than 103"), ("/below/socket", "missing")])
def test_an_unusable_path_is_named(path, suffix, cause):
    with pytest.raises(SetupError, match=f"{cause}.*--shard-uds-path"):
        ensure_unused(path + suffix)
