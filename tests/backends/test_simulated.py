"""The simulated native device."""

from functools import partial

import numpy as np
import pytest

from shard.backends import simulated
from shard.backends.base import ForwardSpan
from shard.backends.costs import Costs
from shard.engine.selfcheck import check_slots
from shard.text import Vocabulary
from shard.types import Request, Sampling
from tests.support import native
from tests.support.shards import finish, make_engine, token_ids

FREE = Costs(step=0, prompt_token=0).scaled(0)


@pytest.mark.parametrize(("dtype", "cores"), [("float32", 1), ("bfloat16", 2)])
def test_it_passes_the_self_check_and_its_logits_follow_the_tokens(tiny_model, dtype, cores):
    backend = simulated.load_simulated(native.settings(tiny_model(), dtype=dtype, num_cores=cores)[0], FREE)
    backend.warmup()
    check_slots(backend, Vocabulary.load(tiny_model()))
    logits = backend.forward([ForwardSpan(0, 0, range(20), 20)])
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


def test_scaling_leaves_the_measured_costs():
    usual, dear = Costs(), Costs.from_json(Costs().scaled(3).to_json())
    assert (dear.step, dear.prompt_token) == (usual.step, usual.prompt_token)
    assert (dear.fetch, dear.append) == (3 * usual.fetch, 3 * usual.append)
