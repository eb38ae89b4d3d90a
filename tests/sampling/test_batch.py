"""Tokens chosen from a device's shortlists, against those chosen from whole rows."""

import random

import numpy as np
import pytest
import torch

from shard.backends.simulated import chat_like_logits
from shard.sampling.batch import Noise, choose_listed
from shard.sampling.penalties import Watermark
from shard.sampling.sampler import Sampler
from shard.types import Sampling
from tests.support.backends import shortlists_of

BATCH, STEPS = 25, 8
OPTIONS = {
    "do_sample": [False, True],
    "temperature": [1.0, 1.0, 1.0, 1e-40, 1e-3, 0.2, 0.7, 0.7, 1.5, 30.0],
    "top_k": [0, 0, 0, 0, 1, 5, 50, 63, 64, 10**9],
    "top_p": [1.0, 1.0, 1.0, 1.0, 0.01, 0.5, 0.9, 0.95, 0.9999],
    "min_p": [0.0] * 8 + [1e-9, 0.05, 1.0],
    "typical_p": [1.0] * 15 + [0.6],
    "repetition_penalty": [1.0, 1.0, 1.0, 0.8, 1.3],
    "frequency_penalty": [0.0, 0.0, 0.0, -0.5, 0.7],
    "presence_penalty": [0.0, 0.0, 0.0, 1.0],
    "logit_bias": [(), (), (), ((7, 12.0), (300, -100.0))],
    "watermark": [False] * 40 + [True],
}


def twins(rng, likely):
    """Two equal samplers of random settings, and their top-n."""
    fields = {name: rng.choice(values) for name, values in OPTIONS.items()}
    if rng.random() < 0.3:  # or greedy and unfiltered requests would be rare
        fields.update(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    sampling, top_n = Sampling(seed=rng.getrandbits(64), **fields), rng.choice([0, 0, 3, 20, 70])
    watermark = Watermark(0.5, 2.0) if sampling.watermark else None
    rest = watermark, None, top_n, rng.sample(likely, 2), rng.choice([0, 0, 3])
    prompt = rng.sample(likely, 20)
    return Sampler(sampling, prompt, STEPS, *rest), Sampler(sampling, prompt, STEPS, *rest), top_n


def compare(logits, rounds, seed):
    """The share of the draws that the shortlists settled."""
    rng, settled, likely = random.Random(seed), 0, np.argsort(-logits)[:, :3].reshape(-1).tolist()
    for _ in range(rounds):
        listing, plain, top_ns = zip(*(twins(rng, likely) for _ in range(BATCH)), strict=True)
        for _ in range(STEPS):
            rows = logits[rng.choices(range(len(logits)), k=BATCH)]
            lists = shortlists_of(rows, [sampler.ask for sampler in listing])
            ahead = rng.choice([None, Noise.of(list(listing[rng.randrange(2) :]), rows.shape[1])])
            choices = choose_listed(lists, dict(enumerate(listing)), ahead)
            settled += len(choices)
            for at, top_n in enumerate(top_ns):
                ours = choices.get(at) or listing[at].choose(lists[at])
                usual = plain[at].choose(rows[at].copy())
                assert ours.token == usual.token
                (logprob, top), (usual_logprob, usual_top) = ours.logprobs(top_n), usual.logprobs(top_n)
                assert [id_ for id_, _ in top] == [id_ for id_, _ in usual_top]
                assert abs(logprob - usual_logprob) < 1e-4
                assert all(abs(a[1] - b[1]) < 1e-4 for a, b in zip(top, usual_top, strict=True))
    return settled / (rounds * BATCH * STEPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "vocab_size", "steepness", "rounds"),
    [  # 200 draws a round, and 20,000 in all
        (torch.bfloat16, 5003, 1.0, 20),
        (torch.bfloat16, 2048, 0.5, 20),
        (torch.float16, 331, 0.7, 20),
        (torch.float32, 5003, 0.7, 20),
        (torch.float32, 1500, 4.0, 15),
        (torch.bfloat16, 49_152, 1.0, 5),
    ],
)
def test_a_shortlist_gives_the_token_and_logprobs_of_the_whole_row(dtype, vocab_size, steepness, rounds):
    logits = torch.from_numpy(steepness * chat_like_logits(24, vocab_size)).to(dtype).float().numpy()
    with np.errstate(all="ignore"):
        assert 0.3 < compare(logits, rounds, vocab_size) < 0.95


@pytest.mark.parametrize("fault", [np.nan, np.inf, "all tie"])
@pytest.mark.parametrize("fields", [{}, {"do_sample": True}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.1}])
def test_a_row_that_cannot_be_trusted_is_left_and_its_neighbour_is_settled(fault, fields):
    rows = 4 * chat_like_logits(2, 1000)
    if fault == "all tie":
        rows[0] = 1
    else:
        rows[0, 500] = fault
    samplers = {at: Sampler(Sampling(**fields), [0], 1) for at in range(2)}
    with np.errstate(all="ignore"):
        assert list(
            choose_listed(shortlists_of(rows, [each.ask for each in samplers.values()]), samplers)
        ) == [1]


def test_a_nucleus_that_ends_within_rounding_of_a_token_is_left():
    rows = np.log(np.array([[0.5, 0.25, 0.2] + [0.05 / 97] * 97], np.float32))
    for top_p, is_settled in ((0.74, True), (0.75, False), (0.76, True)):
        sampler = Sampler(Sampling(top_p=top_p), [0], 1)
        assert bool(choose_listed(shortlists_of(rows, [sampler.ask]), {0: sampler})) == is_settled
