"""Finding a family's weights in each form that checkpoints take."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from shard.checkpoint.reader import select
from shard.checkpoint.spec import ModelSpec
from shard.families import describe
from shard.families.tensors import TensorMap
from shard.types import SetupError
from tests.backends.contract import Driver, run_random_forwards
from tests.support.checkpoints import served_dir
from tests.support.cpu import cpu_backend, edited_model, rewrite
from tests.support.models import FEATURED, MULTIMODAL, featured_model

TOWER = "vision_tower.vision_model.encoder.layers.2.mlp.fc1.weight"  # one layer deeper than the text model


def opened(folder):
    stored = load_file(folder / "model.safetensors")
    return stored, describe(ModelSpec.read(folder).raw)


def as_multimodal(folder, scratch, body, head):
    """A Mistral as the text model of a mistral3 checkpoint, which transformers 4.47 does not know."""
    wrapped = edited_model(folder, scratch)
    config = {"model_type": "mistral3", "text_config": ModelSpec.read(folder).raw}
    (wrapped / "config.json").write_text(json.dumps(config))

    def rename(name):
        return head if name == "lm_head.weight" else body + name.removeprefix("model.")

    return rewrite(wrapped, lambda found: {TOWER: torch.ones(3, 3)} | {rename(n): found[n] for n in found})


@pytest.mark.parametrize("name", [*FEATURED, *MULTIMODAL])
def test_the_map_names_every_tensor_of_the_text_model(name):
    stored, model = opened(featured_model(name))
    text = {key: tuple(x.shape) for key, x in stored.items() if not re.search("visual|vision|projector", key)}
    assert TensorMap(model, stored, text).shapes() == text


def test_stacked_experts_give_the_same_weights_as_separate_ones():
    import transformers

    folder = featured_model("mixtral")
    stored, model = opened(folder)
    stacked = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    if stacked.keys() == stored.keys():
        pytest.skip("this transformers does not stack experts")
    separate, together = (TensorMap(model, names).layer(1) for names in (stored, stacked))
    assert separate.keys() == together.keys() >= {"router", "gate.3", "up.3", "down.3"}
    for role, piece in together.items():
        tensor = stacked[piece.name] if piece.expert is None else stacked[piece.name][piece.expert]
        assert torch.equal(select(tensor, piece.rows), stored[separate[role].name])


@pytest.mark.parametrize(
    ("body", "head"),
    [("language_model.model.", "language_model.lm_head.weight"), ("model.language_model.", "lm_head.weight")],
)
def test_the_text_model_of_a_multimodal_checkpoint_is_served_by_any_transformers(
    tiny_model, tmp_path, body, head
):
    folder = as_multimodal(tiny_model("mistral"), tmp_path, body, head)
    run_random_forwards(Driver(cpu_backend(served_dir(folder)), tiny_model("mistral")), seed=1, steps=10)

    rewrite(folder, lambda found: {name: found[name] for name in found if name != head})
    with pytest.raises(SetupError, match=f"lack {head}"):
        served_dir(folder)


def test_a_family_that_transformers_4_lacks_is_served(tiny_model, tmp_path):
    # With RoPE in every layer, SmolLM3 computes what Llama does.
    settings = {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "no_rope_layers": [1, 1]}
    served = served_dir(edited_model(tiny_model(), tmp_path, **settings))
    run_random_forwards(Driver(cpu_backend(served), tiny_model()), seed=1, steps=10)
