"""What the back ends ask of the library, seen by a stand-in for its forward call."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shard.backends.base import Capabilities, Span
from shard.backends.neuron.library.calls import pick_rows
from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.layout import Buckets
from shard.backends.neuron.library.static import StaticBackend
from shard.types import RequestError
from tests.support.models import VOCAB_SIZE
from tests.support.neuron import load

VOCABULARY = 5
CAPABILITIES = Capabilities(3, 6, 8, VOCABULARY, "float32", "neuron", prompt_logits=False)
BUCKETS = Buckets((4, 8), (2, 8))


class Recorder(list):
    def __call__(self, *tensors):
        assert {tensor.dtype for tensor in tensors} == {torch.int64}
        self.append([tensor.tolist() for tensor in tensors])
        return torch.zeros(VOCABULARY, len(tensors[0])).T


def continuous(calls):
    return ContinuousBackend(calls, CAPABILITIES, BUCKETS)


def static(calls):
    return StaticBackend(calls, calls.clear, CAPABILITIES, BUCKETS)


@given(st.data(), st.integers(1, 20), st.booleans())
def test_any_rows_in_any_order_are_picked_from_either_layout(data, count, vocabulary_first):
    table = np.arange(count * 37, dtype=np.float32).reshape(count, 37)
    logits = torch.tensor(table.T.copy()).T if vocabulary_first else torch.tensor(table)
    rows = data.draw(st.permutations(range(count)))[: data.draw(st.integers(1, count))]
    picked = pick_rows(logits, rows)
    np.testing.assert_array_equal(picked, table[rows])
    assert all(row.flags.c_contiguous for row in picked)


def test_a_decode_names_every_slot_in_order_and_parks_the_idle_ones_after_their_last_token():
    calls = Recorder()
    backend = continuous(calls)
    backend.prefill([Span(2, 0, [1]), Span(0, 0, [2, 3, 4])])
    backend.decode([Span(2, 1, [3])])
    assert calls == [
        [[[1, 0]], [[0, 0]], [2]],
        [[[2, 3, 4]], [[0, 1, 2]], [0]],
        [[[4], [0], [3]], [[3], [0], [1]], [0, 1, 2]],
    ]


def test_a_released_slot_no_longer_holds_the_decode_in_a_large_bucket():
    calls = Recorder()
    backend = continuous(calls)
    backend.prefill([Span(0, 0, [1] * 6), Span(1, 0, [1])])
    backend.release(0)
    backend.decode([Span(1, 1, [2])])
    assert calls[-1][1] == [[0], [1], [0]]


def test_only_the_first_prompt_after_an_overflow_pays_for_the_widest_bucket():
    widths = []

    def forward(ids, positions, slots):
        widths.append(ids.shape[1])
        return torch.full((1, VOCABULARY), torch.nan if 4 in ids else 0.0)

    backend = continuous(forward)
    for slot, tokens in [(0, [4, 1]), (1, [1, 1]), (0, [1, 1]), (0, [1, 1])]:
        backend.prefill([Span(slot, 0, tokens)])
    assert widths == [2, 2, 8, 2]


def test_a_static_batch_is_prefilled_again_only_when_a_request_joins():
    calls = Recorder()
    backend = static(calls)
    backend.prefill([Span(0, 0, [1, 2])])
    backend.decode([Span(0, 2, [3])])
    backend.prefill([Span(2, 0, [4])])
    backend.decode([Span(0, 3, [1]), Span(2, 1, [2])])
    backend.release(0)
    backend.decode([Span(2, 2, [3])])
    assert [len(positions) for _, positions, _ in calls] == [2, 1, 3, 1, 1]
    assert calls[2] == [[[1, 2, 3], [0, 0, 0], [0, 0, 4]], [0, 1, 2], [0, 3, 2]]


@pytest.mark.parametrize("make", [continuous, static])
def test_warmup_runs_every_bucket(make):
    calls = Recorder()
    make(calls).warmup()
    assert [len(ids[0]) for ids, _, _ in calls] == [4, 8, 1, 1]
    assert [np.max(positions) for _, positions, _ in calls[2:]] == [1, 7]


@pytest.mark.parametrize("make", [continuous, static])
def test_what_the_graphs_cannot_do_never_reaches_them(make):
    calls = Recorder()
    backend = make(calls)
    backend.prefill([Span(0, 0, [1, 2])])
    with pytest.raises(RequestError, match="--enable-prefill-logprobs"):
        backend.score(Span(1, 0, [1]))
    with pytest.raises(ValueError, match="from position 0"):
        backend.prefill([Span(0, 2, [1, 2])])
    for span in (Span(0, 2, [1, 2]), Span(0, 3, [1]), Span(1, 1, [1])):
        with pytest.raises(ValueError, match="takes one token"):
            backend.decode([span])
    assert len(calls) == 1


def test_float32_logits_outlive_a_runtime_that_reuses_its_buffer(tiny_model):
    buffer = torch.zeros(VOCAB_SIZE, 4)
    with mock.patch(
        "shard.backends.neuron.library.loading.explaining", lambda *_: lambda *_: buffer.add_(1).T
    ):
        backend = load("double", tiny_model(), dtype="float32")
    spans = [Span(slot, 0, [1]) for slot in range(4)]
    first, second = backend.decode(spans), backend.decode(spans)
    assert (first[3][0], second[3][0]) == (1, 2)
