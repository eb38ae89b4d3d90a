import numpy as np
import pytest

from shard.sampling.distribution import tail_floor
from shard.sampling.sampler import Sampler, Shortlist
from shard.types import Sampling

VOCAB_SIZE = 32_000


@pytest.mark.parametrize("margin", [-3e-7, 3e-7])
@pytest.mark.parametrize("top_k", [0, 20_000])
@pytest.mark.parametrize(("tail", "as_shortlist"), [(5.5, False), (5.5, True), (9.0, False)])
def test_top_p_beside_a_tokens_edge_keeps_the_tokens_that_float64_keeps(tail, as_shortlist, top_k, margin):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        row = rng.normal(tail, 0.01, VOCAB_SIZE).astype(np.float32)
        row[rng.choice(VOCAB_SIZE, 30, replace=False)] = np.linspace(20, 15, 30) + rng.normal(0, 0.01, 30)
        weights = np.sort(np.exp(row.astype(np.float64) / 0.7))[::-1][: top_k or None]
        reached = weights.cumsum()
        top_p, nucleus = reached[11] / reached[-1] + margin, reached[11 + (margin > 0)]
        ids = (row >= tail_floor(float(row.max()), 0.7, VOCAB_SIZE)).nonzero()[0]
        logits = Shortlist(row[ids], ids, VOCAB_SIZE, row.copy) if as_shortlist else row.copy()
        choice = Sampler(Sampling(temperature=0.7, top_p=top_p, top_k=top_k, seed=seed), [0], 1).choose(
            logits
        )
        expected = float(row[choice.token]) / 0.7 - np.log(nucleus)
        assert choice.logprobs(0)[0] == pytest.approx(expected, abs=5e-5)
