"""What we read from a config.json is what transformers reads."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from shard.checkpoint.architecture import check_loadable, read_spec
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import parameter_count
from shard.families import describe
from shard.families.catalogue import FAMILIES, outline
from shard.types import SetupError
from tests.support.models import longrope
from tests.support.servers import ROOT

BEFORE_VERSION_5 = transformers.__version__.startswith("4.")
TRAINED = "original_max_position_embeddings"
ROPES = {
    "default": {},
    "linear": {"type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        TRAINED: 512,
    },
    "yarn": {"rope_type": "yarn", "factor": 4.0},
    "yarn-attention": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, "beta_fast": 8.0},
}
NEWER_ROPES = {  # transformers 4.47 ignores these settings
    "yarn-trained": {"rope_type": "yarn", "factor": 4.0, TRAINED: 512},
    "yarn-mscale": {
        "rope_type": "yarn",
        "factor": 4.0,
        "mscale": 2.0,
        "mscale_all_dim": 0.5,
        "truncate": False,
    },
    "longrope": {**longrope(64)["rope_scaling"], TRAINED: 1024},
    "longrope-factor": {**longrope(64)["rope_scaling"], TRAINED: 1024, "factor": 16.0},
}


def their_config(model_type, **settings):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_omitted_keys_take_the_defaults_of_transformers(family):
    theirs = their_config(family)
    ours = outline({"model_type": family})
    assert ours == outline(theirs.to_dict())
    has_head = type(theirs) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING if has_head else transformers.MODEL_MAPPING
    model_class = classes[type(theirs)]  # its import needs a real device
    with torch.device("meta"):
        model = model_class(theirs)
    saved = model.state_dict()
    buffers = sum(each.numel() for name, each in model.named_buffers() if name in saved)
    head = 0 if has_head or ours.tied_embeddings else ours.vocab_size * ours.hidden_size
    assert (
        parameter_count(ModelSpec.from_config({"model_type": family}))
        == model.num_parameters() + buffers + head
    )


@pytest.mark.parametrize("wrapper", ["gemma3", "mistral3", "llava", "llava_next"])
def test_a_text_config_takes_its_own_family_s_defaults(wrapper):
    text = {"hidden_size": 1024, "num_hidden_layers": 7}
    theirs = their_config(wrapper, text_config=text)
    ours = describe({"model_type": wrapper, "text_config": text})
    written = theirs.to_dict()
    if BEFORE_VERSION_5:  # it obeys only the text model's setting, and does not save this one
        del written["tie_word_embeddings"]
    assert ours == describe(written)
    assert (ours.family, ours.vocab_size) == (theirs.text_config.model_type, theirs.text_config.vocab_size)


@pytest.mark.parametrize("name", [*ROPES, *NEWER_ROPES])
def test_rope_tables_equal_those_of_transformers(name):
    if name in NEWER_ROPES and BEFORE_VERSION_5:
        pytest.skip("this transformers lacks these RoPE settings")
    settings = {"rope_theta": 5e4, "rope_scaling": (ROPES | NEWER_ROPES)[name] or None}
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(
        config=their_config("llama", **settings)
    )
    expected = theirs(torch.zeros(1), torch.arange(1024)[None])
    (rope,) = describe({"model_type": "llama", **settings}).ropes
    for ours, table in zip(rope.cos_sin(np.arange(1024)), expected, strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, table[0, :, :64], rtol=0, atol=3e-4)


def test_only_a_rope_that_changes_earlier_keys_with_every_token_limits_the_slots():
    phi = describe({"model_type": "phi3", **longrope(48, trained=4096)})
    dynamic = describe({"model_type": "llama", "rope_scaling": ROPES["dynamic"]})

    assert (phi.short_length, phi.max_length) == (4096, None)
    dynamic.check_length(2048)
    with pytest.raises(SetupError, match=r"rope_type.*--max-total-tokens 2048"):
        dynamic.check_length(2049)


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"hidden_act": "relu"}, 'hidden_act = "relu"'),
        ("arcee", {"hidden_act": "silu"}, 'hidden_act = "silu"'),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads"),
        ("llama", {"head_dim": 7}, "head_dim"),
        ("llama", {"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        (
            "mistral",
            {"rope_parameters": {**ROPES["yarn"], "llama_4_scaling_beta": 0.1}},
            "llama_4_scaling_beta",
        ),
        (
            "qwen3_vl_text",
            {"rope_scaling": {"type": "default", "xdrope_section": [16, 24]}},
            "xdrope_section",
        ),
        ("qwen3_vl_moe_text", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 32}, "sliding_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"03": {"sliding_window": 4}}}, "per_layer_config"),
        ("olmo3", {"rope_theta": 3000}, "rope_theta"),
        ("laguna", {"swa_rope_parameters": {"rope_theta": 9}}, "swa_rope_parameters"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("gpt_oss", {"hidden_act": "relu"}, "hidden_act"),
        ("muse_glimmer_text", {"layer_rope_theta": [7.0] * 52}, "layer_rope_theta"),
        ("glm4_moe", {"topk_method": "greedy"}, "topk_method"),
        ("glm4_moe", {"n_group": 5}, "n_group"),
        ("glm4_moe_lite", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("laguna", {"gating": False}, "gating"),
        ("laguna", {"moe_apply_router_weight_on_input": True}, "moe_apply_router_weight_on_input"),
        ("nemotron_h", {"hybrid_override_pattern": "M?*-"}, "hybrid_override_pattern"),
        ("nemotron_h", {"sliding_window": 9}, "sliding_window"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("llama4_text", {"layer_types": ["sliding_attention"] * 48}, "layer_types"),
        ("qwen3", {"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ("phi3", longrope(3), "short_factor"),
        ("gemma", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_a_key_that_we_do_not_implement_is_refused_by_name(family, settings, named):
    config = {"model_type": family, **settings}
    with pytest.raises(SetupError, match=named):
        describe(config)
    assert ModelSpec.from_config(config).outline.num_layers == outline({"model_type": family}).num_layers


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_size": "2304"},
        {"num_hidden_layers": 10**9},
        {"num_attention_heads": 0},
        {"layer_types": ["full_attention"]},
        {"query_pre_attn_scalar": -1},
        {"attention_bias": "false"},
        {"rope_scaling": "linear"},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_malformed_value_is_named(settings, nested):
    config = (
        {"model_type": "gemma3", "text_config": settings} if nested else {"model_type": "gemma2", **settings}
    )
    for read in (describe, lambda config: read_spec(config, "the model")):
        with pytest.raises(SetupError, match=next(iter(settings))):
            read(config)


def test_the_spec_of_gemma_3_comes_from_its_text_model():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    scaling = {"rope_type": "linear", "factor": 8.0}
    by_layer = {"full_attention": {**scaling, "rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}
    for rope in ({"rope_scaling": scaling}, {"rope_parameters": by_layer}):
        spec = read_spec({"model_type": "gemma3", "text_config": text | rope}, "gemma-3-4b")
        mixers = [layer.mixer for layer in spec.architecture.layers]
        assert (spec.outline.hidden_size, mixers[0].head_dim) == (2560, 256)
        assert (spec.rope_theta, spec.rope_scaling, spec.outline.tied_embeddings) == (1e6, scaling, True)
        assert [(each.window, spec.outline.ropes[each.rope].theta) for each in mixers[4:6]] == [
            (1024, 1e4),
            (None, 1e6),
        ]
        assert parameter_count(spec) == 3_880_263_168


def test_a_llama_config_that_states_no_length_sets_no_limit():
    assert ModelSpec.from_config({"model_type": "llama"}).max_positions is None
    assert ModelSpec.from_config({"model_type": "llama", "max_position_embeddings": 99}).max_positions == 99


def test_a_parameter_count_is_exact_or_absent():
    qwen3_8b = {
        "model_type": "qwen3",
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    }
    assert parameter_count(ModelSpec.from_config(qwen3_8b)) == 8_190_735_360
    unknown = {**qwen3_8b, "model_type": "cohere"}
    assert describe(unknown) is None and parameter_count(ModelSpec.from_config(unknown)) == 0


def test_a_key_that_neither_we_nor_transformers_can_run_is_named():
    config = {"model_type": "mistral3", "text_config": {"hidden_act": "relu"}}
    with pytest.raises(SetupError, match='hidden_act = "relu".*cannot run mistral3'):
        check_loadable(ModelSpec.from_config(config), "the model", trust_remote_code=False)


def test_describing_a_model_imports_no_heavy_package():
    program = (
        "import sys; from shard.families import describe; from shard.families.tensors import TensorMap;"
        "TensorMap(describe({'model_type': 'gemma3_text'})).shapes();"
        "assert not {'numpy', 'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=120)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {"linear_num_key_heads": 5}),
        ("gemma4_text", {"num_kv_shared_layers": 28}),
        ("gemma4_text", {"num_global_key_value_heads": 0, "attention_k_eq_v": True}),
        ("gemma4_text", {"per_layer_config": {"1": 5}}),
        ("granitemoehybrid", {"mamba_n_heads": 9000}),
        ("granitemoehybrid", {"time_step_limit": [0, 10**400]}),
        ("gpt_oss", {"head_dim": 1}),
        ("llama", {"rms_norm_eps": 10**400}),
        ("lfm2", {"block_ffn_dim_multiplier": 1e308}),
        ("llama4_text", {"attn_temperature_tuning": "false"}),
        ("llama4_text", {"no_rope_layers": ["0"] * 48}),
    ],
)
def test_a_value_that_no_model_can_have_is_named(family, settings):
    with pytest.raises(SetupError, match=f"{next(iter(settings))} is .* and must be"):
        outline({"model_type": family, **settings})


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(
            (family, {"rope_parameters": None})
            for family in ("gemma4_text", "laguna", "gpt_oss", "ministral3")
        ),
        ("ministral3", {"rope_parameters": _YARN}),
        ("ministral3", {"rope_scaling": _YARN, "rope_theta": 777.0}),
        ("ministral3", {"rope_theta": 777.0}),
        ("gpt_oss", {"rope_scaling": _YARN, "rope_theta": 777.0}),
        ("glm4_moe_lite", {"first_k_dense_replace": 0}),
    ],
)
def test_a_config_means_what_transformers_makes_of_it(family, settings):
    resolved = their_config(family, **settings).to_json_string(use_diff=False)
    assert describe({"model_type": family, **settings}) == describe(json.loads(resolved))


def test_laguna_s_own_share_of_rope_holds_where_a_section_has_none():
    model = describe(
        {"model_type": "laguna", "partial_rotary_factor": 0.25, "rope_parameters": {"full_attention": _YARN}}
    )
    assert model.attentions[0].rotary_dim == 32
