from types import SimpleNamespace

import pytest

from launcher.process import replicas as replica_restarts
from launcher.process import supervisor
from launcher.process.children import ChildFailed
from launcher.process.replicas import PAUSES, STEADY_SECONDS, ReplicaRestarts
from shard.config import ShardConfig
from shard.types import SetupError


class Process:
    name = "replica"
    longest_load_seconds = 1.0

    def __init__(self):
        self.child, self.has_loaded = SimpleNamespace(running=True), True

    def start(self):
        self.child.running, self.has_loaded = True, False

    def stop(self, timeout):
        self.child.running = False

    def is_ready(self):
        return self.has_loaded

    def failure(self):
        return ChildFailed("It died", "mend it", 1)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(replica_restarts, "time", clock)
    return clock


def pause_after_killing(process, restarts, clock):
    """None if it is not started again."""
    process.stop(0)
    for half_seconds in range(400):
        restarts.tend()
        if process.child.running:
            process.has_loaded = True
            restarts.tend()
            return half_seconds / 2
        clock.now += 0.5
    return None


def test_pauses_grow_until_a_replica_stays_down_and_the_last_one_ends_the_server(clock):
    first, second = Process(), Process()
    restarts = ReplicaRestarts([first, second], one_at_a_time=False, needs_all=False)
    assert [pause_after_killing(first, restarts, clock) for _ in range(6)] == [*PAUSES, None]
    assert [pause_after_killing(second, restarts, clock) for _ in range(5)] == list(PAUSES)
    with pytest.raises(ChildFailed, match="It died, after 5 restarts in a row"):
        pause_after_killing(second, restarts, clock)


def test_steady_service_wipes_out_earlier_deaths(clock):
    process = Process()
    restarts = ReplicaRestarts([process, Process()], one_at_a_time=False, needs_all=True)
    for _ in range(2):
        assert [pause_after_killing(process, restarts, clock) for _ in PAUSES] == list(PAUSES)
        clock.now += STEADY_SECONDS
    clock.now -= STEADY_SECONDS
    with pytest.raises(ChildFailed):
        pause_after_killing(process, restarts, clock)


def test_a_replica_that_cannot_be_started_does_not_end_the_others(clock, logs):
    def refuse():
        raise SetupError("Another server is listening", "stop it")

    stuck = Process()
    stuck.start = refuse
    restarts = ReplicaRestarts([stuck, Process()], one_at_a_time=False, needs_all=False)
    assert pause_after_killing(stuck, restarts, clock) is None
    assert "Another server is listening, after 5 restarts in a row. It stays down" in logs[-1]


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_restarts_take_turns_where_memory_is_short(clock, one_at_a_time):
    first, second = Process(), Process()
    restarts = ReplicaRestarts([first, second], one_at_a_time, needs_all=False)
    first.stop(0), second.stop(0)
    for clock.now in (0, 1, 2):
        restarts.tend()
    assert first.child.running and second.child.running != one_at_a_time
    first.has_loaded = True
    restarts.tend()
    assert second.child.running and not restarts.all_serve


@pytest.mark.parametrize(("longest_load", "limit"), [(1, 600), (400, 2000)])
def test_a_load_that_hangs_is_ended_and_gives_up_its_turn(clock, longest_load, limit):
    first, second = Process(), Process()
    second.longest_load_seconds = longest_load
    restarts = ReplicaRestarts([first, second], one_at_a_time=True, needs_all=True)
    first.stop(0), second.stop(0)
    for clock.now in (0, 30, 30 + limit):
        restarts.tend()
    assert first.child.running and not second.child.running
    clock.now += 1
    restarts.tend()
    assert second.child.running and not first.child.running
    with pytest.raises(ChildFailed, match=f"had not loaded after {limit} s, after 5 restarts"):
        for _ in range(20):
            clock.now += limit + 1
            restarts.tend()


@pytest.mark.parametrize(("one_at_a_time", "loading_together"), [(False, [1, 2, 3]), (True, [1, 1, 1])])
def test_first_loads_take_turns_where_memory_is_short(monkeypatch, tmp_path, one_at_a_time, loading_together):
    loading, counts = set(), []

    class Loading(Process):
        def __init__(self, *_):
            super().__init__()
            loading.add(self)
            counts.append(len(loading))

        def is_ready(self):
            was_ready = self not in loading
            loading.discard(self)
            return was_ready

    monkeypatch.setattr(supervisor, "ShardProcess", Loading)
    monkeypatch.setattr(supervisor.Supervisor, "check", lambda self: None)
    monkeypatch.chdir(tmp_path)
    supervisor.Supervisor(None).start_replicas(ShardConfig("", socket_path="shard-0"), 3, one_at_a_time)
    assert counts == loading_together and not loading
