"""What is refused by name, and the evidence that the library would have got each one wrong."""

import pytest

from shard.backends.neuron.library import support
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import SetupError
from tests.support import neuron
from tests.support.models import FAMILIES

LINEAR = {"rope_type": "linear", "factor": 4.0}
INT8 = {"quantize": "int8"}

# (family, config.json, settings, words of the refusal)
SHARED_WITH_THE_DOUBLE = [
    ("llama", {"attention_bias": True}, {}, "attention_bias=True.*--backend cpu"),
    ("llama", {"mlp_bias": True}, {}, "mlp_bias=True.*--backend cpu"),
    ("llama", {"head_dim": 16}, {}, r"head_dim is 16.*\(48 / 4\)"),
    ("mistral", {"head_dim": 16}, {}, "head_dim is 16"),
    ("llama", {"rope_scaling": LINEAR}, {}, "rope_scaling of type 'linear'"),
    ("mistral", {"sliding_window": 5}, {}, r"sliding_window \(5\).*--max-total-tokens to 5"),
    ("mixtral", {"sliding_window": 8}, {}, r"sliding_window \(8\)"),
    ("mixtral", {}, INT8, "mixtral's experts.*leave --quantize out"),
    ("bloom", {}, INT8, "bloom's attention output.*leave --quantize out"),
]
LIBRARY_ONLY = [
    ("llama", {"rotary_percentage": 0.5}, {}, "rotary_percentage=0.5, which transformers ignores"),
    ("llama", {"position_interpolation_factor": 4}, {}, "remove position_interpolation_factor"),
    ("mistral", {"hidden_act": "relu"}, {}, "hidden_act='relu'"),
    ("mixtral", {}, {"num_cores": 3}, "4 experts.*--num-cores 3.*one of 1, 2, 4, 8"),
    ("gpt2", {"activation_function": "relu"}, {}, "activation_function='relu'"),
    ("gpt2", {"layer_norm_epsilon": 0.1}, {}, "layer_norm_epsilon=0.1"),
    ("gpt2", {"scale_attn_weights": False}, {}, "scale_attn_weights=False"),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}, "scale_attn_by_inverse_layer_idx=True"),
    ("opt", {"do_layer_norm_before": False}, {}, "do_layer_norm_before=False"),
    ("opt", {"word_embed_proj_dim": 24}, {}, r"word_embed_proj_dim \(24\)"),
    ("opt", {"enable_bias": False}, {}, "enable_bias=False"),
    ("bloom", {"apply_residual_connection_post_layernorm": True}, {}, "apply_residual_connection"),
]
CASES = SHARED_WITH_THE_DOUBLE + LIBRARY_ONLY


def check(family, options=None, **settings):
    spec = ModelSpec.from_config({"model_type": family, **FAMILIES.get(family, {}), **(options or {})})
    support.check_supported(spec, ShardConfig("", **{"max_total_tokens": 64, **settings}))


@pytest.mark.parametrize(("family", "options", "settings", "words"), CASES, ids=str)
def test_the_refusal_names_the_cause_from_the_config_alone(family, options, settings, words):
    check(family)
    with pytest.raises(SetupError, match=words):
        check(family, options, **settings)


@pytest.mark.parametrize(
    ("name", "case"),
    [*(("emulated", case) for case in CASES), *(("double", case) for case in SHARED_WITH_THE_DOUBLE)],
    ids=lambda value: value if isinstance(value, str) else str(value[:3]),
)
def test_without_the_refusal_the_library_fails_or_is_wrong(tiny_model, monkeypatch, name, case):
    family, options, settings, words = case
    folder = tiny_model(family, **options)
    with pytest.raises(SetupError, match=words):
        neuron.load(name, folder, **settings)
    monkeypatch.setattr(support, "check_supported", lambda spec, config: None)
    try:
        error = neuron.worst_error(neuron.load(name, folder, **settings), folder)
    except SetupError as failure:
        assert failure.__cause__, "the failure is ours, not the library's"
    else:
        assert error > (0.4 if settings == INT8 else 0.05)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gptj", "gpt_neox", ""])
def test_a_missing_family_gets_the_list(family):
    with pytest.raises(SetupError, match=f"'{family}'; it has llama, mistral, mixtral, gpt2, opt, bloom"):
        check(family)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "yarn"), ("mistral", "llama3"), ("mixtral", "linear")]
)
def test_rope_scaling_is_found_in_either_wording(key, family, kind):
    with pytest.raises(SetupError, match=f"type '{kind}'.*cannot apply to {family}"):
        check(family, {key: {"rope_type": kind}})


def test_only_a_family_that_reads_use_sliding_window_obeys_it():
    check("llama", {"sliding_window": 8, "use_sliding_window": True})
    with pytest.raises(SetupError, match=r"sliding_window \(8\)"):
        check("mistral", {"sliding_window": 8, "use_sliding_window": False})


def test_the_length_may_reach_the_model_s_limit_and_not_pass_it():
    check("gpt2", max_total_tokens=256)
    check("bloom", max_total_tokens=100_000)
    with pytest.raises(SetupError, match=r"257 exceeds the model's max_position_embeddings \(256\)"):
        check("gpt2", max_total_tokens=257)


@pytest.mark.parametrize(
    "name",
    [
        "NEURON_RANK_ID",
        "NEURON_LOCAL_TP",
        "NEURON_PP_STAGES",
        "NEURON_VOCAB_PAD_DIVISOR",
        "NEURON_INTERNAL_TRANSFORM_WEIGHT_LAYOUT",
        "NEURON_INTERNAL_ASSUME_ALL_PROMPT_LENGTHS_ARE_EQUAL",
        "NEURON_INTERNAL_THOMAS_PREFETCH",
        "NEURONX_DUMP_TO",
        "ENABLE_PYHLO_FILE_METADATA",
        "NEURON_EXTRACT_GRAPHS_ONLY",
        "HLO_SNAPSHOT_PATH",
    ],
)
def test_variables_that_change_the_library_are_refused(monkeypatch, name):
    monkeypatch.setenv(name, "2" if name == "NEURON_PP_STAGES" else "1")
    with pytest.raises(SetupError, match=f"{name} is set.*unset {name}"):
        check("llama")


def test_variables_at_the_library_s_defaults_are_accepted(monkeypatch, tiny_model):
    monkeypatch.setenv("NEURON_RANK_ID", "0")
    monkeypatch.setenv("NEURON_PP_STAGES", "1")
    assert neuron.load("double", tiny_model("llama")).capabilities.slots == 4
