"""The graphs against transformers."""

import pytest

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.families.catalogue import FAMILIES
from tests.backends.contract import Driver
from tests.support import native
from tests.support.models import FEATURED, SMOLLM2, featured_model, oracle, real_model
from tests.support.neuron import edited_copy
from tests.support.recent_models import RECENT


def check(model_dir, tolerance=5e-4, **fields):
    backend = native.load(model_dir, **{**native.PLAIN_GRAPHS, **fields})
    native.exercise(Driver(backend, model_dir, tolerance))
    return backend


def test_every_family_has_a_model_here():
    assert {family for family, _ in FEATURED.values()} == set(FAMILIES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cores"),
    [(name, cores) for name in FEATURED for cores in ([4] if name in RECENT else [1, 2, 4])],
)
def test_each_family(name, cores):
    check(featured_model(name), num_cores=cores)


@pytest.mark.parametrize("name", ["gemma3", "mistral3"])
def test_the_text_model_of_a_multimodal_checkpoint(name):
    check(featured_model(name), num_cores=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "cores", "sizes"),
    [
        ("qwen2", 2, {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72}),
        ("llama", 3, {"num_attention_heads": 4, "num_key_value_heads": 4, "mlp_bias": True}),
        ("qwen2", 8, {"num_attention_heads": 14, "num_key_value_heads": 2, "hidden_size": 56}),
        ("llama", 12, {"num_attention_heads": 16, "num_key_value_heads": 8, "hidden_size": 64}),
        ("gemma", 24, {"num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": 1}),
        ("mixtral", 24, {"num_local_experts": 2, "intermediate_size": 100, "num_hidden_layers": 1}),
    ],
)
def test_cores_that_divide_neither_heads_nor_widths(tiny_model, family, cores, sizes):
    check(tiny_model(family, **sizes), num_cores=cores)


@pytest.mark.parametrize(("experts", "chosen"), [(8, 1), (9, 3)])
def test_other_counts_of_experts(tiny_model, experts, chosen):
    check(tiny_model("mixtral", num_local_experts=experts, num_experts_per_tok=chosen), num_cores=2)


def test_one_slot_with_the_default_buckets(tiny_model):
    folder = tiny_model("llama", max_position_embeddings=1024)
    shape = {"max_batch_size": 1, "max_input_tokens": 600, "max_total_tokens": 602, "speculate": 0}
    driver = Driver(native.load(folder, **shape, **native.DEFAULT_GRAPHS), folder)
    driver.forward(driver.piece(0, 127))
    driver.forward(driver.step(0))
    driver.forward(driver.piece(0, 472))
    driver.forward(driver.step(0))
    driver.forward(driver.step(0))
    driver.verify()


# The tiny models' logits reach about 5. They are far more sensitive than trained ones.
@pytest.mark.parametrize("name", ["llama", "gemma2", "granite"])
@pytest.mark.parametrize(
    ("dtype", "quantize", "tolerance"),
    [("bfloat16", None, 0.4), ("float16", None, 0.05), ("bfloat16", "int8", 0.7)],
)
def test_narrow_types(name, dtype, quantize, tolerance):
    check(featured_model(name), tolerance, num_cores=2, dtype=dtype, quantize=quantize)


@pytest.mark.parametrize(
    ("dtype", "quantize", "tolerance"),
    [("bfloat16", None, 0.4), ("float16", None, 0.05), ("float16", "int8", 0.7)],
)
def test_narrow_types_of_experts(tiny_model, dtype, quantize, tolerance):
    # With every expert chosen, rounding cannot change the routing.
    folder = tiny_model("mixtral", num_local_experts=3, num_experts_per_tok=3)
    check(folder, tolerance, num_cores=4, dtype=dtype, quantize=quantize)


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_int8_is_exact_on_weights_that_it_can_hold(tmp_path, name):
    def make_ternary(weights):
        for key, weight in weights.items():
            if key.endswith("_proj.weight"):
                weights[key] = weight.sign() * (weight.abs() > 0.1) * weight[:, :1].abs()

    folder = edited_copy(featured_model(name), tmp_path / "ternary", None, make_ternary)
    check(folder, num_cores=3, quantize="int8")


@pytest.mark.slow
def test_smollm2():
    folder = real_model(SMOLLM2)
    shape = {"max_batch_size": 2, "speculate": 0, "num_cores": 2}
    backend = BySlot(native.load(folder, **shape, **native.PLAIN_GRAPHS))
    tokens = [504, 3575, 282, 4649, 314, 7042, 30, 378, 3575, 282, 4692, 314, 14579, 30, 378, 3575]
    rows = [*backend.forward([ForwardSpan(1, 0, tokens[:-1], len(tokens) - 1)])]
    shared = backend.share(1, 0, len(tokens) - 1)
    backend.forward([ForwardSpan(0, shared, tokens[shared:-1], 0)])
    rows += [*backend.forward([ForwardSpan(0, len(tokens) - 1, tokens[-1:], is_step=True)])]
    assert abs(oracle(folder).logits(tokens) - rows).max() < 1e-3
