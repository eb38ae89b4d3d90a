"""Where the makers' files differ from those that transformers saves."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.checkpoint.architecture import portable
from shard.checkpoint.spec import ModelSpec
from shard.families import describe
from shard.lora.adapter import open_adapter
from shard.types import SetupError
from tests.support import native
from tests.support.adapters import adapter_oracle, write_adapter
from tests.support.checkpoints import served_dir
from tests.support.cpu import cpu_backend, edited_model, rewrite
from tests.support.models import featured_model, oracle, write_featured_model
from tests.support.quantised import quantise

TOKENS = list(range(5, 200, 9))


def flat_qwen(config, tensors):
    config |= config.pop("text_config") | {"model_type": "qwen2_5_vl", "rope_theta": 3e3}
    config["rope_scaling"] = {
        "type": "mrope",
        "mrope_section": config.pop("rope_parameters")["mrope_section"],
    }


def transposed_experts(config, tensors):
    tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}


def llama_4_s_experts_apart(config, tensors):
    for name in [name for name in tensors if ".experts." in name]:
        home, _, roles = name.removesuffix("_proj").rpartition(".")
        for number, stack in enumerate(tensors.pop(name)):
            parts = zip(roles.split("_"), stack.T.chunk(roles.count("_") + 1), strict=True)
            tensors |= {f"{home}.{number}.{role}_proj.weight": each.contiguous() for role, each in parts}


def gemma_s_global_keys(config, tensors):
    del config["text_config"]["per_layer_config"]
    config["text_config"] |= {"global_head_dim": 16, "num_global_key_value_heads": 1}


def gemma_s_unused_keys(config, tensors):
    tensors["model.language_model.layers.3.self_attn.k_proj.weight"] = torch.ones(3, 3)


def a_predicting_layer(config, tensors):
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(3, 3)


def a_predicting_head(config, tensors):
    tensors["mtp.layers.0.self_attn.q_proj.weight"] = torch.ones(3, 3)


def nemotron_s_pattern(config, tensors):
    del config["layers_block_type"], config["time_step_limit"]
    config["hybrid_override_pattern"] = "ME*-"


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("qwen2_5_vl", flat_qwen),
        ("qwen3_vl_moe", transposed_experts),
        ("llama4", llama_4_s_experts_apart),
        ("gemma4-experts", gemma_s_global_keys),
        ("gemma4", gemma_s_unused_keys),
        ("glm4_moe", a_predicting_layer),
        ("qwen3_next", a_predicting_head),
        ("nemotron_h", nemotron_s_pattern),
    ],
)
def test_it_gives_the_same_logits(tmp_path, name, edit):
    folder = edited_model(featured_model(name), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    rewrite(folder, lambda tensors: edit(config, tensors) or tensors)
    (folder / "config.json").write_text(json.dumps(config))

    rows = BySlot(cpu_backend(served_dir(folder))).forward([ForwardSpan(0, 0, TOKENS, len(TOKENS))])
    np.testing.assert_allclose(rows, oracle(featured_model(name)).logits(TOKENS), atol=5e-4)


@pytest.mark.parametrize("name", ["laguna", "granite4-hybrid", "nemotron_h", "qwen3_moe"])
def test_so_do_the_names_that_transformers_has_in_memory(tmp_path, name):
    loaded = oracle(featured_model(name))
    tensors = {key: each.clone() for key, each in loaded.model.state_dict().items()}
    folder = rewrite(edited_model(featured_model(name), tmp_path), lambda _: tensors)

    rows = BySlot(cpu_backend(served_dir(folder))).forward([ForwardSpan(0, 0, TOKENS, len(TOKENS))])
    np.testing.assert_allclose(rows, loaded.logits(TOKENS), atol=5e-4)


def test_olmo_s_rope_scaling_is_for_its_full_layers(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    folder = edited_model(
        featured_model("olmo3"), tmp_path, rope_parameters=None, rope_theta=500000, rope_scaling=scaling
    )

    rows = BySlot(cpu_backend(served_dir(folder))).forward([ForwardSpan(0, 0, TOKENS, len(TOKENS))])
    np.testing.assert_allclose(rows, oracle(folder).logits(TOKENS), atol=5e-4)


def test_a_layer_beyond_those_that_predict_is_still_refused(tmp_path):
    folder = edited_model(featured_model("glm4_moe"), tmp_path, num_nextn_predict_layers=0)
    rewrite(folder, lambda tensors: a_predicting_layer({}, tensors) or tensors)
    with pytest.raises(SetupError, match="has 2 layers, and the weights have more"):
        served_dir(folder)


@pytest.mark.parametrize("family", ["gpt_oss", "ministral3"])
def test_plain_rope_stays_plain_in_a_family_whose_default_is_yarn(family):
    config = {"model_type": family, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
    assert (
        describe(portable(config)).ropes == describe(config).ropes != describe({"model_type": family}).ropes
    )


@pytest.mark.parametrize(
    ("name", "scheme", "only", "sizes"),
    [
        ("gpt_oss", "mxfp4", r"experts\.(gate_up|down)_proj$", {"hidden_size": 64}),
        ("qwen3_moe", "fp8", r"_proj\.weight$", {}),
        ("qwen3_5_moe", "fp8", r"language_model.*(_proj|_qkv|_z)(\.weight)?$", {}),
    ],
)
def test_quantised_experts_give_the_logits_of_their_expanded_weights(tmp_path, name, scheme, only, sizes):
    plain = write_featured_model(tmp_path / "plain", name, **sizes)
    quantised, expanded = quantise(plain, tmp_path, scheme, only=only)
    expected = oracle(expanded).logits(TOKENS)

    assert np.abs(expected - oracle(plain).logits(TOKENS)).max() > 0.01
    for backend in (
        cpu_backend(served_dir(quantised)),
        native.load(quantised, num_cores=2, **native.PLAIN_GRAPHS),
    ):
        rows = BySlot(backend).forward([ForwardSpan(0, 0, TOKENS, len(TOKENS))])
        np.testing.assert_allclose(rows, expected, atol=5e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4-experts", {"target_modules": ["k_proj"]}),  # whose values are its keys
        ("nemotron_h", {"target_modules": ["q_proj"], "use_dora": True}),
        ("gemma4", {"target_modules": ["per_layer_model_projection"], "use_dora": True}),
    ],
)
def test_a_merged_adapter_gives_pefts_logits(tmp_path, jobs, name, settings):
    adapter = write_adapter(tmp_path / "adapter", featured_model(name), r=2, **settings)
    expected = adapter_oracle(featured_model(name), adapter).logits(TOKENS)

    rows = BySlot(cpu_backend(served_dir(adapter))).forward([ForwardSpan(0, 0, TOKENS, len(TOKENS))])
    np.testing.assert_allclose(rows, expected, atol=1e-3)


def test_experts_that_transformers_would_not_read_are_merged_without_it_or_refused(tmp_path, jobs):
    whole = featured_model("llama4")
    apart = rewrite(
        edited_model(whole, tmp_path), lambda tensors: llama_4_s_experts_apart({}, tensors) or tensors
    )
    plain, dora = (
        write_adapter(tmp_path / str(flag), whole, target_modules=["o_proj"], use_dora=flag)
        for flag in (False, True)
    )
    expected = adapter_oracle(whole, plain).logits(TOKENS)
    for path in (plain / "adapter_config.json", dora / "adapter_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(apart)}))

    rows = BySlot(cpu_backend(served_dir(plain))).forward([ForwardSpan(0, 0, TOKENS, len(TOKENS))])
    np.testing.assert_allclose(rows, expected, atol=1e-3)
    with pytest.raises(SetupError, match="finds no weights for .*experts"):
        served_dir(dora)


def test_an_adapter_may_have_either_name_for_laguna_s_shared_expert_and_none_for_the_others(tmp_path):
    def opened(module):
        (tmp_path / "adapter_config.json").write_text(
            json.dumps({"peft_type": "LORA", "r": 2, "target_modules": f".*{module}"})
        )
        shapes = {"A": (2, 48), "B": (14, 2)}
        tensors = {
            f"base_model.model.model.layers.1.{module}.lora_{side}.weight": torch.ones(shapes[side])
            for side in "AB"
        }
        save_file(tensors, tmp_path / "adapter_model.safetensors")
        return open_adapter("tuned", tmp_path, ModelSpec.read(featured_model("laguna")).outline)

    for home in ("shared_expert", "shared_experts"):
        assert opened(f"mlp.{home}.up_proj").layers[1].keys() == {"shared_up"}
    with pytest.raises(SetupError, match="routed experts.*--model-id"):
        opened("mlp.experts.3.up_proj")
