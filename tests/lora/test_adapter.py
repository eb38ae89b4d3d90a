import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import shard
from shard.checkpoint.reader import select
from shard.checkpoint.spec import ModelSpec
from shard.families.tensors import TensorMap
from shard.lora.adapter import open_adapters
from shard.lora.factors import read_factors
from shard.types import SetupError
from tests.support.adapters import adapter_oracle, three_adapters, write_adapter
from tests.support.cpu import edited_model
from tests.support.models import featured_model

ROLES = ("q", "k", "v", "o", "gate", "up", "down")

Q = "base_model.model.model.layers.0.self_attn.q_proj"


def opened(folder, model_dir):
    model = ModelSpec.read(model_dir).architecture
    return open_adapters([("mine", str(folder))], model)[0]


def assert_matches_peft(folder, model_dir):
    adapter = opened(folder, model_dir)
    modules = dict(adapter_oracle(model_dir, folder).model.base_model.model.named_modules())
    tensors = TensorMap(ModelSpec.read(model_dir).architecture, modules)
    for index, factors in enumerate(read_factors(adapter)):
        for role, piece in tensors.layer(index).items():
            module = modules.get(piece.name.removesuffix(".weight"))
            assert (role in factors) == (role in ROLES and hasattr(module, "lora_A"))
            if role in factors:
                expected = select(module.get_delta_weight("default"), piece.rows)
                torch.testing.assert_close(factors[role].b @ factors[role].a, expected)
    return adapter


@pytest.fixture
def base():
    return featured_model("llama")


@pytest.fixture
def edited(base, tmp_path):
    """A copy of the adapter on q and v, with other settings or tensors."""

    def edit(tensors=dict, **settings):
        folder = shutil.copytree(dict(three_adapters(base))["attention"], tmp_path / "adapter")
        config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        save_file(tensors({name: x.clone() for name, x in load_file(weights).items()}), weights)
        return folder

    return edit


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_factors_multiply_to_peft_s_update(family):
    folder = featured_model(family)
    adapters = [assert_matches_peft(path, folder) for _, path in three_adapters(folder)]
    assert [adapter.rank for adapter in adapters] == [8, 4, 5]
    assert tuple(adapters[0].layers[0]) == ROLES


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": r".*\.1\.mlp\.(up|down)_proj"}),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["o_proj"]}),
        ("llama", {"target_modules": ["q_proj"], "layers_to_transform": 0, "layers_pattern": "layers"}),
        ("mixtral", {"target_modules": ["q_proj", "o_proj"]}),
        ("llava", {"target_modules": ["q_proj"]}),
    ],
)
def test_targets_are_peft_s(tmp_path, family, settings):
    assert_matches_peft(write_adapter(tmp_path, featured_model(family), **settings), featured_model(family))


def test_a_pickle_in_16_bits_is_read(base, edited):
    folder = edited(lambda tensors: {name: x.bfloat16() for name, x in tensors.items()})
    weights = folder / "adapter_model.safetensors"
    torch.save(load_file(weights), folder / "adapter_model.bin")
    weights.unlink()
    assert_matches_peft(folder, base)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_tomorrows_variant": True}, "use_tomorrows_variant"),
        *(({"init_lora_weights": init}, "changed base") for init in ("pissa_niter_4", "OLoRA", "loftq")),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"use_rslora": "false"}, "without quotes"),
        ({"rank_pattern": {"q_proj": "4"}}, "without quotes"),
        ({"alpha_pattern": {"(": 4}}, "regular expression"),
        ({"target_modules": [1]}, "a string"),
        ({"lora_alpha": float("nan")}, "finite"),
        ({"r": 5}, r"\[4, 48\], and this model needs \[5, 48\]"),
        ({"target_modules": ["q_proj"]}, "v_proj, which adapter_config.json leaves out"),
        ({"target_modules": "all-linear"}, "lacks model.layers.0.self_attn.k_proj"),
    ],
)
def test_settings_that_cannot_be_applied_exactly_are_refused_by_name(base, edited, settings, cause):
    with pytest.raises(SetupError, match=f"(?s)adapter 'mine'.*{cause}"):
        opened(edited(**settings), base)


@pytest.mark.parametrize(
    "name",
    [
        f"{Q}.base_layer.bias",
        f"{Q}.lora_magnitude_vector",
        "base_model.model.lm_head.lora_A.weight",
        "base_model.model.model.embed_tokens.lora_embedding_A",
        "base_model.model.model.embed_tokens.weight",
        "base_model.model.model.layers.2.self_attn.q_proj.lora_A.weight",
    ],
)
def test_no_tensor_is_passed_over(base, edited, name):
    with pytest.raises(SetupError, match=f"'mine'.*{name.removeprefix('base_model.model.')}"):
        opened(edited(lambda tensors: tensors | {name: torch.ones(4, 48)}), base)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [(lambda x: x[:0], "no tensors with data"), (lambda x: x.char(), "I8"), (lambda x: x / 0, "NaN")],
)
def test_damaged_weights_are_refused(base, edited, edit, cause):
    with pytest.raises(SetupError, match=f"'mine'.*{cause}"):
        read_factors(opened(edited(lambda tensors: {name: edit(x) for name, x in tensors.items()}), base))


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_missing_file_is_named(base, edited, file):
    folder = edited()
    (folder / file).unlink()
    with pytest.raises(SetupError, match=f"'mine'.*{file}"):
        opened(folder, base)


@pytest.mark.parametrize(
    ("sizes", "cause"), [({"num_hidden_layers": 3}, "lacks"), ({"num_key_value_heads": 4}, "shape")]
)
def test_a_base_of_another_shape_is_refused(base, edited, tmp_path, sizes, cause):
    with pytest.raises(SetupError, match=f"'mine'.*{cause}"):
        opened(edited(), edited_model(base, tmp_path, **sizes))


def test_a_byte_order_mark_changes_nothing(base, edited):
    config = edited() / "adapter_config.json"
    clean = opened(config.parent, base)
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert opened(config.parent, base) == clean


def test_a_name_is_used_once(base):
    with pytest.raises(SetupError, match="Two adapters are named 'everywhere'"):
        open_adapters(three_adapters(base) * 2, ModelSpec.read(base).architecture)


def test_checking_needs_no_torch(base):
    program = (
        "import sys; from shard.checkpoint.spec import ModelSpec;"
        "from shard.lora.adapter import open_adapters;"
        "open_adapters([('a', sys.argv[2])], ModelSpec.read(sys.argv[1]).architecture);"
        "assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", program, base, three_adapters(base)[0][1]]
    subprocess.run(command, cwd=Path(shard.__file__).parents[1], check=True, timeout=120)
