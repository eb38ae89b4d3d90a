"""The graphs that are needed load first, and the others as far as they fit."""

import gc
import itertools

import pytest

from shard.backends.neuron.failures import OutOfDeviceMemory
from shard.emulator import memory, runtime
from shard.engine.selfcheck import check_slots
from shard.text import Vocabulary
from shard.types import Request, SetupError
from shard.verify.answers import find_answers
from shard.verify.comparison import verify
from shard.verify.start_up import check_answers
from tests.support import native
from tests.support.models import assert_greedy
from tests.support.servers import serving
from tests.support.shards import make_engine, run_alone

FULL = "Failed to load the model: status=4"
ESSENTIAL = ["trunk-28x16-16", "head-16x1-64", "clear-1x256-1"]


@pytest.fixture
def fail_loads(monkeypatch):
    """`fail_loads(is_failing)` makes those loads fail, by their number from 1 and their kind."""
    load = runtime.ParallelModel.load

    def install(is_failing, words=FULL):
        numbers = itertools.count(1)

        def failing(model):
            load(model)
            if is_failing(next(numbers), model.module.name):
                raise RuntimeError(words)

        monkeypatch.setattr(runtime.ParallelModel, "load", failing)

    return install


def names(shapes):
    return [shape.name for shape in shapes]


def assert_serves(backend, folder):
    """With reuse and drafts, which no missing graph takes away."""
    backend.warmup()
    config = native.settings(folder)[0]
    judge = check_answers(config, backend, find_answers(config))
    loaded = [
        shape for shape in backend.calls.device.shapes if shape.kind not in ("shortlist", "pick", "edit")
    ]
    assert set(judge.errors) == set(names(loaded))
    check_slots(backend, Vocabulary.load(folder))
    engine, _ = make_engine(folder, lambda _: backend, speculate=3)
    for number in (1, 2):
        prompt = (*range(5, 15), *range(5, 15), *range(5, 12), number)
        given = run_alone(engine, Request(number, "", 8, input_ids=prompt))
        assert_greedy(folder, list(prompt), [(each.token.id, each.token.logprob) for each in given])
    assert given[0].cached_tokens == 24 and backend.capabilities.max_drafts == 3


def test_a_device_that_is_full_at_the_fourth_graph_serves_with_three(tiny_model, fail_loads, logs):
    fail_loads(lambda number, kind: number >= 4)
    backend = native.load(tiny_model(), num_cores=2)

    assert names(backend.calls.device.shapes) == ESSENTIAL
    assert_serves(backend, tiny_model())
    for words in ("without the graphs trunk-16x2-16, head-1x1-64", "--max-batch-total-tokens", "plain head"):
        assert any(words in line for line in logs), words


@pytest.mark.slow
def test_so_does_the_command_with_the_default_graphs(stand_in_sdk, tiny_model, tmp_path):
    env = {**stand_in_sdk.environment(tmp_path), "STAND_IN_NRT_FULL_AT": 4}
    shape = "--max-batch-size", 2, "--max-batch-total-tokens", 512
    with serving("--model-id", tiny_model(), *shape, env=env) as server:
        assert server.generate("Once upon a time", max_new_tokens=3).status_code == 200
        assert "Loaded 3 native graphs" in server.output()


def test_what_fits_after_a_graph_that_does_not_is_still_loaded(tiny_model, fail_loads):
    fail_loads(lambda number, kind: number in (4, 5, 8, 10))
    backend = native.load(tiny_model())

    assert [shape.kind for shape in backend.calls.device.absent] == ["trunk", "head", "trunk", "trunk"]
    assert_serves(backend, tiny_model())
    report = verify(native.settings(tiny_model())[0], backend)
    assert report.verdict == "incomplete"
    assert {graph.why for graph in report.graphs if graph.status != "matches"} == {"out of device memory"}


def test_without_an_essential_graph_the_error_counts_those_that_loaded(tiny_model, fail_loads):
    fail_loads(lambda number, kind: number == 2)
    words = r"graph head-16x1-64 failed, with 1 of \d+ loaded; the fullest core holds .* GiB.*"
    with pytest.raises(OutOfDeviceMemory, match=words + "of 200 tokens.*do not fit.*-batch-total-tokens"):
        native.load(tiny_model(), max_batch_total_tokens=200)


def test_only_a_lack_of_room_excuses_a_trunk(tiny_model, fail_loads):
    fail_loads(lambda number, kind: number > 3 and kind == "trunk", "Invalid NEFF")
    with pytest.raises(SetupError, match="graph trunk-16x2-16 failed.*cannot load a NEFF"):
        native.load(tiny_model())


def test_a_shortlist_that_does_not_load_for_any_reason_gives_its_memory_back(tiny_model, fail_loads):
    def memory_of(**fields):
        before = memory.memory_in_use()
        backend = native.load(tiny_model(), **fields)
        return backend, memory.memory_in_use() - before

    with native.no_collection():
        _, without = memory_of(shortlist=False)
        fail_loads(lambda number, kind: kind == "shortlist", "Invalid NEFF")
        backend, held = memory_of()

    assert not native.lists(backend)
    assert held <= without


def test_the_emulator_runs_out_of_memory_by_itself(tiny_model, monkeypatch):
    gc.collect()
    monkeypatch.setattr(gc, "collect", lambda: None)  # which the emulator tries at each failure
    with native.no_collection():
        before = memory.memory_in_use()
        whole = native.load(tiny_model(), shortlist=False)
        needed = memory.memory_in_use() - before
    spared = [size for shape, size in whole.calls.device.memory.items() if shape.name not in ESSENTIAL]
    monkeypatch.setattr(memory, "CORE_MEMORY", memory.memory_in_use() + needed - sum(spared) // 2)

    backend = native.load(tiny_model(), shortlist=False)

    assert 3 < len(backend.calls.device.shapes) < len(whole.calls.device.shapes)
    monkeypatch.setattr(memory, "CORE_MEMORY", memory.memory_in_use() + 1000)
    with pytest.raises(OutOfDeviceMemory, match="do not fit in the device memory"):
        native.load(tiny_model())
