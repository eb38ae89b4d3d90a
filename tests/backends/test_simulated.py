"""The simulated native device."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from shard.backends import simulated
from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.backends.costs import Costs
from shard.backends.neuron.native.estimates import call_seconds
from shard.backends.neuron.native.profile import checked_layout
from shard.backends.neuron.native.shapes import Shape
from shard.engine.selfcheck import check_slots
from shard.text import Vocabulary
from shard.types import Request, Sampling, SetupError
from tests.support import native
from tests.support.shards import finish, make_engine, token_ids

FREE = Costs(scale=0)


@pytest.mark.parametrize(("dtype", "cores"), [("float32", 1), ("bfloat16", 2)])
def test_it_passes_the_self_check_and_its_logits_follow_the_tokens(tiny_model, dtype, cores):
    backend = simulated.load_simulated(native.settings(tiny_model(), dtype=dtype, num_cores=cores)[0], FREE)
    backend.warmup()
    check_slots(backend, Vocabulary.load(tiny_model()))
    logits = BySlot(backend).forward([ForwardSpan(0, 0, range(20), 20)])
    assert len(set(np.argmax(logits, 1))) > 10


def test_both_heads_give_the_same_tokens_and_some_rows_are_fetched(tiny_model):
    requests = [
        Request(n, "a" * n, 30, Sampling(top_p=0.95, seed=n), ignore_eos_token=True) for n in range(4)
    ]
    outputs = []
    for head in ("plain", "shortlist"):
        engine, _ = make_engine(
            tiny_model(), partial(simulated.load_simulated, costs=FREE, head=head), lookahead=True
        )
        outputs.append([token_ids(one) for one in finish(engine, engine.prefill(0, requests)).values()])
    assert outputs[0] == outputs[1]
    assert engine.counters.listed_rows > engine.counters.fetched_rows > 0


def test_each_call_takes_the_cost_models_time_for_the_whole_models_graph(tiny_model, monkeypatch):
    config, spec = native.settings(tiny_model(num_hidden_layers=5))
    backend, clock = BySlot(simulated.load_simulated(config, Costs(scale=3))), SimpleNamespace(now=0.0)

    def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(simulated, "time", SimpleNamespace(perf_counter=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(simulated, "_OVERSLEEP_SECONDS", -1e-12)
    with native.recording() as runs:
        backend.forward([ForwardSpan(0, 0, range(40))])

    assert len({shape for shape, _ in runs}) == 3
    layout = checked_layout(spec, config)
    assert clock.now == pytest.approx(3 * sum(call_seconds(layout, shape) for shape, _ in runs))


def test_a_fixed_step_and_dearer_pieces_change_only_what_they_name(tiny_model):
    config, spec = native.settings(tiny_model(), max_batch_size=32)
    layout = checked_layout(spec, config)
    shapes = Shape("trunk", 64, 2, 16), Shape("trunk", 76, 2, 16), Shape("head", 8, 1, 128)
    step, mixed, head = (Costs().of(layout, shape) for shape in shapes)

    assert [Costs(step=0.5).of(layout, shape) for shape in shapes] == [0.5, 0.5, head]
    dearer = Costs.from_json(Costs(pieces=3).to_json())
    expected = [step, step + 3 * (mixed - step), head]
    assert [dearer.of(layout, shape) for shape in shapes] == pytest.approx(expected)
    with pytest.raises(SetupError, match="no cost prompt_token"):
        Costs.from_json('{"prompt_token": 1}')
