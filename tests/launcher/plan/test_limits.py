"""Limits that are left out follow from those given, and a conflict names both sides."""

import pytest

from tests.support.checkpoints import LLAMA_2_7B, assert_says, config_only, finding, planner

ORIGINS = {"max_input_tokens": "MAX_INPUT_LENGTH", "max_batch_total_tokens": "MAX_BATCH_TOTAL_TOKENS"}


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {}, (4, 2047, 2048)),
        ({"max_position_embeddings": 512}, {}, (4, 511, 512)),
        ({"model_type": "mistral", "sliding_window": 1024}, {}, (4, 1023, 1024)),
        ({"model_type": "mistral", "sliding_window": 1024}, {"backend": "cpu"}, (4, 2047, 2048)),
        ({}, {"max_input_tokens": 3000}, (4, 3000, 4024)),
        ({}, {"max_input_tokens": 4000}, (4, 4000, 4096)),
        ({}, {"max_batch_prefill_tokens": 1000}, (4, 1000, 2048)),
        ({}, {"max_batch_size": 8, "max_batch_total_tokens": 8192}, (8, 1023, 1024)),
        (
            {},
            {"max_input_tokens": 2048, "max_total_tokens": 4096, "max_batch_total_tokens": 8192},
            (2, 2048, 4096),
        ),
    ],
    ids=str,
)
def test_what_is_left_out_is_derived(config, given, expected, inf2, tmp_path):
    made = planner(config_only(tmp_path / "model", LLAMA_2_7B | config), **given)

    assert made.failures == []
    assert (
        made.config.max_batch_size,
        made.config.max_input_tokens,
        made.config.max_total_tokens,
    ) == expected


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (
            {"max_input_tokens": 64, "max_total_tokens": 64},
            ["(from MAX_INPUT_LENGTH)", "(from --max-total-tokens)"],
        ),
        ({"max_total_tokens": 8192}, ["8192", "the model has 4096 positions"]),
        ({"max_total_tokens": 1}, ["leave room for a prompt token"]),
        ({"max_batch_size": 0}, ["max_batch_size is 0", "1 or more"]),
        ({"max_input_tokens": 100, "max_batch_prefill_tokens": 50}, ["is 100", "is 50", "one prefill"]),
        (
            {"max_total_tokens": 4096, "max_batch_total_tokens": 4000},
            ["4000 (from MAX_BATCH_TOTAL_TOKENS)", "max_total_tokens is 4096", "raise the first to 4096"],
        ),
    ],
    ids=str,
)
def test_a_conflict_names_the_values_and_their_origins(given, words, inf2, tmp_path):
    model = config_only(tmp_path / "model", LLAMA_2_7B)

    assert_says(finding("limits", model, origins=ORIGINS, **given), "fail: ", *words)


@pytest.mark.parametrize(
    ("stored", "chosen"), [("float16", "float16"), ("float32", "bfloat16"), (None, "bfloat16")]
)
def test_neuron_keeps_a_checkpoints_16_bit_dtype(stored, chosen, inf2, tmp_path):
    assert (
        planner(config_only(tmp_path / "model", LLAMA_2_7B | {"torch_dtype": stored})).config.dtype == chosen
    )
