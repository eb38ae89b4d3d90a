import dataclasses
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shard.backends import whole_prompts
from shard.backends.base import ForwardSpan, Span
from shard.backends.by_slot import BySlot
from shard.backends.cpu import plain, weights
from shard.backends.cpu.decoder import PASS_TOKENS, STRETCH_TOKENS, Decoder
from shard.backends.cpu.linear import Linear
from shard.backends.cpu.loading import load_cpu
from shard.backends.cpu.profile import PROFILE, unsupported_feature
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from tests.backends.contract import Driver, run_random_forwards, run_random_schedule
from tests.support.cpu import cpu_backend, edited_model
from tests.support.models import FEATURED, MULTIMODAL, VOCAB_SIZE, featured_model, oracle
from tests.support.recent_models import RECENT

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "head_dim": ("mistral", {"head_dim": 20}),
    "one-kv-head": ("llama", {"num_key_value_heads": 1}),
    "no-grouping": ("llama", {"num_key_value_heads": 4}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "large-epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "window-of-two": ("mistral", {"sliding_window": 2}),
    "window-of-a-block": ("mistral", {"sliding_window": 32}),
    "window-turned-off": ("qwen2", {"sliding_window": 4, "use_sliding_window": False}),
}
ROPES = {
    "linear": {"type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {"rope_type": "llama3", **LLAMA3},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    "yarn-betas": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 4.0, "beta_slow": 2.0},
}


def batched(model_dir, **fields):
    backend = cpu_backend(model_dir, **fields)
    assert isinstance(backend, Decoder)
    return Driver(backend, model_dir)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(tiny_model, variant):
    family, overrides = VARIANTS[variant]
    run_random_schedule(batched(tiny_model(family, **overrides)), seed=2, steps=40)


@pytest.mark.parametrize("name", [name for name in (*FEATURED, *MULTIMODAL) if name not in RECENT])
def test_each_older_family_matches_transformers(name):
    run_random_forwards(batched(featured_model(name)), seed=5, steps=30)


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_pieces_start_and_end_anywhere_in_a_long_slot(name):
    shape = {"max_input_tokens": PASS_TOKENS, "max_total_tokens": PASS_TOKENS + 40}
    # In so large a pool, windows keep the blocks that a slot is wound back to.
    driver = batched(featured_model(name), max_batch_total_tokens=40 * PASS_TOKENS, **shape)
    run_random_forwards(driver, seed=6, steps=25)


@pytest.mark.parametrize("is_step", [False, True], ids=["prompt", "drafts"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_token_that_overflows_does_not_spoil_the_prefix_before_it(name, is_step):
    driver = batched(featured_model(name))
    driver.backend.backend.embedding[0] = torch.inf
    driver.tokens = lambda count: [driver.random.randrange(1, VOCAB_SIZE) for _ in range(count)]
    driver.forward(driver.piece(0, 3))
    sound = driver.tokens(7)
    logits = driver.backend.forward([ForwardSpan(0, 3, [*sound, 0, 5], 3, is_step)])
    assert np.isnan(logits).any(axis=1).tolist() == [False, True, True]
    driver.held[0] += sound[:5]
    driver.share(0, 1, 8)
    driver.forward(driver.step(0))
    driver.forward(driver.piece(1, 1))
    driver.forward(driver.step(0), driver.step(1))
    driver.verify()


@pytest.mark.parametrize("rope", ROPES)
def test_rope_scalings_match_transformers(tiny_model, tmp_path, rope):
    settings = {"rope_parameters": None, "rope_theta": 1000.0, "rope_scaling": ROPES[rope]}
    run_random_schedule(batched(edited_model(tiny_model(), tmp_path, **settings)), seed=3, steps=20)


@pytest.mark.parametrize("window", [None, 50, STRETCH_TOKENS, 200])
def test_prompts_longer_than_a_pass(tiny_model, window):
    folder = tiny_model("mistral", sliding_window=window)
    driver = batched(folder, max_input_tokens=PASS_TOKENS + 90, max_total_tokens=PASS_TOKENS + 95)
    driver.prefill({2: 3, 0: PASS_TOKENS + 90, 3: STRETCH_TOKENS + 1})
    driver.score(1, PASS_TOKENS - 1)
    driver.decode(3, 0, 1, 2, steps=5)
    driver.verify()


def test_more_slots_than_a_padded_batch(tiny_model):
    driver = batched(tiny_model(), max_batch_size=37)
    driver.prefill({slot: 1 + slot * 7 % 32 for slot in range(37)})
    for count in (37, 33, 5, 3):
        driver.decode(*driver.random.sample(range(37), count))
    driver.verify()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("window", [None, 10])
def test_nothing_left_in_the_cache_reaches_a_request(tiny_model, poison, window):
    driver = batched(tiny_model("mistral", sliding_window=window))
    for cache in driver.backend.backend.caches.values():
        cache.keys.fill_(poison)
        cache.values.fill_(poison)
    driver.prefill({1: 32, 3: 1, 2: 30})
    driver.decode(1, 2, 3, steps=4)
    driver.verify()


def test_a_request_that_overflows_harms_neither_neighbour_nor_heir(tiny_model):
    driver = batched(tiny_model())
    backend = driver.backend
    backend.backend.embedding[0] = torch.inf  # padding rows are made of this token too
    healthy = driver.oracle.logits([5, 6, 7, 8])
    broken, neighbour = driver.whole.prefill([Span(0, 0, [0] * 32), Span(1, 0, [5, 6, 7])])
    np.testing.assert_allclose(neighbour, healthy[2], atol=5e-4)
    still_broken, neighbour = driver.whole.decode([Span(0, 32, [9]), Span(1, 3, [8])])
    np.testing.assert_allclose(neighbour, healthy[3], atol=5e-4)
    assert np.isnan([broken, still_broken]).all()
    backend.release(0)
    driver.tokens = lambda count: [11] * count
    driver.prefill({0: 30})
    driver.decode(0, steps=4)
    driver.verify()


@pytest.fixture(params=["this-processor", "16-bit-rows", "no-llvm"])
def any_rows(request, monkeypatch):
    """Processors with 16-bit products keep the rows in 16 bits, which any other can do slowly."""
    if request.param == "16-bit-rows":
        monkeypatch.setattr(weights, "fastest_linear", lambda name, *_: (Linear, getattr(torch, name)))
    elif request.param == "no-llvm":
        monkeypatch.setitem(sys.modules, "shard.backends.cpu.kernels.product", None)


@pytest.mark.usefixtures("any_rows")
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.3), ("float16", 0.04)])
def test_half_precision_stays_close(tiny_model, family, dtype, tolerance):
    backend = cpu_backend(tiny_model(family), dtype=dtype)
    assert backend.capabilities.dtype == dtype
    run_random_schedule(Driver(backend, tiny_model(family), tolerance), seed=4, steps=20)


@pytest.mark.usefixtures("any_rows")
@pytest.mark.parametrize("name", ["qwen3", "phi4", "gemma2", "gemma3_text", "granite"])
def test_special_features_hold_in_half_precision(name):
    backend = cpu_backend(featured_model(name), dtype="float16")
    run_random_forwards(Driver(backend, featured_model(name), 0.06), seed=4, steps=12)


@pytest.mark.usefixtures("any_rows")
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_long_prompt_reads_back_a_half_precision_cache(tiny_model, family):
    length = STRETCH_TOKENS + 9
    backend = cpu_backend(tiny_model(family), dtype="float16", max_input_tokens=length, max_total_tokens=160)
    driver = Driver(backend, tiny_model(family), 0.04)
    driver.prefill({1: length, 0: 3})
    driver.decode(0, 1)
    driver.verify()


@pytest.mark.usefixtures("any_rows")
def test_scores_lifted_by_large_biases_keep_their_differences(tiny_model, tmp_path):
    folder = edited_model(tiny_model("qwen2"), tmp_path, rope_parameters=None, rope_theta=1e12)
    tensors = load_file(folder / "model.safetensors")
    for part, bias in (("q", 32), ("k", 128)):  # in each head's slowest pair, as in trained Qwen2 models
        tensors[f"model.layers.0.self_attn.{part}_proj.bias"][11::12] = bias
        tensors[f"model.layers.0.self_attn.{part}_proj.weight"][11::12] = 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    run_random_schedule(Driver(cpu_backend(folder, dtype="bfloat16"), folder, 0.3), seed=4, steps=20)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_prompt_s_logits_are_computed_a_piece_at_a_time(tiny_model, monkeypatch, family):
    monkeypatch.setattr(plain, "_SCORE_PIECE_BYTES", 16 * 4 * VOCAB_SIZE)
    monkeypatch.setattr(whole_prompts, "SCORED_ROWS", 16)
    backend = BySlot(cpu_backend(tiny_model(family), max_input_tokens=40))
    tokens = list(range(40))
    with torch.profiler.profile(record_shapes=True) as profile:
        rows = list(whole_prompts.scored_rows(backend, ForwardSpan(0, 0, tokens)))

    shapes = [
        shape for event in profile.events() for shape in event.input_shapes if shape[-1:] == [VOCAB_SIZE]
    ]
    assert (
        {16} <= {shape[-2] for shape in shapes if len(shape) > 1} <= {1, 8, 16, 48}
    )  # 48 is the head itself
    np.testing.assert_allclose(rows, oracle(tiny_model(family)).logits(tokens), atol=5e-4)


@pytest.mark.parametrize(
    ("settings", "feature"),
    [
        ({"model_type": "cohere"}, "cohere family"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": ROPES["dynamic"], "max_position_embeddings": 63}, "dynamic RoPE past 63"),
    ],
)
def test_what_the_decoder_cannot_match_is_named(tiny_model, settings, feature):
    spec = ModelSpec.from_config({**ModelSpec.read(tiny_model()).raw, **settings})
    assert feature in unsupported_feature(spec, ShardConfig("", max_total_tokens=64))


def test_a_model_s_own_code_counts_only_if_trusted(tiny_model):
    spec = ModelSpec.from_config(
        {**ModelSpec.read(tiny_model()).raw, "auto_map": {"AutoModelForCausalLM": "a.B"}}
    )
    config = ShardConfig("")
    assert unsupported_feature(spec, config) is None
    assert "own code" in unsupported_feature(spec, dataclasses.replace(config, trust_remote_code=True))


@pytest.mark.parametrize("name", ["granite", "qwen2", "qwen3_5", "lfm2", "gemma4"])
def test_doctor_counts_the_cache_that_is_allocated_and_its_pool_is_lazy(name):
    config = ShardConfig(
        str(featured_model(name)), dtype="bfloat16", max_input_tokens=63, max_total_tokens=64
    )
    decoder = load_cpu(config, spec := ModelSpec.read(config.model_dir))
    allocated = sum(cache.keys[1:].nbytes + cache.values[1:].nbytes for cache in set(decoder.caches.values()))
    allocated += sum(each.inputs[1:].nbytes + each.matrices[1:].nbytes for each in decoder.states.values())
    assert PROFILE.memory(spec, config).cache == allocated and decoder.capabilities.pool.is_lazy
