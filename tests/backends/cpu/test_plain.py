import functools

import numpy as np
import pytest
import torch
import transformers

from shard.backends.base import Span
from shard.backends.cpu.plain import PlainBackend
from shard.types import SetupError
from tests.backends.contract import Driver, run_random_schedule
from tests.support.cpu import cpu_backend, edited_model, rewrite
from tests.support.models import FAMILIES, Oracle, oracle

SMALL = {"hidden_size": 32, "num_hidden_layers": 2}
ROBERTA = {**SMALL, "num_attention_heads": 4, "intermediate_size": 32, "is_decoder": True, "pad_token_id": 1}
MODELS = {
    "gpt2": {},
    "mixtral": {"sliding_window": 10, "hidden_act": "gelu"},
    "opt": {},
    "bloom": {},
    "llama": {"hidden_act": "gelu"},
    "cohere": {**FAMILIES["llama"], "logit_scale": 0.5},  # scales what its head returns
    "gemma2": {"hidden_activation": "gelu"},  # caps its scores
    "mamba": {**SMALL, "state_size": 4},
    "rwkv": {**SMALL, "context_length": 64},
    "roberta": ROBERTA,  # numbers its positions from the padding id
    "openai-gpt": FAMILIES["gpt2"],  # has no cache
}
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "doubled"

class Doubled(LlamaForCausalLM):
    config_class = Config

    def forward(self, input_ids):
        output = super().forward(input_ids)
        output.logits = 2 * output.logits
        return output
"""


def plain(model_dir, **fields):
    backend = cpu_backend(model_dir, **fields)
    assert isinstance(backend, PlainBackend)
    return Driver(backend, model_dir)


@pytest.mark.parametrize("family", MODELS)
def test_other_families_match_transformers(tiny_model, logs, family):
    driver = plain(tiny_model(family, **MODELS[family]))
    driver.score(0, 20)
    run_random_schedule(driver, seed=6, steps=15)
    # In transformers 4, these two have caches that only `generate` can drive.
    if family not in ("gemma2", "mamba") or not transformers.__version__.startswith("4."):
        assert any("recompute" in message for message in logs) == (family == "openai-gpt")


@pytest.mark.parametrize("family", [name for name in MODELS if name != "openai-gpt"])
def test_a_sound_cache_is_kept_in_bfloat16(tiny_model, logs, family):
    if family in ("gemma2", "mamba") and transformers.__version__.startswith("4."):
        pytest.skip("only `generate` can drive its cache")
    plain(tiny_model(family, **MODELS[family]), dtype="bfloat16")
    assert not any("recompute" in message for message in logs)


@pytest.mark.parametrize("fault", ["changes its logits", "fails with"])
def test_a_faulty_cache_is_not_used(tiny_model, monkeypatch, logs, fault):
    forward = transformers.GPT2LMHeadModel.forward

    def faulty(self, input_ids, past_key_values=None, use_cache=None):
        if past_key_values is not None and fault == "fails with":
            raise IndexError("no room")
        return forward(self, input_ids, use_cache=use_cache)

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", faulty)
    run_random_schedule(plain(tiny_model("gpt2")), seed=7, steps=10)
    assert any(fault in message for message in logs)


@pytest.mark.parametrize(
    ("dtype", "shift", "factor"),
    [("float16", 0, 1.1), ("float16", 0, 1.02), ("bfloat16", 0, 1.02), ("float32", -100, 1.02)],
)
def test_neither_rounding_nor_a_shift_of_all_logits_excuses_a_faulty_cache(
    tiny_model, monkeypatch, logs, dtype, shift, factor
):
    forward = transformers.GPT2LMHeadModel.forward

    def faulty(self, input_ids, **arguments):
        output = forward(self, input_ids, **arguments)
        output.logits = output.logits * (factor if input_ids.shape[1] == 1 else 1) + shift
        return output

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", functools.wraps(forward)(faulty))
    plain(tiny_model("gpt2"), dtype=dtype)
    assert any("changes its logits" in message for message in logs)


def test_a_cache_that_loses_all_but_the_last_token_of_a_prompt_is_not_used(tiny_model, monkeypatch):
    forward = transformers.GPT2LMHeadModel.forward

    def faulty(self, input_ids, **arguments):
        output = forward(self, input_ids, **arguments)
        if input_ids.shape[1] > 1 and arguments.get("use_cache"):
            spoilt = torch.cat([input_ids[:, :-1] * 0, input_ids[:, -1:]], 1)
            output.past_key_values = forward(self, spoilt, **arguments).past_key_values
        return output

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", functools.wraps(forward)(faulty))
    run_random_schedule(plain(tiny_model("gpt2")), seed=7, steps=10)


def test_a_model_that_must_be_told_its_positions_keeps_its_cache(tiny_model, monkeypatch, logs):
    forward = transformers.GPT2LMHeadModel.forward

    def from_zero(self, input_ids, position_ids=None, **arguments):  # as Bamba does
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1])[None]
        return forward(self, input_ids, position_ids=position_ids, **arguments)

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", functools.wraps(forward)(from_zero))
    run_random_schedule(plain(tiny_model("gpt2")), seed=9, steps=10)
    assert not any("recompute" in message for message in logs)


def test_longrope_switches_every_key_to_its_long_factors(tiny_model):
    rope = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0]}
    folder = tiny_model(
        "phi3", **FAMILIES["llama"], original_max_position_embeddings=16, rope_scaling=rope, hidden_act="gelu"
    )
    driver = plain(folder)
    driver.prefill({0: 13, 1: 15})
    for _ in range(6):
        driver.verify()  # step by step, since the switch changes the logits of earlier positions too
        driver.decode(0, 1)
    driver.verify()


def test_dynamic_rope_follows_each_request_s_own_length(tiny_model):
    folder = tiny_model(max_position_embeddings=16, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    prompt = list(range(10, 24))
    expected = Oracle(folder).model.generate(
        torch.tensor([prompt]),
        max_new_tokens=8,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    driver = plain(folder)
    driver.backend.prefill([Span(0, 0, prompt)])
    for step, token in enumerate(expected.sequences[0, len(prompt) : -1].tolist()):
        driver.prefill({1: 32})
        driver.release(1)
        (logits,) = driver.backend.decode([Span(0, len(prompt) + step, [token])])
        assert logits == pytest.approx(expected.logits[step + 1][0].numpy(), abs=driver.tolerance)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mpt", {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 40}),
        ("roberta", {**ROBERTA, "max_position_embeddings": 42}),
    ],
)
def test_slots_end_where_the_model_s_positions_do(tiny_model, family, settings):
    folder = tiny_model(family, **settings)
    with pytest.raises(SetupError, match="--max-total-tokens 40"):
        cpu_backend(folder, max_total_tokens=41)
    backend = cpu_backend(folder, max_total_tokens=40)
    tokens = list(range(10, 50))
    backend.prefill([Span(0, 0, tokens[:32])])
    for position in range(32, 40):
        (logits,) = backend.decode([Span(0, position, [tokens[position]])])
    assert logits == pytest.approx(oracle(folder).logits(tokens)[-1], abs=1e-3)


def test_rope_settings_written_by_transformers_5_count_in_any_version(tiny_model, tmp_path):
    rope = {"rope_type": "default", "rope_theta": FAMILIES["mixtral"]["rope_theta"]}
    folder = edited_model(tiny_model("mixtral"), tmp_path, rope_theta=None, rope_parameters=rope)
    run_random_schedule(Driver(cpu_backend(folder), tiny_model("mixtral")), seed=8, steps=5)


def test_a_model_s_own_code_runs_when_trusted(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # restores sys.path, which transformers extends
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Doubled"}
    folder = edited_model(tiny_model(), tmp_path, model_type="doubled", auto_map=classes)
    (folder / "own.py").write_text(REMOTE_CODE)
    logits = cpu_backend(folder, trust_remote_code=True).prefill([Span(0, 0, [5, 6, 7])])
    assert logits[0] == pytest.approx(2 * oracle(tiny_model()).logits([5, 6, 7])[-1], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_layer": 3}, "lack .* transformer.h.2"),
        ({"n_positions": 63}, "--max-total-tokens 63"),
        ({"model_type": "unheard-of"}, "cannot load .*unheard-of"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "--trust-remote-code"),
    ],
)
def test_a_model_that_cannot_be_served_is_named(tiny_model, tmp_path, settings, message):
    with pytest.raises(SetupError, match=message):
        cpu_backend(edited_model(tiny_model("gpt2"), tmp_path, **settings))


@pytest.mark.parametrize(
    ("family", "saved", "settings", "tensor"),
    [
        ("mamba", {}, {"num_hidden_layers": 1}, "backbone.layers.1."),
        ("cohere", {"attention_bias": True}, {"attention_bias": False}, "layers.0.self_attn.k_proj.bias"),
        ("cohere", {"use_qk_norm": True}, {"use_qk_norm": False}, "layers.0.self_attn.k_norm.weight"),
    ],
)
def test_trained_tensors_that_the_config_leaves_out_are_named(
    tiny_model, tmp_path, family, saved, settings, tensor
):
    folder = edited_model(tiny_model(family, **MODELS[family], **saved), tmp_path, **settings)
    with pytest.raises(SetupError, match=f"{tensor}.*would leave out"):
        cpu_backend(folder)


def test_spare_tensors_that_play_no_part_in_text_are_passed_over(tiny_model, tmp_path):
    model = tiny_model("cohere", **MODELS["cohere"])
    spare = (
        *("model.layers.2.eh_proj.weight", "model.layers.0.attn.bias", "v_head.summary.weight"),
        *("model.visual.blocks.0.mlp.fc1.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"),
    )
    folder = edited_model(model, tmp_path, num_nextn_predict_layers=1)
    rewrite(folder, lambda tensors: tensors | {name: torch.ones(2) for name in spare})

    run_random_schedule(Driver(cpu_backend(folder), model), seed=3, steps=5)


@pytest.mark.parametrize("option", [{"scale_attn_weights": False}, {"scale_attn_by_inverse_layer_idx": True}])
def test_gpt2s_scales_count_in_any_version(tiny_model, option):
    folder, prompt = tiny_model("gpt2", **option), [5, 6, 7, 8]
    [logits] = cpu_backend(folder).prefill([Span(0, 0, prompt)])
    np.testing.assert_allclose(logits, oracle(folder).logits(prompt)[-1], atol=5e-4)
