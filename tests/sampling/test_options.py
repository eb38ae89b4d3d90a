"""The options beyond TGI's protocol, through the engine."""

import re

import numpy as np
import pytest

from shard.text import Vocabulary
from shard.types import FinishReason, GrammarType, Request, RequestError, Sampling
from tests.support.backends import FakeBackend
from tests.support.models import EOS, VOCAB_SIZE
from tests.support.shards import make_engine, run_alone, scripted, token_ids

DIGITS = {"grammar": "[0-9]{3}", "grammar_type": GrammarType.REGEX}


@pytest.fixture
def run(tiny_model):
    """Runs a request on a model whose logits are always `favoured`, and 0 for the other tokens."""

    def run(favoured, length=6, sampling=None, **fields):
        logits = np.zeros(VOCAB_SIZE, np.float32)
        logits[list(favoured)] = list(favoured.values())
        engine, _ = make_engine(tiny_model(), lambda config: FakeBackend(config, lambda _: logits))
        request = Request(1, "", length, Sampling(**sampling or {}), input_ids=(10, 11), **fields)
        return run_alone(engine, request)

    return run


def test_presence_is_taken_once_and_only_for_the_output(run):
    output = run({10: 9, 11: 8.5, 12: 7}, 5, {"presence_penalty": 1.5})
    assert token_ids(output) == [10, 11, 10, 10, 10]


def test_a_bias_moves_the_token_and_its_logprob_after_the_penalties(run):
    sampling = {"logit_bias": ((10, -100), (11, 15), (12, 20)), "repetition_penalty": 2}
    (only,) = run({10: 50, 11: 12, 12: 1}, 1, sampling)
    assert (only.token.id, only.token.logprob) == (11, pytest.approx(np.log(0.5), abs=1e-4))


def test_min_p_alone_samples(run):
    output = run({10: 9, 11: 8.5, 12: 7}, 40, {"min_p": 0.5})
    assert set(token_ids(output)) == {10, 11}
    assert output[-1].generated_text.seed == 0


@pytest.mark.parametrize(
    ("best", "reason"), [(EOS, FinishReason.EOS_TOKEN), (20, FinishReason.STOP_SEQUENCE)]
)
def test_nothing_ends_an_output_before_its_least_length(run, best, reason):
    output = run({EOS: 30, 20: 30, best: 40, 12: 25}, min_new_tokens=3, stop_token_ids=(20,))
    assert token_ids(output) == [12, 12, 12, best]
    assert output[0].token.logprob == pytest.approx(0, abs=1e-4)
    assert output[-1].generated_text.finish_reason == reason


@pytest.mark.parametrize(("pattern", "digits"), [("[0-9]+", 4), ("[0-9]{1,2}", 2)])
def test_a_grammar_ends_early_only_if_it_allows_nothing_else(run, pattern, digits):
    output = run({EOS: 30}, 9, {**DIGITS, "grammar": pattern}, min_new_tokens=4)
    assert token_ids(output)[digits:] == [EOS]


@pytest.mark.parametrize("marker", ["<s>", "</think>"])
def test_a_grammar_starts_after_its_marker(tiny_model, marker):
    engine, _ = make_engine(tiny_model(), scripted(tiny_model(), f"Hm </ so{marker}no digits"))
    output = run_alone(engine, Request(1, marker, 40, Sampling(**DIGITS, grammar_after=marker)))
    assert re.fullmatch(f"Hm </ so{marker}[0-9]{{3}}", "".join(each.token.text for each in output[:-1]))


def test_a_token_that_runs_past_the_marker_must_fit_the_grammar(run, tiny_model):
    vocabulary = Vocabulary.load(tiny_model())
    (word,), (letter,) = (vocabulary.encode(text, False) for text in (" the", "t"))
    output = run({word: 9, letter: 8}, 9, {**DIGITS, "grammar_after": "t"})
    assert re.fullmatch("t[0-9]{3}", output[-1].generated_text.text)


@pytest.mark.parametrize(
    ("sampling", "fields", "words"),
    [
        ({"presence_penalty": np.nan}, {}, "presence_penalty"),
        ({"min_p": 1.5}, {}, "min_p"),
        ({"min_p": -0.1}, {}, "min_p"),
        ({"logit_bias": ((1, 101),)}, {}, "-100 to 100"),
        ({"logit_bias": ((1, np.nan),)}, {}, "-100 to 100"),
        ({"logit_bias": ((1, 1), (1, 2))}, {}, "token 1 twice"),
        ({"logit_bias": ((1, 1),) * 1025}, {}, "limit is 1024"),
        ({"logit_bias": ((VOCAB_SIZE, 1),)}, {}, "ids in logit_bias"),
        ({"grammar_after": "x"}, {}, "has no grammar"),
        ({**DIGITS, "grammar_after": "x" * 1025}, {}, "grammar_after: 1025"),
        ({}, {"min_new_tokens": 7}, "min_new_tokens"),
        ({}, {"min_new_tokens": -1}, "min_new_tokens"),
    ],
)
def test_a_bad_value_is_refused_by_name(run, sampling, fields, words):
    with pytest.raises(RequestError, match=words):
        run({}, 6, sampling, **fields)
