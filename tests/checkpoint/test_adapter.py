"""Adapter-only folders. The oracle is the adapter as peft runs it, unmerged."""

import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForQuestionAnswering

from launcher.commands.export import export
from launcher.plan.planner import Planner
from tests.answering.models import write_encoder
from tests.support.checkpoints import assert_says, edit_json, finding, options, refusal, served_dir, snapshot
from tests.support.hub import TOKEN
from tests.support.models import VOCAB_SIZE, Oracle, oracle

PROMPT = [1, 40, 41, 42, 43, 44]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def tune(base, folder, added_tokens=0, pickled=False, **lora):
    """Saves a random adapter, and returns its logits for PROMPT."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base)
    if added_tokens:
        model.resize_token_embeddings(VOCAB_SIZE + added_tokens, mean_resizing=False)
    tuned = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, **lora)).eval()
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
        tuned.save_pretrained(folder, safe_serialization=not pickled)
        return tuned(torch.tensor([PROMPT])).logits[0].numpy()


def assert_gives(served, logits):
    np.testing.assert_allclose(Oracle(served).logits(PROMPT), logits, atol=1e-3)


@pytest.fixture
def adapter(tiny_model, tmp_path, machine, jobs):
    tune(tiny_model(), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ({}, {}),
        ({}, {"target_modules": "all-linear", "use_rslora": True, "pickled": True}),
        ({}, {"use_dora": True}),
        ({}, {"added_tokens": 2}),
        ({}, {"added_tokens": 2, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ({}, {"added_tokens": 2, "trainable_token_indices": [40, VOCAB_SIZE]}),
        ({"tie_word_embeddings": True}, {"added_tokens": 2, "trainable_token_indices": [40, VOCAB_SIZE]}),
        ({"tie_word_embeddings": True}, {"added_tokens": 2, "modules_to_save": ["embed_tokens"]}),
        ({"tie_word_embeddings": True}, {"added_tokens": 2, "target_modules": ["embed_tokens", "lm_head"]}),
        ({"attention_bias": True}, {"bias": "all"}),
        ({"tie_word_embeddings": True}, {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
        ({"tie_word_embeddings": True}, {"target_modules": ["q_proj", "embed_tokens"]}),
        ({"tie_word_embeddings": True}, {"target_modules": ["q_proj", "lm_head"]}),
        ({"family": "gpt2"}, {"fan_in_fan_out": True}),
        ({"family": "mixtral"}, {"target_modules": ["q_proj", "v_proj"]}),
    ],
    ids=str,
)
def test_the_merged_model_computes_what_the_adapter_does(base, settings, tiny_model, tmp_path, machine, jobs):
    logits = tune(tiny_model(**base), tmp_path / "adapter", **settings)
    before = snapshot(tmp_path / "adapter"), snapshot(tiny_model(**base))

    served = served_dir(tmp_path / "adapter")

    assert_gives(served, logits)
    assert np.abs(logits[:, :VOCAB_SIZE] - oracle(tiny_model(**base)).logits(PROMPT)).max() > 0.1
    assert (snapshot(tmp_path / "adapter"), snapshot(tiny_model(**base))) == before


def test_a_merge_is_cached_until_the_adapter_changes(adapter, jobs):
    first = served_dir(adapter)
    assert (served_dir(adapter), jobs) == (first, ["merge"])

    edit_json(adapter / CONFIG, lora_alpha=64)

    assert not np.allclose(Oracle(served_dir(adapter)).logits(PROMPT), Oracle(first).logits(PROMPT))


def test_a_qlora_adapter_finds_its_gated_base_on_the_hub(hub, tiny_model, tmp_path, jobs):
    logits = tune(tiny_model(), tmp_path / "adapter")
    loftq = {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}}
    edit_json(tmp_path / "adapter" / CONFIG, base_model_name_or_path="team/base", revision="v1", **loftq)
    hub.publish("team/base", tiny_model(), revision="v1", access="gated")
    hub.publish("team/adapter", tmp_path / "adapter")

    assert_says(refusal("team/adapter"), "team/base is gated", "HF_TOKEN")
    assert_gives(served_dir("team/adapter", token=TOKEN), logits)


def test_the_adapters_own_chat_template_wins(adapter):
    (adapter / "chat_template.jinja").write_text("tuned {{ messages }}")

    assert "tuned {{ messages }}" in (served_dir(adapter) / "tokenizer_config.json").read_text()


def test_a_base_may_be_named_relative_to_the_adapter(adapter, copy_of):
    copy_of(name="base")
    edit_json(adapter / CONFIG, base_model_name_or_path="../base")

    assert f"a LoRA adapter for {adapter.parent / 'base'}" in finding("model", adapter)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": "/trainer/base"}, ["base model is out of reach", "set base_model_name"]),
        ({"base_model_name_or_path": None}, ["does not name its base model"]),
        ({"peft_type": "PREFIX_TUNING"}, ["'PREFIX_TUNING'", "only LORA"]),
        ({"task_type": "SEQ_CLS"}, ["not for text generation"]),
        ({"lora_alpha": "16"}, ["lora_alpha='16'", "a number"]),
        ({"use_rslora": "false"}, ["use_rslora='false'", "true or false"]),
        ({"r": 8}, ["does not fit its base model"]),
        ({"target_modules": ["q_proj"]}, ["there is no place for", "v_proj"]),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, ["it lacks", "k_proj"]),
    ],
    ids=str,
)
def test_an_adapter_that_cannot_be_merged_is_refused(changes, words, adapter, machine):
    edit_json(adapter / CONFIG, **changes)

    assert_says(refusal(adapter), *words)
    assert not list(machine.cache.rglob("*.safetensors"))


def test_an_adapter_on_a_base_that_we_cannot_expand_is_refused(adapter, copy_of):
    base = copy_of(name="base-hqq")
    edit_json(base / "config.json", quantization_config={"quant_method": "hqq"})
    edit_json(adapter / CONFIG, base_model_name_or_path=str(base))

    assert_says(refusal(adapter), f"quantization_config of {base}", "quant_method='hqq'", "16-bit")


def test_an_adapter_without_tensors_is_refused(adapter):
    emptied = {name: torch.zeros(0) for name in load_file(adapter / WEIGHTS)}
    for tensors in ({}, emptied):
        save_file(tensors, adapter / WEIGHTS)
        assert_says(refusal(adapter), "holds no tensors", "gathering its weights")

    (adapter / WEIGHTS).unlink()
    assert_says(refusal(adapter), f"has {CONFIG} and no {WEIGHTS}")


@pytest.fixture
def both(copy_of, jobs):
    """A base's folder with an adapter in it that names it, and the adapter's logits."""
    folder = copy_of()
    return folder, tune(folder, folder)


@pytest.mark.parametrize("named", [None, ".", "org/model", "a copy"])
def test_an_adapter_beside_its_bases_weights_is_applied(both, tiny_model, named):
    folder, logits = both
    if named:
        edit_json(folder / CONFIG, base_model_name_or_path=str(tiny_model()) if named == "a copy" else named)

    assert_gives(served_dir(folder), logits)


@pytest.mark.parametrize("named", ["org/base", "/trainer/base", None])
def test_weights_that_may_be_merged_already_are_not_guessed_at(both, tiny_model, named):
    folder, _ = both
    edit_json(folder / CONFIG, base_model_name_or_path=named)
    assert_says(refusal(folder), "full weights and an adapter", 'to "."', f"move {CONFIG} out")

    (folder / CONFIG).unlink()
    assert_gives(served_dir(folder), oracle(tiny_model()).logits(PROMPT))
    assert f"its {WEIGHTS} is not applied" in finding("model", folder)


def test_a_repository_with_weights_and_an_adapter_gives_the_adapter_on_its_named_base(both, hub, tiny_model):
    folder, logits = both
    edit_json(folder / CONFIG, base_model_name_or_path="team/both")
    hub.publish("team/both", folder)
    merged = shutil.copytree(folder, folder.with_name("merged"))
    edit_json(merged / CONFIG, base_model_name_or_path="team/base")
    shutil.copy(served_dir("team/both") / "model.safetensors", merged)
    hub.publish("team/merged", merged)
    hub.publish("team/base", tiny_model())

    for name in ("team/both", "team/merged"):
        assert_gives(served_dir(name), logits)


def test_an_export_has_the_adapter_that_lay_beside_the_weights(both, tmp_path):
    folder, logits = both
    export(options(folder, emulate=True, neuron_engine="native", max_total_tokens=8), tmp_path / "artifact")
    assert_gives(tmp_path / "artifact", logits)

    shutil.copy(folder / CONFIG, tmp_path / "artifact")
    assert_says(refusal(tmp_path / "artifact", emulate=True), "is an artifact", "--lora-adapters")


@pytest.mark.parametrize("task", [None, "QUESTION_ANS"])
def test_question_answering_does_not_pass_over_an_adapter_beside_its_weights(machine, tmp_path, task):
    folder = write_encoder(tmp_path / "encoder", "bert")
    encoder = AutoModelForQuestionAnswering.from_pretrained(folder)
    get_peft_model(encoder, LoraConfig(task_type=task)).save_pretrained(folder)

    found = Planner(options(folder), "doctor").findings["model"]
    assert found.status == "fail" and "merge_and_unload()" in found.fix


def test_a_base_does_not_lose_an_adapter_of_its_own(both, adapter):
    edit_json(adapter / CONFIG, base_model_name_or_path=str(both[0]))

    assert_says(refusal(adapter), str(both[0]), "has an adapter of its own")


def test_a_relative_base_that_names_two_models_is_refused(adapter, copy_of, tmp_path, monkeypatch):
    for name in ("base", "adapter/base"):
        copy_of(name=name)
    edit_json(adapter / CONFIG, base_model_name_or_path="base")
    monkeypatch.chdir(tmp_path)

    assert_says(refusal(adapter), str(tmp_path / "base"), str(adapter / "base"), "the whole path")
