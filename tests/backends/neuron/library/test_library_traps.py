"""The library's traps, sprung on purpose with no back end in between. The double must have each one too."""

import pytest
import torch

from shard import emulator
from shard.backends.neuron.library.model import library_module
from tests.support.models import VOCAB_SIZE
from tests.support.neuron import edited_copy, gap, rope_written_by

RIGHT, WRONG = 1e-4, 0.1
PROMPT = [11, 12, 13, 14, 15]
CLASSES = {
    "llama": "LlamaForSampling",
    "gpt2": "GPT2ForSamplingWithContextBroadcasting",
    "opt": "OPTForSampling",
    "bloom": "BloomForSampling",
}


@pytest.fixture
def llama(tiny_model):
    """With the default theta, which the bare library cannot lose."""
    return tiny_model("llama", rope_theta=10000.0)


@pytest.fixture
def build(library, llama):
    if library == "emulated":
        emulator.activate()

    def make(folder=llama, family="llama", continuous=True, options=None, start=True, **arguments):
        configs = library_module("config")
        shared = configs.ContinuousBatchingConfig(batch_size_for_shared_caches=3) if continuous else None
        defaults = {"batch_size": 3, "tp_degree": 2, "n_positions": [16], "context_length_estimate": [8]}
        model = getattr(library_module(f"{family}.model"), CLASSES[family]).from_pretrained(
            str(folder),
            neuron_config=configs.NeuronConfig(continuous_batching=shared, **options or {}),
            **{**defaults, **arguments},
        )
        if start:
            model.to_neuron()
        return model

    return make


@torch.no_grad()
def call(model, ids, positions, slots):
    return model(torch.tensor(ids), torch.tensor(positions), torch.tensor(slots))


def prefill(model, slot, tokens=PROMPT):
    return call(model, [tokens], [list(range(len(tokens)))], [slot])


def next_step(model, slot):
    return call(model, [[20]], [[len(PROMPT)]], [slot])[0]


def test_a_decode_corrupts_the_slots_left_out(build, llama):
    model = build()
    prefill(model, 0)
    prefill(model, 2)
    assert gap(llama, [*PROMPT, 20], next_step(model, 0)) < RIGHT
    assert gap(llama, [*PROMPT, 20], next_step(model, 2)) > WRONG


def test_a_prefill_of_width_one_corrupts_the_other_slots_and_one_padded_to_two_does_not(build, llama):
    model = build()
    prefill(model, 0)
    assert gap(llama, [9], call(model, [[9, 0]], [[0, 0]], [1])[0]) < RIGHT
    assert gap(llama, [*PROMPT, 20], next_step(model, 0)) < RIGHT
    prefill(model, 1, [9])
    assert gap(llama, [*PROMPT, 20], next_step(model, 0)) > WRONG


def test_ids_and_positions_must_share_a_dtype(build):
    with pytest.raises(RuntimeError, match="dtype"):
        build()(torch.tensor([[5]]), torch.tensor([[0]], dtype=torch.int32), torch.tensor([0]))


def test_logits_are_float32_and_lie_with_the_vocabulary_first(build):
    logits = call(build(amp="bf16"), [[5]] * 3, [[0]] * 3, [0, 1, 2])
    assert (logits.dtype, logits.shape, logits.stride()) == (torch.float32, (3, VOCAB_SIZE), (1, 3))


def test_a_nan_beyond_the_prompt_bucket_outlives_its_request(build, model_with_a_nan_token):
    model = build(model_with_a_nan_token("llama"))
    prefill(model, 0)
    call(model, [[7]], [[12]], [0])
    assert prefill(model, 0).isfinite().all()
    assert next_step(model, 0).isnan().all()


def test_default_prompt_buckets_stop_at_half_the_positions(build):
    model = build(n_positions=300, context_length_estimate=None)
    assert (model.token_buckets, model.context_buckets) == ([128, 256, 300], [64, 128, 150])
    with pytest.raises(AssertionError, match="invalid input prompt length"):
        prefill(model, 0, [5] * 151)


def test_a_prompt_bucket_may_not_exceed_the_positions(build):
    with pytest.raises(AssertionError):
        build(context_length_estimate=[17])


def test_decoding_past_the_end_raises_a_bare_stop_iteration(build):
    model = build()
    call(model, [[5]], [[15]], [0])
    with pytest.raises(StopIteration):
        call(model, [[5]], [[16]], [0])


def test_prompt_logits_keep_their_padding_and_change_the_rows_of_a_decode(build, llama):
    model = build(options={"output_all_logits": True})
    assert prefill(model, 2).shape == (1, len(PROMPT), VOCAB_SIZE + 1)
    rows = call(model, [[20]], [[len(PROMPT)]], [2])
    assert len(rows) == 3
    assert gap(llama, [*PROMPT, 20], rows[2]) < RIGHT


def test_rope_theta_is_lost_from_a_config_of_transformers_5(build, tiny_model, tmp_path):
    original = tiny_model("llama")
    model = build(edited_copy(original, tmp_path / "model", rope_written_by(5)))
    assert gap(original, PROMPT, prefill(model, 0)[0]) > WRONG


def test_a_missing_output_layer_becomes_the_embedding(build, llama, tmp_path):
    folder = edited_copy(llama, tmp_path / "model", tensors=lambda weights: weights.pop("lm_head.weight"))
    tied = edited_copy(folder, tmp_path / "tied", lambda fields: fields.update(tie_word_embeddings=True))
    assert gap(tied, PROMPT, prefill(build(folder), 0)[0]) < RIGHT


@pytest.mark.parametrize("family", ["gpt2", "opt", "bloom"])
def test_three_families_cannot_batch_continuously(build, tiny_model, family):
    arguments = {"prompt_batch_size": 3} if family == "gpt2" else {}
    build(tiny_model(family), family, continuous=False, **arguments)
    with pytest.raises(AssertionError):
        build(tiny_model(family), family, **arguments)


def test_gpt2_must_be_told_that_every_row_has_its_own_prompt(build, tiny_model):
    with pytest.raises(RuntimeError, match="broadcast shape"):
        call(build(tiny_model("gpt2"), "gpt2", continuous=False), [PROMPT] * 3, [0, 1, 2, 3, 4], [0] * 3)


def test_a_static_batch_is_padded_on_the_left_and_shares_one_position(build, tiny_model):
    folder = tiny_model("opt")
    model, paddings = build(folder, "opt", continuous=False), [0, 2, 4]
    call(model, [[0] * padding + PROMPT[padding:] for padding in paddings], [0, 1, 2, 3, 4], paddings)
    for padding, row in zip(paddings, call(model, [[20]] * 3, [5], paddings), strict=True):
        assert gap(folder, [*PROMPT[padding:], 20], row) < RIGHT


def test_loading_never_falls_back_to_compiling(build, tmp_path):
    build().save(str(tmp_path))
    same, other = build(start=False), build(start=False, amp="bf16")
    for model in (same, other):
        model.load(str(tmp_path))
    same.to_neuron()
    with pytest.raises(FileNotFoundError, match="Could not find a matching NEFF"):
        other.to_neuron()
