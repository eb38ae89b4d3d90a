import pytest

from launcher.process import replicas as replica_shares
from launcher.process.replicas import share_of
from shard.config import ShardConfig
from shard.types import SetupError

VISIBLE, COUNT = "NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"


def shares(variable, cores=2, backend="neuron", **environ):
    config = ShardConfig("", backend=backend, num_cores=cores)
    return [share_of(number, 3, config, environ).get(variable) for number in range(3)]


@pytest.mark.parametrize(
    ("cores", "environ", "expected"),
    [
        (8, {}, ["0-7", "8-15", "16-23"]),
        (1, {COUNT: "0"}, ["0", "1", "2"]),
        (2, {VISIBLE: "4-11"}, ["4-5", "6-7", "8-9"]),
        (1, {VISIBLE: '"12,10,11"', COUNT: "3"}, ["10", "11", "12"]),
        (2, {COUNT: "10"}, [None] * 3),
    ],
)
def test_each_replica_has_cores_of_its_own_among_the_users(cores, environ, expected):
    assert shares(VISIBLE, cores, **environ) == expected
    assert shares(COUNT, cores, **environ) == [str(cores)] * 3


def test_no_replica_strays_outside_the_users_range():
    with pytest.raises(SetupError, match="3 replicas of 2 cores do not fit"):
        shares(VISIBLE, **{VISIBLE: "4-8"})


@pytest.mark.parametrize(("cpus", "expected"), [(8, "332"), (2, "111")])
def test_the_cpu_is_divided_unless_the_user_names_a_thread_count(monkeypatch, cpus, expected):
    monkeypatch.setattr(replica_shares, "thread_count", lambda _: cpus)
    assert shares("OMP_NUM_THREADS", backend="cpu") == list(expected)
    assert shares("OMP_NUM_THREADS", backend="cpu", OMP_NUM_THREADS="5") == ["5"] * 3
    assert shares(VISIBLE, backend="cpu") == [None] * 3


@pytest.mark.parametrize(("first", "expected"), [(0, ["0-1", "2-3", "4-5"]), (4, [None] * 3)])
def test_in_a_container_with_later_devices_the_runtime_finds_the_cores(
    tmp_path, monkeypatch, first, expected
):
    monkeypatch.setenv("NEURON_SHARD_HOST_ROOT", str(tmp_path))
    (tmp_path / "dev").mkdir()
    for number in range(first, first + 4):
        (tmp_path / f"dev/neuron{number}").touch()
    assert (shares(VISIBLE), shares(COUNT)) == (expected, ["2"] * 3)


def test_replicas_never_share_the_users_port_for_collectives(logs):
    assert shares("NEURON_RT_ROOT_COMM_ID", NEURON_RT_ROOT_COMM_ID="localhost:62182") == [""] * 3
    assert sum("is not used" in line for line in logs) == 1
