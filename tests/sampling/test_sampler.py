import itertools

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from shard.sampling.penalties import Watermark
from shard.sampling.sampler import Sampler, logprobs_of
from shard.types import LogitsError, RequestError, Sampling

PROMPT = [5, 9, 9, 200]


def random_logits(size, spread, seed=0):
    return (spread * np.random.default_rng(seed).standard_normal(size)).astype(np.float32)


def choose(logits, top_n=0, **sampling):
    with np.errstate(all="ignore"):
        choice = Sampler(Sampling(**sampling), PROMPT, 1).choose(logits.copy())
        return choice.token, *choice.logprobs(top_n)


def reference(logits, temperature=1.0, top_k=0, top_p=1.0, typical_p=1.0, repetition_penalty=1.0, min_p=0.0):
    scores, history = torch.tensor(logits[None], dtype=torch.float64), torch.tensor([PROMPT])
    scores = RepetitionPenaltyLogitsProcessor(repetition_penalty)(history, scores)
    scores = TemperatureLogitsWarper(temperature)(history, scores)
    if top_k:
        scores = TopKLogitsWarper(top_k)(history, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(history, scores)
    if min_p:
        scores = MinPLogitsWarper(min_p)(history, scores)
    if typical_p < 1:
        scores = TypicalLogitsWarper(typical_p)(history, scores)
    return scores[0].log_softmax(-1).numpy()


WARPERS = [
    {"temperature": 0.7},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 2000},
    {"top_k": 10**9},
    {"top_p": 0.05},
    {"top_p": 0.9, "temperature": 0.7},
    {"top_p": 0.99, "temperature": 1.5},
    {"min_p": 0.05},
    {"min_p": 0.2, "top_p": 0.99, "temperature": 1.5, "typical_p": 0.9},
    {"typical_p": 0.5},
    {"typical_p": 0.9, "top_p": 0.95, "temperature": 2.0},
    {"top_k": 50, "top_p": 0.9, "typical_p": 0.8, "temperature": 0.7, "repetition_penalty": 1.3},
]


@pytest.mark.parametrize("warpers", WARPERS, ids=str)
@pytest.mark.parametrize(
    ("size", "spread", "offset"), [(331, 2, 0), (50_257, 5, -100), (50_257, 1, 3), (50_257, 12, 0)]
)
def test_tokens_and_logprobs_follow_the_warpers_of_transformers(warpers, size, spread, offset):
    logits = random_logits(size, spread) + np.float32(offset)
    expected = reference(logits, **warpers)
    likeliest = [int(token) for token in np.argsort(-expected)[:5] if expected[token] > -np.inf]
    for seed in range(15):
        token, logprob, top = choose(logits, 5, seed=seed, **warpers)
        assert logprob == pytest.approx(expected[token], abs=2e-4)
        assert top == [(id_, pytest.approx(expected[id_], abs=2e-4)) for id_ in likeliest]


@pytest.mark.parametrize(
    ("size", "spread", "warpers"),
    [
        (600, 2, {"temperature": 1.2}),
        (600, 2, {"top_k": 20, "top_p": 0.8}),
        (600, 2, {"typical_p": 0.6}),
        (60_000, 3, {"temperature": 0.5}),  # the tail is skipped
        (60_000, 0.7, {"top_p": 0.7}),  # too flat to list the nucleus
    ],
)
def test_draws_have_the_right_frequencies(size, spread, warpers):
    logits, draws = random_logits(size, spread), 3000
    expected = np.exp(reference(logits, **warpers))
    sampler = Sampler(Sampling(seed=1, **warpers), PROMPT, draws)
    counts = np.bincount([sampler.choose(logits.copy()).token for _ in range(draws)], minlength=size)
    assert counts[expected == 0].sum() == 0
    # Group the tokens once by rank and once by id, since either could be biased.
    for order in (np.argsort(-expected), np.arange(size)):
        groups = np.minimum((np.cumsum(expected[order]) * 10).astype(int), 9)
        seen, due = np.bincount(groups, counts[order]), np.bincount(groups, expected[order]) * draws
        assert ((seen - due)[due > 0] ** 2 / due[due > 0]).sum() < 30  # chi-squared, 9 degrees


@pytest.mark.parametrize("size", [400, 50_000])
def test_top_p_keeps_just_enough_of_equal_tokens(size):
    results = [choose(np.zeros(size, np.float32), top_p=0.501, seed=seed) for seed in range(60)]
    assert 0.4 * size < max(token for token, _, _ in results) <= 0.501 * size
    assert results[0][1] == pytest.approx(-np.log(np.ceil(0.501 * size)), abs=1e-4)


def test_top_k_and_top_n_include_ties_but_a_reply_stays_small():
    logits = np.zeros(10_000, np.float32)
    logits[[3, 4, 9_999]] = 2, 1, 1
    assert [token for token, _ in choose(logits, 2)[2]] == [3, 4, 9_999]
    assert {choose(logits, top_k=2, seed=seed)[0] for seed in range(60)} == {3, 4, 9_999}
    assert len(choose(logits, 5)[2]) == 10


@pytest.mark.parametrize("gap", [14, 18, 20, 22, 40])
@pytest.mark.parametrize("sampling", [{}, {"do_sample": True}])
def test_the_heaviest_tail_that_can_be_skipped_moves_no_logprob_and_still_fills_top_n(gap, sampling):
    logits = np.full(128_256, -gap, np.float32)
    logits[[7, 8, 9]] = 0, 0.2 - gap, 0.1 - gap
    expected = reference(logits)
    assert choose(logits, 3, **sampling)[2] == [
        (id_, pytest.approx(expected[id_], abs=1e-4)) for id_ in (7, 8, 9)
    ]


def test_greedy_takes_the_best_token_after_penalties():
    logits = random_logits(331, 1)
    logits[9] = logits.max() + 0.1
    assert choose(logits)[0] == 9
    expected = reference(logits, repetition_penalty=1.5)
    token, logprob, _ = choose(logits, repetition_penalty=1.5)
    assert token == expected.argmax() != 9
    assert logprob == pytest.approx(expected.max(), abs=1e-5)


@pytest.mark.parametrize(("repetition", "frequency"), [(1.0, 0.4), (1.3, 0.0), (0.8, -0.2), (1.2, 0.7)])
def test_penalties_cover_the_whole_history(repetition, frequency):
    logits, output = random_logits(331, 2), []
    sampler = Sampler(Sampling(repetition_penalty=repetition, frequency_penalty=frequency), PROMPT, 40)
    for _ in range(40):
        expected, seen = logits.astype(np.float64), list({*PROMPT, *output})
        expected[seen] *= np.where(expected[seen] < 0, repetition, 1 / repetition)
        expected -= frequency * np.bincount(output, minlength=331)
        row = logits.copy()
        output.append(sampler.choose(row).token)
        np.testing.assert_allclose(row, expected, atol=1e-4)
    assert len(set(output)) < len(output)


def test_rounding_in_the_logits_rarely_changes_a_seeds_token():
    logits = random_logits(50_000, 1)
    nudged = logits + random_logits(50_000, 1e-4, seed=1)
    for seed in range(100):
        assert choose(logits, top_p=0.95, seed=seed)[0] == choose(nudged, top_p=0.95, seed=seed)[0]


def test_any_warper_turns_sampling_on_and_a_seed_alone_does_not():
    def outcomes(**sampling):
        return len({choose(random_logits(331, 1), seed=seed, **sampling)[0] for seed in range(10)})

    assert outcomes() == outcomes(repetition_penalty=1.2) == 1
    for sampling in (
        {"do_sample": True},
        {"temperature": 0.7},
        {"top_k": 9},
        {"top_p": 0.9},
        {"typical_p": 0.9},
    ):
        assert outcomes(**sampling) > 1


def test_extreme_values_still_give_a_token_and_a_finite_logprob():
    logits = random_logits(5000, 5)
    logits[100:150] = -np.inf
    extremes = {
        "temperature": (1e-45, 1.0, 3e38),
        "top_k": (0, 4999, 2**32 - 1),
        "top_p": (1e-45, 0.9999999, 1.0),
        "typical_p": (1e-45, 0.9999999, 1.0),
        "repetition_penalty": (1e-45, 1.0, float("inf")),
    }
    for values in itertools.product(*extremes.values()):
        token, logprob, top = choose(logits, 3, **dict(zip(extremes, values, strict=True)))
        assert np.isfinite([logits[token], logprob, *(value for _, value in top)]).all(), values
    assert choose(logits, temperature=1e-40)[:2] == (logits.argmax(), 0)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True}, {"top_k": 5}, {"top_p": 0.5}], ids=str)
@pytest.mark.parametrize(("where", "value"), [(4321, np.nan), (4321, np.inf), (slice(None), -np.inf)])
def test_non_finite_logits_never_become_a_token(sampling, where, value):
    logits = random_logits(5000, 1)
    logits[where] = value
    with pytest.raises(LogitsError, match="non-finite"):
        choose(logits, **sampling)


@pytest.mark.parametrize("name", ["temperature", "top_p", "typical_p", "repetition_penalty"])
@pytest.mark.parametrize("value", [-1.0, 0.0, float("nan")])
def test_an_impossible_value_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=f"`{name}` must be"):
        Sampler(Sampling(**{name: value}), PROMPT, 1)


def test_a_detector_with_tgis_parameters_finds_the_watermark():
    def green_share(watermark):
        sampler = Sampler(Sampling(do_sample=True), PROMPT, 300, watermark)
        tokens = [PROMPT[-1]] + [sampler.choose(np.zeros(1000, np.float32)).token for _ in range(300)]
        green = [
            token in torch.randperm(1000, generator=torch.Generator().manual_seed(15485863 * previous))[:250]
            for previous, token in itertools.pairwise(tokens)
        ]
        return np.mean(green)

    assert green_share(None) == pytest.approx(0.25, abs=0.08)
    assert green_share(Watermark(gamma=0.25, delta=2.0)) == pytest.approx(np.e**2 / (np.e**2 + 3), abs=0.08)


def test_prompt_logprobs_are_raw_log_softmax():
    logits = np.stack([random_logits(331, 4, seed) for seed in range(3)])
    expected = torch.from_numpy(logits).log_softmax(-1).numpy()
    assert logprobs_of(logits, [7, 300]) == pytest.approx([expected[0, 7], expected[1, 300]], abs=1e-5)
