"""What doctor says of a quantised checkpoint, from its config and from its headers."""

import pytest
import torch

from tests.support.checkpoints import LLAMA_2_7B, assert_says, config_only, edit_json, finding, to_pickle
from tests.support.cpu import rewrite

UP = "model.layers.0.mlp.up_proj"
GPTQ, AWQ, FP8 = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq"}, {"quant_method": "fp8"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def compressed(weights=(), **settings):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, **dict(weights)}}
    whole = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"g": group}}
    return whole | settings


def rotated(location):
    transform = {
        "type": "hadamard",
        "head_dim": 128,
        "apply": [{"location": location, "targets": ["Linear"]}],
    }
    return compressed(transform_config={"config_groups": {"R1": transform}})


def doctor(name, tmp_path, settings, **fields):
    return finding(
        name, config_only(tmp_path / "model", LLAMA_2_7B | {"quantization_config": settings}), **fields
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "hqq"}, "quant_method='hqq'"),
        ({"bits": 4}, "quant_method=None"),
        ({"quant_method": "mxfp4", "swizzled": True}, "swizzled=True"),
        ({"quant_method": "gptq"}, "does not give bits"),
        (GPTQ | {"bits": 5}, "bits=5"),
        (GPTQ | {"bits": "4"}, "bits='4'"),
        (GPTQ | {"group_size": 0}, "group_size=0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 6}}}, "bits=6"),
        (AWQ | {"version": "gemv_fast"}, "version='gemv_fast'"),
        (AWQ | {"backend": "llm-awq"}, "backend='llm-awq'"),
        (AWQ | {"bits": 8}, "bits=8"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size=[128]"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ'"),
        (MODELOPT | {"quantized_layers": {"lm_head": {"quant_algo": "NVFP4_SVD"}}}, "NVFP4_SVD"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "af4"}, "bnb_4bit_quant_type"),
        (compressed(format="marlin-24"), "format='marlin-24'"),
        (compressed(format="dense"), "save_compressed=True"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config in"),
        (compressed({"type": "codebook"}), "type='codebook'"),
        (compressed({"type": "float", "num_bits": 6}), "num_bits=6"),
        (compressed({"strategy": "block"}), "does not give block_structure"),
        (rotated("input"), "location='input'"),
    ],
)
def test_a_key_that_we_lack_is_named_from_the_config_alone(machine, tmp_path, settings, words):
    assert_says(doctor("model", tmp_path, settings), "fail: ", "quantization_config of", words)


@pytest.mark.parametrize(
    ("settings", "title"),
    [
        (GPTQ | {"is_marlin_format": False, "damp_percent": 0.01}, "4-bit GPTQ"),
        (AWQ | {"version": "GEMM"}, "AWQ"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "bitsandbytes NF4"),
        (compressed(sparsity_config={"format": "dense", "sparsity_structure": "2:4"}), "INT4"),
        (rotated("weight_output"), "compressed-tensors INT4"),
    ],
)
def test_doctor_states_the_expanded_size(machine, tmp_path, settings, title):
    assert_says(doctor("quantisation", tmp_path, settings), "ok: ", title, "12.6 GiB in bfloat16")


def test_on_neuron_the_size_is_the_device_s_and_the_native_engine_serves(machine, tmp_path):
    device = {"instance_type": "inf2.xlarge"}

    assert "6.3 GiB in int8" in doctor("quantisation", tmp_path, AWQ, quantize="int8", **device)
    assert_says(doctor("engine", tmp_path, AWQ, **device), "ok: native", "cannot read a quantised checkpoint")
    asked = doctor("family", tmp_path, AWQ, neuron_engine="library", **device)
    assert_says(asked, "fail: ", "--neuron-engine native")


def test_an_encoder_is_refused(machine, tmp_path):
    bert = {"model_type": "bert", "architectures": ["BertForQuestionAnswering"], "quantization_config": FP8}

    assert "takes unquantised weights" in finding("model", config_only(tmp_path / "model", LLAMA_2_7B | bert))


def without(part):
    return lambda tensors: {name: each for name, each in tensors.items() if name != f"{UP}.{part}"}


def changed(part, change):
    return lambda tensors: tensors | {f"{UP}.{part}": change(tensors.get(f"{UP}.{part}")).contiguous()}


STATE = "weight.quant_state.bitsandbytes__nf4"
DAMAGE = [
    ("fp8", without("weight_scale_inv"), f"lack {UP}.weight_scale_inv"),
    ("fp8", changed("weight_scale_inv", lambda t: t.T), "has the shape [2, 4], and its weight"),
    ("fp8", changed("weight", lambda t: t.bfloat16()), "weight_scale_inv, which is part of no weight in FP8"),
    ("fp8", changed("weight", lambda t: t[:60]), "[60, 32] and config.json implies [64, 32]"),
    ("awq", without("qzeros"), f"lack {UP}.qzeros"),
    ("awq", without("qweight"), f"holds {UP}.qzeros"),
    ("awq", changed("scales", lambda t: t.int()), "scales holds I32 values"),
    ("gptq", changed("qzeros", lambda t: t[:1]), "qzeros has the shape [1, 8]"),
    ("gptq", changed("qweight", lambda t: t[0]), "qweight has the shape [64]"),
    ("gptq", changed("bias", lambda _: torch.ones(64)), f"hold {UP}.bias"),
    ("gptq-act-order", without("g_idx"), f"lack {UP}.g_idx"),
    ("modelopt-nvfp4", without("weight_scale_2"), f"lack {UP}.weight_scale_2"),
    ("modelopt-nvfp4", changed("pre_quant_scale", lambda _: torch.ones(32)), "pre_quant_scale, which is"),
    ("ct-w4a16-zeros", without("weight_zero_point"), f"lack {UP}.weight_zero_point"),
    ("ct-w4a16", changed("weight_shape", lambda t: 2 * t), "weight_packed has the shape [64, 4]"),
    ("ct-nvfp4", without("weight_global_scale"), f"lack {UP}.weight_global_scale"),
    ("nf4-double", without("weight.nested_absmax"), f"lack {UP}.weight.nested_absmax"),
    ("nf4", changed(STATE, lambda t: t[:-9]), "does not describe a matrix"),
    ("nf4", changed("weight", lambda t: t[1:]), "has 1023 bytes"),
    ("bnb-int8", changed("weight_format", lambda t: t + 2), "in a GPU's tiles"),
]


@pytest.mark.parametrize(("scheme", "damage", "words"), DAMAGE)
def test_a_part_that_is_missing_or_damaged_is_named(machine, twins, scheme, damage, words):
    assert_says(finding("weights", rewrite(twins(scheme).quantised, damage)), "fail: ", words)


def test_quantised_tensors_need_their_config(machine, twins):
    folder = twins("fp8").quantised
    edit_json(folder / "config.json", drop=["quantization_config"])

    assert_says(
        finding("weights", folder), "weight_scale_inv, and its config.json has no quantization_config"
    )


def test_a_pickle_whose_shapes_are_in_its_data_is_refused(machine, twins):
    to_pickle(folder := twins("nf4").quantised)

    assert_says(finding("weights", folder), "fail: ", "are pickled", "safetensors")
