"""Merging adapters that add tokens, or that another release of transformers named."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from launcher.settings.values import AdapterChoice
from shard.text import Vocabulary
from shard.types import Request
from tests.support.adapters import ADAPTERS, adapter_oracle, write_adapter
from tests.support.checkpoints import assert_says, edit_json, plan, refusal, served_dir
from tests.support.models import MULTIMODAL, VOCAB_SIZE, Oracle, featured_model
from tests.support.shards import make_engine, run_alone, token_ids

TEXT, PROMPT = "The capital of France is", [1, 40, 41, 42, 43, 44]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NEW_TOKENS = ["<|route|>", "<|berth|>"]
NEW_IDS = [VOCAB_SIZE, VOCAB_SIZE + 1]

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.usefixtures("machine", "jobs"),
]


def train(model, folder, **lora):
    torch.manual_seed(1)
    tuned = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, **lora)).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
            parameter.add_(0.1 * torch.randn_like(parameter))
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def grow(model, base, folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    tokenizer.add_tokens(NEW_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer))
    return model


def assert_answers_as(model, config, text=TEXT, **request):
    tokens = Vocabulary.load(config.model_dir).encode(text)
    engine, _ = make_engine(**vars(config))
    try:
        ours = token_ids(run_alone(engine, Request(0, text, 8, ignore_eos_token=True, **request)))
    finally:
        engine.device.close()
    with torch.no_grad():
        assert (
            ours == model(torch.tensor([tokens + ours])).logits[0, len(tokens) - 1 : -1].argmax(-1).tolist()
        )


@pytest.mark.parametrize(
    ("tied", "lora"),
    [
        (True, {"trainable_token_indices": NEW_IDS}),
        (False, {"trainable_token_indices": NEW_IDS}),
        (False, {"trainable_token_indices": {"embed_tokens": NEW_IDS, "lm_head": NEW_IDS[:1]}}),
        (True, {}),
        (False, {"target_modules": ["q_proj", "embed_tokens"]}),
        (False, {"target_modules": ["q_proj", "lm_head"]}),
    ],
    ids=str,
)
def test_the_embedding_grows_as_in_pefts_loader(tiny_model, tmp_path, tied, lora):
    base, folder = tiny_model(tie_word_embeddings=tied), tmp_path / "adapter"
    train(grow(Oracle(base).model, base, folder), folder, **{"target_modules": ["q_proj"]} | lora)
    expected, config = AutoPeftModelForCausalLM.from_pretrained(folder), plan(folder, dtype="float32").config

    assert_answers_as(expected, config, f"{TEXT}<|route|>")
    logits = expected(torch.tensor([PROMPT + NEW_IDS])).logits[0].detach()
    # peft's loader draws the new rows at random, very close to their mean.
    np.testing.assert_allclose(Oracle(config.model_dir).logits(PROMPT + NEW_IDS), logits, atol=0.03)


def test_trained_tokens_need_the_tokenizer_that_has_them(tiny_model, tmp_path):
    model = grow(Oracle(tiny_model()).model, tiny_model(), tmp_path / "elsewhere")
    train(model, tmp_path / "adapter", trainable_token_indices=NEW_IDS)

    assert_says(refusal(tmp_path / "adapter"), f"trains token {NEW_IDS[-1]}", "save the tokenizer")


def whole_model(base):
    return transformers.AutoModelForImageTextToText.from_pretrained(base).float()


def text_model_of(tuned):
    """In transformers 4.47, the whole needs an image."""
    inner = getattr(tuned.base_model.model, "language_model", None)
    return inner if hasattr(inner, "lm_head") else tuned


def decoder_prefix(model):
    return next(name for name, _ in model.named_modules() if name.endswith("embed_tokens"))[:-12]


def rename(folder, old, new):
    """As if the other release had saved it."""

    def renamed(name):
        head = "language_model.lm_head" if new == "language_model.model." else "lm_head"
        return re.sub(r"(language_model\.)?lm_head", head, name.replace(old, new))

    save_file({renamed(name): each for name, each in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)
    (folder / CONFIG).write_text((folder / CONFIG).read_text().replace(old, new))


NAMINGS = {"before 4.52": "language_model.model.", "since": "model.language_model.", "text alone": "model."}


@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_adapter_serves_whichever_release_named_it(tmp_path, family, naming):
    base, folder = featured_model(family), tmp_path / "adapter"
    ours = decoder_prefix(model := whole_model(base))
    tuned = text_model_of(train(model, folder, target_modules=["o_proj", "down_proj"]))
    rename(folder, ours, NAMINGS[naming])

    assert_answers_as(tuned, plan(folder, dtype="float32").config)
    beside = plan(base, dtype="float32", lora_adapters=(AdapterChoice("mine", str(folder)),)).config
    assert_answers_as(tuned, beside, adapter_id="mine")


@pytest.mark.parametrize("naming", ["before 4.52", "since"])
@pytest.mark.parametrize("family", ["gemma3", "llava"])
@pytest.mark.parametrize(
    "settings",
    [
        lambda at: {"target_modules": ["q_proj", "lm_head"], "use_dora": True},  # the tower has q_proj too
        lambda at: {"target_modules": ["up_proj"], "modules_to_save": ["lm_head", f"{at}norm"]},
        lambda at: {"target_modules": ["up_proj"], "trainable_token_indices": {f"{at}embed_tokens": NEW_IDS}},
        lambda at: {
            "target_modules": f"{at}layers.[01].(mlp|self_attn).(up|v)_proj",
            "rank_pattern": {f"{at}layers.1.mlp.up_proj": 2},
            "alpha_pattern": {f"{at}layers.0.self_attn.v_proj": 30},
        },
    ],
    ids=["tower and head", "whole modules", "new tokens", "patterns"],
)
def test_settings_that_name_modules_follow_the_renaming(tmp_path, family, naming, settings):
    base, folder = featured_model(family), tmp_path / "adapter"
    ours = decoder_prefix(model := whole_model(base))
    grows = "trainable_token_indices" in (lora := settings(ours))
    tuned = text_model_of(train(grow(model, base, folder) if grows else model, folder, **lora))
    rename(folder, ours, NAMINGS[naming])

    assert_answers_as(tuned, plan(folder, dtype="float32").config, TEXT + "<|berth|>" * grows)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_a_family_that_transformers_lacks_is_merged_without_it(tmp_path, monkeypatch, family):
    base = featured_model(family)
    folder = write_adapter(tmp_path / "adapter", base, **ADAPTERS["uneven"])
    with monkeypatch.context() as patch:
        patch.setattr("shard.jobs.merge.transformers", SimpleNamespace(CONFIG_MAPPING={}))
        served = served_dir(folder)
        edit_json(shutil.copytree(folder, tmp_path / "dora") / CONFIG, use_dora=True)
        assert_says(refusal(tmp_path / "dora"), f"does not know {family}", "use_dora")

    expected = adapter_oracle(base, folder).logits(PROMPT)
    np.testing.assert_allclose(Oracle(served).logits(PROMPT), expected, atol=1e-3)


def test_what_peft_would_pass_over_is_refused(tiny_model, tmp_path):
    train(Oracle(tiny_model()).model, folder := tmp_path / "adapter")
    edit_json(shutil.copytree(folder, tmp_path / "newer") / CONFIG, use_tides=True)
    save_file(
        load_file(folder / WEIGHTS) | {"base_model.model.model.gate.weight": torch.ones(2)}, folder / WEIGHTS
    )

    assert_says(refusal(tmp_path / "newer"), "use_tides", "upgrade peft")
    assert_says(refusal(folder), "no place for", "model.gate.weight")


def test_an_adapter_for_mixtrals_separate_experts_is_merged_into_fused_ones(tiny_model, copy_of, tmp_path):
    """As transformers 4 names them. The oracle is the sum of each weight and its update."""
    torch.manual_seed(0)
    expected, factors = copy_of("mixtral"), {}
    weights = load_file(expected / "model.safetensors")
    for name in filter(re.compile(r".*\.w[123]\.weight").fullmatch, list(weights)):
        b, a = 0.2 * torch.randn(len(weights[name]), 4), 0.2 * torch.randn(4, weights[name].shape[1])
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        weights[name] = weights[name] + 2 * b @ a
    save_file(weights, expected / "model.safetensors", {"format": "pt"})
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["w1", "w2", "w3"]}
    LoraConfig(base_model_name_or_path=str(tiny_model("mixtral")), **settings).save_pretrained(
        tmp_path / "old"
    )
    save_file(factors, tmp_path / "old" / WEIGHTS)

    served = served_dir(tmp_path / "old")

    np.testing.assert_allclose(Oracle(served).logits(PROMPT), Oracle(expected).logits(PROMPT), atol=1e-3)
