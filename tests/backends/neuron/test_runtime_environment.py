"""One timeout for a call on the device, and what is said when the runtime ends one."""

import os
import re
from unittest import mock

import pytest

from shard.backends.neuron.failures import explained
from shard.backends.neuron.runtime import (
    EXEC_TIMEOUT,
    MEETING_POINT,
    _claim_port,
    _port_claims,
    choose_meeting_point,
    runtime_environment,
)
from shard.config import ShardConfig
from shard.system.neuron_device import memory_in_use
from shard.types import SetupError


@pytest.mark.parametrize(
    ("theirs", "seconds", "seen", "conflicts"),
    [
        (None, 120.0, "120", False),
        ("", 0.2, "1", False),
        ("120", 120.0, "120", False),
        ("30", 120.0, "30", True),
    ],
)
def test_the_device_timeout_is_the_runtime_s_too(monkeypatch, logs, theirs, seconds, seen, conflicts):
    given = {} if theirs is None else {EXEC_TIMEOUT: theirs}
    monkeypatch.setattr(os, "environ", dict(given))
    with runtime_environment(ShardConfig("", device_timeout=seconds)):
        assert os.environ[EXEC_TIMEOUT] == seen
    assert os.environ == given
    assert any(f"{EXEC_TIMEOUT} is '30' and --device-timeout is 120" in line for line in logs) == conflicts


@pytest.mark.parametrize(
    ("words", "explanation"),
    [
        ("Failed to execute the model status=5 message=Timeout Exceeded", r"--device-timeout \(now 120\)"),
        ("Failed to execute the model status=1006", "an index that is out of range"),
        ("something new", "^The native engine failed on"),
    ],
)
def test_a_call_that_the_runtime_ended_is_explained(words, explanation):
    with pytest.raises(SetupError, match=explanation), explained(ShardConfig(""), "The native engine"):
        raise RuntimeError(words)


@pytest.mark.parametrize(
    ("theirs", "cores", "seen"),
    [(None, 2, r"localhost:\d+"), ("", 2, r"localhost:\d+"), ("a:1", 2, "a:1"), ("", 1, "None")],
)
def test_cores_meet_at_a_free_port_unless_the_user_names_one(theirs, cores, seen):
    with mock.patch.dict(os.environ, {} if theirs is None else {MEETING_POINT: theirs}):
        choose_meeting_point(ShardConfig("", num_cores=cores))
        assert re.fullmatch(seen, str(os.environ.get(MEETING_POINT)))


def test_shards_on_one_host_never_choose_the_same_port():
    assert len({_claim_port() for _ in range(400)}) == 400
    while _port_claims:
        _port_claims.pop().close()


@pytest.mark.parametrize(("visible", "used"), [("", 31), ("2-3", 11), ("0-1", None)])
def test_memory_is_read_only_from_cores_that_are_ours(tmp_path, monkeypatch, visible, used):
    monkeypatch.setenv("NEURON_SHARD_HOST_ROOT", str(tmp_path))
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", visible)
    (tmp_path / "dev").mkdir()
    for device in (1, 3, 5):
        folder = (
            tmp_path / f"sys/devices/virtual/neuron_device/neuron{device}/neuron_core1/stats/memory_usage"
        )
        (folder / "device_mem").mkdir(parents=True)
        (folder / "device_mem/total").write_text(f"{device}1\n")
        (tmp_path / f"dev/neuron{min(device, 3)}").touch()
    assert memory_in_use() == used
