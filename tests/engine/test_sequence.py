"""What a client sees of one request: its tokens, its text and why it ended."""

import json
import math
import shutil

import numpy as np
import pytest

from shard.text import Vocabulary
from shard.types import FinishReason, Request, Sampling
from tests.support.backends import FakeBackend, hashed_logits
from tests.support.models import END_OF_TURN, EOS
from tests.support.shards import finish, make_engine, run_alone, scripted, token_ids


@pytest.fixture
def answer(tiny_model):
    def run(script, folder=None, inputs="Where?", max_new_tokens=20, **fields):
        folder = folder or tiny_model()
        engine, _ = make_engine(folder, scripted(folder, script))
        return run_alone(engine, Request(1, inputs, max_new_tokens, **fields))

    return run


def test_eos_is_streamed_as_special_counted_and_left_out_of_the_text(answer):
    *body, last = answer("Paris")
    assert (last.token.id, last.token.text, last.token.special) == (EOS, "</s>", True)
    assert last.generated_text == ("Paris", len(body) + 1, FinishReason.EOS_TOKEN, None)
    assert not any(entry.generated_text or entry.token.special for entry in body)


@pytest.mark.parametrize("other", [7, END_OF_TURN])
def test_every_eos_id_ends_the_request(answer, tiny_model, tmp_path, other):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, other]}))
    _, last = answer([70, other, 70], folder)
    assert last.token.special
    assert last.generated_text[:3] == ("c", 2, FinishReason.EOS_TOKEN)


def test_ignoring_eos_runs_to_the_length(answer):
    assert token_ids(answer([70, EOS, 71], max_new_tokens=4, ignore_eos_token=True)) == [70, EOS, 71, EOS]


def test_length_outranks_eos_and_stop(answer):
    assert answer([70], max_new_tokens=2)[-1].generated_text.finish_reason is FinishReason.LENGTH
    ending = answer([70], max_new_tokens=1, stop_sequences=("c",))[-1].generated_text
    assert ending.finish_reason is FinishReason.LENGTH


def test_a_stop_string_matches_inside_a_token_and_the_text_is_kept(answer):
    generations = answer(" Paris lies on the Seine", stop_sequences=("never", "Pari"))
    assert generations[-1].token.text.endswith("is")
    assert generations[-1].generated_text[::2] == (" Paris", FinishReason.STOP_SEQUENCE)


def test_a_stop_string_in_the_prompt_does_not_count(answer):
    ending = answer("is", inputs="Paris or Par", stop_sequences=("Paris",))[-1].generated_text
    assert ending[::2] == ("is", FinishReason.EOS_TOKEN)


def test_the_seed_is_echoed_only_when_sampling(answer):
    seed = 2**64 - 1
    assert answer("a", sampling=Sampling(seed=seed))[-1].generated_text.seed is None
    assert answer("a", sampling=Sampling(seed=seed, top_k=2))[-1].generated_text.seed == seed


def test_a_request_ends_when_its_slot_is_full(tiny_model):
    engine, _ = make_engine(tiny_model(), FakeBackend, max_input_tokens=8, max_total_tokens=16)
    generations = run_alone(engine, Request(1, "x" * 30, 2**32 - 1, truncate=8, ignore_eos_token=True))
    assert generations[-1].generated_text[1:3] == (9, FinishReason.LENGTH)


def test_each_request_keeps_its_own_tail(tiny_model):
    engine, backend = make_engine(tiny_model(), FakeBackend)
    text = "0123456789" * 4
    engine.prefill(0, [Request(1, text, 2, truncate=8), Request(2, text, 2, truncate=32)])
    decode = Vocabulary.load(tiny_model()).decode
    assert [decode(span.tokens) for span in backend.calls[0][1]] == [f"<s>{text[-7:]}", f"<s>{text[-31:]}"]


def test_prompt_logprobs_and_top_tokens_come_with_the_right_steps(tiny_model):
    engine, _ = make_engine(tiny_model(), FakeBackend)
    text, fields = "Once upon a time in Paris", {"ignore_eos_token": True, "top_n_tokens": 3}
    requests = [Request(1, text, 3, prefill_logprobs=True, **fields), Request(2, text, 3, **fields)]
    scored, plain = finish(engine, engine.prefill(0, requests)).values()
    first, *rest = scored[0].prefill_tokens
    prompt = [first.id] + [token.id for token in rest]
    assert "".join(token.text for token in scored[0].prefill_tokens) == f"<s>{text}"
    assert math.isnan(first.logprob)
    for place, token in enumerate([*rest, scored[0].token], 1):
        logits = hashed_logits(prompt[:place])
        assert token.logprob == pytest.approx(logits[token.id] - np.logaddexp.reduce(logits), abs=1e-4)
    assert not any(entry.prefill_tokens for entry in scored[1:] + plain)
    assert [entry.token for entry in scored] == [entry.token for entry in plain]
    assert all(len(entry.top_tokens) == 3 and entry.top_tokens[0][:2] == entry.token[:2] for entry in scored)
