"""A token is drawn as if there were no grammar, and drawn again only if the grammar vetoes it."""

import random
from collections import Counter

import numpy as np
import pytest

from shard.backends.simulated import chat_like_logits
from shard.sampling.batch import Noise, choose_listed
from shard.sampling.sampler import Sampler
from shard.types import RequestError, Sampling
from tests.support.backends import shortlists_of

SHARES = np.array([0.3, 0.25, 0.2, 0.1, 0.08, 0.07])
DRAWS = 3000


class Only:
    is_masking = False

    def __init__(self, ids):
        self.allowed_ids, self.takes = lambda wish: np.array(ids), set(ids).__contains__


@pytest.mark.parametrize(
    ("fields", "allowed", "weights"),
    [
        ({"do_sample": True}, [1, 3, 5], {1: 0.25, 3: 0.1, 5: 0.07}),
        ({"temperature": 0.5}, [1, 3, 5], {1: 0.25**2, 3: 0.1**2, 5: 0.07**2}),
        ({"top_k": 4}, [1, 3, 4, 5], {1: 0.25, 3: 0.1}),
        ({"top_p": 0.8}, [1, 3, 4, 5], {1: 0.25, 3: 0.1}),
        ({"min_p": 0.3}, [1, 3, 4, 5], {1: 0.25, 3: 0.1}),
        # The filter has kept nothing that is allowed, and so applies to what is.
        ({"top_k": 2}, [2, 3, 5], {2: 0.2, 3: 0.1}),
    ],
    ids=str,
)
def test_both_draws_together_are_one_from_the_masked_distribution(fields, allowed, weights):
    sampler, row = Sampler(Sampling(**fields), [0], DRAWS, None, Only(allowed)), np.log(SHARES)
    counts = Counter(sampler.choose(row.astype(np.float32)).token for _ in range(DRAWS))
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert {token: count / DRAWS for token, count in counts.items()} == pytest.approx(expected, abs=0.025)


def test_a_devices_shortlist_gives_the_token_and_logprobs_of_the_whole_row():
    logits, rng = chat_like_logits(12, 2048), random.Random(0)
    manners = [{}, {"do_sample": True}, {"top_p": 0.9}, {"top_k": 20, "presence_penalty": 1}, {"min_p": 0.05}]
    listing, plain = (
        [Sampler(Sampling(**each), [0], 40, None, Only(range(0, 2048, 2)), 3, [4], 2) for each in manners]
        for _ in range(2)
    )
    settled = 0
    for _ in range(40):
        rows = logits[rng.choices(range(len(logits)), k=len(manners))]
        with np.errstate(all="ignore"):
            lists = shortlists_of(rows, [sampler.ask for sampler in listing])
            choices = choose_listed(lists, dict(enumerate(listing)), Noise.of(listing, 2048))
        settled += len(choices)
        for at, row in enumerate(rows):
            ours, usual = choices.get(at) or listing[at].choose(lists[at]), plain[at].choose(row.copy())
            assert ours.token == usual.token and ours.token % 2 == 0
            (logprob, top), (usual_logprob, usual_top) = ours.logprobs(3), usual.logprobs(3)
            assert logprob == pytest.approx(usual_logprob, abs=1e-4)
            assert dict(top) == pytest.approx(dict(usual_top), abs=1e-4)
    assert 40 < settled < 160


def test_a_grammar_that_fails_over_a_listed_token_is_not_offered_it_again():
    def fail_once(token):
        constraint.takes = lambda token: True
        raise RequestError("too slow")

    constraint = Only([0])
    constraint.takes, sampler = fail_once, Sampler(Sampling(), [0], 1, None, constraint)
    assert not sampler.adopt(0)
    with pytest.raises(RequestError, match="too slow"):
        sampler.choose(np.zeros(2, np.float32))
