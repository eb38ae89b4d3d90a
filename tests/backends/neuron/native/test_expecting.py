"""A step is laid out while the one before it runs, which must change no answer."""

import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.calls import Calls
from shard.types import Request
from tests.support import native
from tests.support.models import assert_greedy
from tests.support.shards import finish, make_engine

STEP = ForwardSpan(0, 5, [7], 1, True, 0, ([1, 2],))


@pytest.fixture(scope="module")
def backend(tiny_model):
    backend = native.load(tiny_model(), **native.PLAIN_GRAPHS)
    for slot, table in enumerate(([1, 2], [3, 4])):
        backend.forward([ForwardSpan(slot, 0, list(range(9 * slot, 9 * slot + 7)), tables=(table,))])
    return backend


@pytest.fixture
def planners():
    """The thread that has laid out each call."""
    threads, plan = [], Calls.plan

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        return plan(*arguments)

    with mock.patch.object(Calls, "plan", noted):
        yield threads


@pytest.mark.parametrize(
    ("expected", "is_used"),
    [
        ([STEP._replace(tokens=[0])], True),
        ([STEP._replace(start=4)], False),
        ([STEP._replace(tokens=[7, 7], wanted=2)], False),
        ([STEP._replace(wanted=0)], False),
        ([STEP._replace(tables=([3, 4],))], False),
        ([STEP._replace(slot=1, tables=([3, 4],)), STEP], False),
    ],
)
def test_only_the_step_that_was_expected_takes_its_plan(backend, planners, expected, is_used):
    plain = backend.forward([STEP])
    backend.expect(expected)
    planners.clear()
    np.testing.assert_array_equal(backend.forward([STEP]), plain)
    assert len(planners) == (not is_used)


def test_a_table_that_changes_after_it_was_expected_is_read_again(backend):
    plain, table = backend.forward([STEP]), [3, 2]
    backend.expect([step := STEP._replace(tables=(table,))])
    table[0] = 1
    np.testing.assert_array_equal(backend.forward([step]), plain)


def test_the_tokens_of_an_expected_step_are_still_checked(backend):
    backend.expect([STEP])
    with pytest.raises(ValueError, match="outside the vocabulary"):
        backend.forward([STEP._replace(tokens=[-1])])


def test_requests_that_cross_blocks_and_end_in_turn_are_foreseen(tiny_model, planners, monkeypatch):
    monkeypatch.setattr("shard.engine.engine._HEAD_START_SECONDS", 60)  # or a step may begin too late
    fields = {**native.PLAIN_GRAPHS, "speculate": 0}
    engine, _ = make_engine(
        tiny_model(),
        lambda _: native.load(tiny_model(), **fields),
        **{**native.SHAPE, **fields},
        lookahead=True,
    )
    ask = partial(Request, inputs="", ignore_eos_token=True)
    requests = [ask(at, max_new_tokens=9 + 4 * at, input_ids=tuple(range(5, 10 + at))) for at in range(3)]
    planners.clear()
    outputs = finish(engine, engine.prefill(0, requests))
    assert planners.count("device") == 3  # two calls for the prompts, and the first step
    for request in requests:
        tokens = [(each.token.id, each.token.logprob) for each in outputs[request.id]]
        assert_greedy(tiny_model(), list(request.input_ids), tokens)
