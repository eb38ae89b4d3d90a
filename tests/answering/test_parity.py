"""The encoder against transformers' classes, and the answers against transformers 4's pipeline."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.front.answers.spans import Passage
from shard.backends.neuron.native.shapes import assign, plan_encoder_shapes
from shard.types import RequestError
from tests.answering.models import FAMILIES, REAL, ask, load, settings, tokenizer_of
from tests.answering.oracle import assert_same_answers, pipeline_answers, recorded
from tests.answering.questions import ALL, CAFE, QUESTIONS

both_backends = pytest.mark.parametrize("backend", ["cpu", "neuron"])


def answers(folder, backend, scratch, **fields):
    encoder, tokenizer = load(folder, backend, scratch, **fields), tokenizer_of(folder)
    return [ask(encoder, tokenizer, question, context, **more) for question, context, more in QUESTIONS]


@both_backends
@pytest.mark.parametrize(
    ("family", "config", "dtype", "tolerance"),
    [
        *((family, {}, "float32", 2e-5) for family in FAMILIES),
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}, "float32", 2e-5),
        ("distilbert", {"activation": "relu"}, "float32", 2e-5),
        ("roberta", {"type_vocab_size": 2}, "bfloat16", 0.15),
        ("bert", {}, "float16", 0.02),
    ],
)
def test_a_batch_has_the_logits_of_each_window_alone(
    tiny_encoder, tmp_path, backend, family, config, dtype, tolerance
):
    from transformers import AutoModelForQuestionAnswering

    folder = tiny_encoder(family, **config)
    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(folder).eval(), tokenizer_of(folder)
    contexts = [ALL, "a", "with <pad> or [PAD] in it", CAFE, ALL[:700], "b c", ALL[900:]]
    windows = [Passage(tokenizer, "What?", context, 200, 0).window(0) for context in contexts]
    logits = load(folder, backend, tmp_path, dtype=dtype, length=200).encode(windows)
    for window, ours in zip(windows, logits, strict=True):
        ids, types = torch.tensor(window, dtype=torch.int64)[:, None]
        with torch.no_grad():
            output = model(ids, **({"token_type_ids": types} if family == "bert" else {}))
        theirs = torch.stack([output.start_logits[0], output.end_logits[0]], 1)
        np.testing.assert_allclose(ours, theirs, 0, tolerance)


@both_backends
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_answers_as_the_pipeline_did(tiny_encoder, tmp_path, family, backend):
    assert_same_answers(answers(tiny_encoder(family), backend, tmp_path), recorded(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_record_is_what_the_pipeline_answers(tiny_encoder, family):
    assert_same_answers(pipeline_answers(tiny_encoder(family)), recorded(family))


@pytest.mark.slow
@both_backends
def test_distilbert_answers_as_the_pipeline_did(tmp_path, backend):
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(REAL, allow_patterns=["*.json", "model.safetensors"]))
    ours = answers(folder, backend, tmp_path, max_batch_size=1 if backend == "neuron" else 4)
    assert_same_answers(ours, recorded(REAL))
    assert (ours[0]["answer"], ours[0]["start"], ours[0]["end"]) == ("5", 8, 9)


@given(st.sampled_from(["bert", "roberta"]), st.integers(1, 60), st.integers(4, 40), st.integers(0, 30))
def test_windows_hold_the_whole_context_and_overlap_by_the_stride(
    tiny_encoder, family, words, length, stride
):
    tokenizer, context = tokenizer_of(tiny_encoder(family)), " ".join(ALL.split()[:words])
    whole = tokenizer.encode("The", context)
    count = whole.sequence_ids.count(1)
    room = length - (len(whole) - count)
    if room < count and room <= stride:
        with pytest.raises(RequestError, match="`question`"):
            Passage(tokenizer, "The", context, length, stride)
        return
    passage = Passage(tokenizer, "The", context, length, stride)
    windows = [passage.window(number)[0].tolist() for number in range(len(passage))]
    cuts = [window[passage.lead : -1] for window in windows]
    joined = cuts[0] + [token for cut in cuts[1:] for token in cut[stride:]]
    assert windows[0][: passage.lead] + joined + windows[-1][-1:] == whole.ids
    assert all(len(window) == length for window in windows[:-1])
    assert len(windows[-1]) <= length and (len(cuts) == 1 or len(cuts[-1]) > stride)


def test_asking_for_more_answers_than_there_are_spans_gives_each_span_once(tiny_encoder, tmp_path):
    folder = tiny_encoder()
    found = ask(load(folder, "cpu", tmp_path), tokenizer_of(folder), "The [CLS]", "the lake", top_k=50)
    assert sorted(answer["answer"] for answer in found) == ["lake", "the", "the lake"]


def test_windows_go_to_the_smallest_graphs_that_hold_them():
    shapes = plan_encoder_shapes(settings("", max_batch_size=8))
    calls = assign([20, 300, 128, 129, 5, 7], shapes, packs=False)
    assert [(shape.rows, shape.width, rows) for shape, rows in calls] == [
        (4, 384, [[1], [3], [2], [0]]),
        (4, 128, [[5], [4]]),
    ]
    assert [shape.rows for shape, _ in assign([9] * 9, shapes, packs=False)] == [8, 1]
