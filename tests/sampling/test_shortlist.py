import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shard.backends.columns import Columns
from shard.sampling.choose import shortlists
from shard.sampling.penalties import Watermark
from shard.sampling.sampler import Sampler, Shortlist
from shard.types import LogitsError, Sampling

PROMPT = list(range(0, 300, 3))
NARROW = [
    {},
    {"repetition_penalty": 1.5},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.3},
    {"temperature": 1e-40},
    {"temperature": 0.6, "typical_p": 0.5, "frequency_penalty": -2.0},
    {"top_k": 1},
    {"top_k": 400, "temperature": 2.0},
    {"top_k": 900, "temperature": 0.5},
    {"top_k": 50, "top_p": 0.8, "repetition_penalty": 0.7, "watermark": True},
]
VETOING = [{**fields, "only": range(0, 331, 2), "is_masking": False} for fields in NARROW]
WIDE = [
    {"do_sample": True},
    {"top_k": 5000},
    {"temperature": 0.2, "top_n": 5},
    {"top_n": 5},
    {"only": [4, 9]},
]


class Only:
    def __init__(self, ids, is_masking):
        self.allowed_ids, self.takes = lambda wish: np.array(ids), lambda token: token in ids
        self.is_masking = is_masking


def sampler(seed, top_n=0, only=None, is_masking=True, **fields):
    watermark = Watermark(0.5, 2.0) if fields.get("watermark") else None
    return Sampler(
        Sampling(seed=seed, **fields), PROMPT, 5, watermark, only and Only(only, is_masking), top_n
    )


def as_columns(rows, slots, transposed=lambda: None):
    table = np.ascontiguousarray(rows.T.copy())
    return Columns(table, slots, lambda: transposed() or np.ascontiguousarray(table.T))


def outcome(chooser, logits, top_n):
    try:
        choice = chooser.choose(logits)
    except LogitsError:
        return None
    logprob, ranked = choice.logprobs(top_n)
    return choice.token, logprob, [token for token, _ in ranked]


@settings(max_examples=60)
@given(st.data(), st.sampled_from([331, 2048, 30_011]), st.sampled_from([0.5, 6]), st.integers(0, 3))
def test_a_shortlist_gives_what_the_whole_row_gives(data, vocab_size, spread, wide):
    manners = data.draw(st.lists(st.sampled_from(NARROW + VETOING), min_size=1, max_size=6))
    manners += data.draw(st.lists(st.sampled_from(WIDE), min_size=wide, max_size=wide))
    slots = data.draw(st.permutations(range(16)))[: len(manners)]
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    by_row, by_column = ([sampler(seed, **fields) for seed, fields in enumerate(manners)] for _ in range(2))
    for step in range(3):
        rows = (spread * rng.standard_normal((16, vocab_size))).round(1).astype(np.float32)  # with ties
        if step == 2:
            rows[slots[0], -1] = data.draw(st.sampled_from([np.nan, np.inf, -np.inf]))
        with np.errstate(all="ignore"):
            offered = shortlists(as_columns(rows, slots), dict(enumerate(by_column)))
            for index, fields in enumerate(manners):
                expected = outcome(by_row[index], rows[slots[index]], fields.get("top_n", 0))
                if expected:
                    expected = expected[0], pytest.approx(expected[1], abs=1e-4), expected[2]
                assert outcome(by_column[index], offered[index], fields.get("top_n", 0)) == expected


def test_usual_requests_choose_from_a_few_logits_and_nothing_is_transposed():
    rows = 8 * np.random.default_rng(0).standard_normal((16, 30_011), np.float32)
    samplers = [sampler(0, **fields) for fields in [*NARROW, WIDE[0]]]
    columns = as_columns(rows, list(range(len(samplers))), lambda: pytest.fail("it was transposed"))
    with np.errstate(all="ignore"):
        *narrow, wide = shortlists(columns, dict(enumerate(samplers))).values()
    assert all(isinstance(each, Shortlist) and len(each.values) < 1500 for each in narrow)
    assert len(wide.values) == 30_011
