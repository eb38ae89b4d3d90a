"""The back end against transformers, in the shapes and settings that the contract suite leaves out."""

import numpy as np
import pytest
import torch

from shard.backends.base import Span
from shard.backends.neuron.library.layout import CONTINUOUS_FAMILIES, FAMILIES, kv_heads_per_core
from shard.checkpoint.spec import ModelSpec
from tests.backends.contract import TOLERANCE, Driver, run_random_schedule
from tests.support import neuron
from tests.support.neuron import edited_copy, rope_written_by, worst_error

pytestmark = pytest.mark.slow

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("optimum_graphs", [False, True], ids=["own", "optimum"])
def test_a_random_schedule_without_prompt_logits(library, tiny_model, family, optimum_graphs):
    shape = {"max_batch_size": 3, "max_input_tokens": 9, "max_total_tokens": 12, "num_cores": 2}
    backend = neuron.load(library, tiny_model(family), optimum_graphs=optimum_graphs, **shape)
    backend.warmup()
    run_random_schedule(Driver(backend, tiny_model(family)), seed=2, steps=25)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "least", "most"), [("bfloat16", 0.03, 0.4), ("float16", 1e-3, 0.03)])
def test_half_precision_differs_by_its_own_rounding(library, tiny_model, family, dtype, least, most):
    backend = neuron.load(library, tiny_model(family), dtype=dtype, num_cores=2)
    assert backend.capabilities.dtype == dtype
    assert least < worst_error(backend, tiny_model(family)) < most


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "opt"])
@pytest.mark.parametrize(("dtype", "cores"), [("float32", 1), ("bfloat16", 2)])
def test_int8_differs_by_its_own_rounding(library, tiny_model, family, dtype, cores):
    backend = neuron.load(library, tiny_model(family), quantize="int8", dtype=dtype, num_cores=cores)
    assert 0.03 < worst_error(backend, tiny_model(family)) < 0.4


@pytest.mark.parametrize("family", CONTINUOUS_FAMILIES)
@pytest.mark.parametrize("major", [4, 5])
def test_rope_theta_survives_either_wording(library, tiny_model, tmp_path, family, major):
    folder = edited_copy(tiny_model(family), tmp_path / "model", rope_written_by(major))
    assert worst_error(neuron.load(library, folder), tiny_model(family)) < TOLERANCE


@pytest.mark.parametrize("major", [4, 5])
def test_llama3_scaling_survives_either_wording(library, tiny_model, tmp_path, major):
    scaled = tiny_model("llama", rope_scaling=dict(LLAMA3))
    backend = neuron.load(library, edited_copy(scaled, tmp_path / "model", rope_written_by(major)))
    assert worst_error(backend, scaled) < TOLERANCE
    assert worst_error(backend, tiny_model("llama")) > 0.1


@pytest.mark.parametrize(
    ("family", "heads", "kv_heads", "cores"),
    [
        ("llama", 4, 1, 2),
        ("llama", 9, 3, 2),
        ("llama", 6, 2, 4),
        ("llama", 6, 6, 4),
        ("llama", 24, 8, 12),
        ("mistral", 8, 2, 8),
        ("mistral", 32, 8, 12),
        ("mixtral", 4, 2, 8),
    ],
)
def test_heads_that_the_cores_do_not_divide(tiny_model, monkeypatch, family, heads, kv_heads, cores):
    from shard.emulator import runtime

    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 4 * heads}
    folder = tiny_model(family, num_hidden_layers=1, **sizes)
    uploaded, upload = set(), runtime.DeviceTensor.__init__

    def note_shape(tensor, *arguments):
        upload(tensor, *arguments)
        uploaded.add(tuple(tensor.shape))

    monkeypatch.setattr(runtime.DeviceTensor, "__init__", note_shape)
    assert worst_error(neuron.load("emulated", folder, num_cores=cores), folder) < TOLERANCE
    caches = {shape[2] for shape in uploaded if len(shape) == 4 and shape[:2] == (64, 4)}
    assert caches == {kv_heads_per_core(ModelSpec.read(folder), cores)}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1, "intermediate_size": 63}),
        ("mistral", {"sliding_window": 64, "hidden_act": "swish"}),
        ("mixtral", {"sliding_window": 64, "num_experts_per_tok": 3}),
        ("gpt2", {"n_inner": 101, "n_head": 3, "activation_function": "gelu_fast"}),
        ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu_pytorch_tanh"}),
        ("opt", {"pad_token_id": 1, "ffn_dim": 101, "activation_function": "gelu_new"}),
        ("opt", {"num_attention_heads": 3, "activation_function": "silu"}),
        ("bloom", {"n_head": 3}),
    ],
    ids=str,
)
def test_options_that_are_accepted_are_right(tiny_model, family, options):
    folder = tiny_model(family, **options)
    assert worst_error(neuron.load("emulated", folder, num_cores=2), folder) < TOLERANCE


@pytest.mark.parametrize(
    ("experts", "width", "heads", "kv_heads", "cores"),
    [(2, 100, 6, 2, 6), (2, 52, 5, 5, 10), pytest.param(8, 56, 32, 8, 24, marks=pytest.mark.slow)],
)
def test_experts_whose_width_their_cores_do_not_divide(tiny_model, experts, width, heads, kv_heads, cores):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 4 * heads}
    folder = tiny_model("mixtral", num_local_experts=experts, intermediate_size=width, **sizes)
    assert worst_error(neuron.load("emulated", folder, num_cores=cores), folder) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_stored_in_half_precision_are_widened(tiny_model, tmp_path, family):
    def stored_as(dtype):
        return lambda weights: weights.update({name: w.half().to(dtype) for name, w in weights.items()})

    narrow = edited_copy(tiny_model(family), tmp_path / "narrow", tensors=stored_as(torch.float16))
    wide = edited_copy(tiny_model(family), tmp_path / "wide", tensors=stored_as(torch.float32))
    assert worst_error(neuron.load("emulated", narrow), wide) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2", "bloom"])
def test_both_sides_of_a_bucket_edge(library, tiny_model, family):
    shape = {"max_batch_size": 2, "max_input_tokens": 130, "max_total_tokens": 132}
    backend = neuron.load(library, tiny_model(family), enable_prefill_logprobs=True, **shape)
    driver = Driver(backend, tiny_model(family))
    for length in (127, 128, 129):
        driver.score(1, length)
        driver.decode(1)
    driver.prefill({0: 126, 1: 3})
    for _ in range(6):  # slot 0 is parked on each position around the edge, and at last when it is full
        driver.decode(0)
        driver.decode(1)
    driver.rewind(0)
    driver.decode(0, 1)
    driver.verify()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_smallest_shape(library, tiny_model, family):
    backend = neuron.load(
        library, tiny_model(family), max_batch_size=1, max_input_tokens=1, max_total_tokens=2
    )
    backend.warmup()
    driver = Driver(backend, tiny_model(family))
    driver.prefill({0: 1})
    driver.decode(0)
    driver.verify()


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_learned_positions_last_to_the_end_of_their_table(library, tiny_model, family):
    folder = tiny_model(family, max_position_embeddings=16)
    driver = Driver(neuron.load(library, folder, max_input_tokens=15, max_total_tokens=16), folder)
    driver.prefill({0: 14, 1: 2})
    driver.decode(0, 1, steps=2)
    driver.decode(1, steps=12)
    driver.verify()


def test_long_llama_prompts_go_through_the_flash_attention_kernel(tiny_model, monkeypatch):
    from shard.emulator import kernels

    folder = tiny_model("llama", max_position_embeddings=4096, num_hidden_layers=1)
    shape = {"max_batch_size": 1, "max_input_tokens": 4095, "max_total_tokens": 4096}
    driver = Driver(neuron.load("emulated", folder, **shape), folder)
    monkeypatch.setattr(kernels, "_CAUSAL_ATTENTION", "withdrawn")
    with pytest.raises(Exception, match="no NKI kernel"):
        driver.prefill({0: 2049})
    monkeypatch.undo()
    driver.prefill({0: 2049})
    driver.decode(0)
    driver.verify()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_overflow_harms_neither_a_neighbour_nor_the_next_request(library, model_with_a_nan_token, family):
    folder = model_with_a_nan_token(family)
    backend = neuron.load(library, folder, max_batch_size=2, max_input_tokens=128, max_total_tokens=200)
    driver = Driver(backend, folder)
    driver.tokens = lambda count: [driver.random.randrange(8, 300) for _ in range(count)]
    driver.prefill({0: 128, 1: 125})
    assert np.isnan(backend.decode([Span(0, 128, [7])])).all()  # beyond the next prompt's bucket
    driver.decode(1)
    driver.release(0)
    driver.prefill({0: 3})
    driver.decode(0, 1, steps=4)
    driver.verify()
