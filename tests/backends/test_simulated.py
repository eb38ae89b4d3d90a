"""The simulated native device."""

import numpy as np
import pytest

from shard.backends import simulated
from shard.backends.base import ForwardSpan
from shard.backends.costs import Costs
from shard.selfcheck import check_slots
from shard.text import Vocabulary
from tests.support import native

FREE = Costs(step=0, prompt_token=0).scaled(0)


@pytest.mark.parametrize(("dtype", "cores"), [("float32", 1), ("bfloat16", 2)])
def test_it_passes_the_self_check_and_its_logits_follow_the_tokens(tiny_model, dtype, cores):
    backend = simulated.load_simulated(native.settings(tiny_model(), dtype=dtype, num_cores=cores)[0], FREE)
    backend.warmup()
    check_slots(backend, Vocabulary.load(tiny_model()))
    logits = backend.forward([ForwardSpan(0, 0, range(20), 20)])
    assert len(set(np.argmax(logits, 1))) > 10


def test_scaling_leaves_the_measured_costs():
    usual, dear = Costs(), Costs.from_json(Costs().scaled(3).to_json())
    assert (dear.step, dear.prompt_token) == (usual.step, usual.prompt_token)
    assert (dear.fetch, dear.append) == (3 * usual.fetch, 3 * usual.append)
