"""What the plan makes of a model's files, and what it refuses by name."""

import json
import shutil
from pathlib import Path

import pytest

from launcher.plan.planner import Planner
from launcher.plan.preparation import prepare
from launcher.settings.options import Options
from launcher.settings.resolve import resolve
from shard.types import SetupError
from tests.answering.models import write_encoder
from tests.vectors.models import (
    NORMALIZE,
    add_modules,
    copy_decoder,
    dense,
    edit,
    planned,
    pooling,
    write_classifier,
    write_embedder,
)

POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"
TRANSFORMER, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"), pooling(), dense(32, 8), NORMALIZE)


@pytest.fixture
def copy(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "model"))


def refusal(folder, **options):
    with pytest.raises(SetupError) as caught:
        planned(folder, **options)
    return str(caught.value)


def findings(folder, **options):
    return Planner(Options(str(folder), **{"backend": "cpu", **options}), "doctor").findings


def test_the_task_and_the_length_come_from_the_files(original, tmp_path):
    folders = [
        original,
        write_classifier(tmp_path / "a", labels=None),
        write_classifier(tmp_path / "b", labels="x"),
    ]
    edit(folders[1] / "tokenizer_config.json", model_max_length=1e30)
    edit(folders[2] / "tokenizer_config.json", model_max_length=100)
    assert [(each.task, each.max_input_tokens) for each in map(planned, folders)] == [
        ("feature-extraction", 200),
        ("text-classification", 512),
        ("text-ranking", 100),
    ]
    assert planned(original, max_input_tokens=512).max_input_tokens == 512
    assert "has 512 positions" in refusal(original, max_input_tokens=513)
    assert "8 dimensions by mean pooling, 1 dense layer(s), normalised" in str(findings(original)["output"])


def test_only_the_length_is_said_to_come_from_the_model(copy):
    edit(copy / TRANSFORMER, max_seq_length=128)  # as many as the texts in a batch
    origins = Planner(Options(str(copy), backend="cpu"), "doctor").origins
    assert (origins["max_input_tokens"], origins["max_batch_size"]) == ("the model", "the default")


def test_a_folder_of_adapters_is_refused(original, tmp_path):
    assert "only text generation has" in refusal(original, adapter_root=str(tmp_path))


@pytest.mark.parametrize("typed", ["sentence-similarity", "embed", "Feature_Extraction"])
def test_the_task_goes_by_the_hubs_and_vllms_names_too(typed):
    assert resolve([], {"HF_TASK": typed}).options().task == "feature-extraction"


def test_a_model_without_the_files_is_pooled_only_on_request_and_with_a_warning(tmp_path):
    folder = write_encoder(tmp_path, "bert", "Model")
    assert "--task feature-extraction" in refusal(folder)
    output = findings(folder, task="feature-extraction")["output"]
    assert output.status == "warn" and "mean pooling" in str(output)
    assert "no trained classifier" in refusal(folder, task="text-classification")


def test_a_long_decoder_gets_a_length_and_a_type_that_suit_a_core(tmp_path):
    folder = add_modules(
        copy_decoder(tmp_path, "llama"), pooling(size=48), transformer={"max_seq_length": None}
    )
    edit(folder / "config.json", max_position_embeddings=32768)
    assert "32768 tokens, float32" in str(findings(folder)["limits"])
    on_a_core = {"backend": "neuron", "instance_type": "inf2.xlarge"}
    assert "4096 tokens, bfloat16; --max-input-tokens can be raised" in str(
        findings(folder, **on_a_core)["limits"]
    )
    edit(folder / "config.json", hidden_size=8192, intermediate_size=2**17, num_hidden_layers=4)
    edit(folder / POOLING, word_embedding_dimension=8192)
    assert findings(folder, **on_a_core)["memory"].status == "fail"


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (POOLING, {"pooling_mode": "attention"}, "pools by 'attention'"),
        (POOLING, {"pooling_mode_median_tokens": True}, "sets pooling_mode_median_tokens"),
        (POOLING, {"include_prompt": "false"}, "true or false, without quotes"),
        (POOLING, {"word_embedding_dimension": 64}, "takes 64 features, and is given 32"),
        (POOLING, {"pooling_mode": ["cls", "max"]}, "takes 32 features, and is given 64"),
        (DENSE, {"activation_function": "torch.nn.modules.activation.Mish"}, "activation.Mish"),
        (DENSE, {"activation_function": "mine.Tanh"}, "mine.Tanh"),
        (DENSE, {"module_input_name": "token_embeddings"}, "sets module_input_name"),
        (DENSE, {"out_features": 9}, "linear.weight"),
        (DENSE, {"in_features": None}, "does not give in_features"),
        (TRANSFORMER, {"max_seq_length": "128"}, "a whole number"),
        (TRANSFORMER, {"query_length": 32}, "sets query_length to 32"),
        (TRANSFORMER, {"config_args": {"is_causal": False}}, "sets config_args"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "fill-mask"),
        (
            TRANSFORMER,
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "pooler_output",
        ),
        (
            TRANSFORMER,
            {"modality_config": {"message": {"method_output_name": "last_hidden_state"}}},
            "template",
        ),
        (SETTINGS, {"default_prompt_name": "query"}, "has no prompt 'query'"),
        (SETTINGS, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config.json", {"model_type": "mpnet"}, "has the model_type mpnet"),
    ],
)
def test_a_setting_that_we_lack_or_that_cannot_hold_is_named(copy, file, changes, words):
    edit(copy / file, **changes)
    assert words in refusal(copy)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda all: all[1].update(type="sentence_transformers.models.WeightedLayerPooling"),
            "WeightedLayerPooling",
        ),
        (lambda all: all[0].update(type="custom_st.Transformer"), "custom_st.Transformer"),
        (lambda all: all[2].update(path="../elsewhere"), "a path inside the model"),
        (lambda all: all[2].update(path="2_Gone"), "lacks 2_Gone/config.json"),
        (lambda all: all.pop(1), "has Dense after Transformer"),
        (lambda all: all.append(all[1]), "has Pooling after Normalize"),
        (lambda all: all.__delitem__(slice(1, None)), "ends with no pooling"),
        (lambda all: all.clear(), "from 1 to 64 modules"),
    ],
)
def test_a_module_that_we_lack_is_named(copy, change, words):
    change(modules := json.loads((copy / "modules.json").read_text()))
    (copy / "modules.json").write_text(json.dumps(modules))
    assert words in refusal(copy)


def test_a_model_that_does_not_suit_the_task_is_refused(copy, tmp_path):
    assert "saved as a SentenceTransformer" in refusal(copy, task="text-ranking")
    assert "has 3 labels" in refusal(write_classifier(tmp_path / "a"), task="text-ranking")
    assert "Experts" in refusal(copy_decoder(tmp_path / "b", "mixtral"), task="feature-extraction")
    llama = copy_decoder(tmp_path / "c", "llama")
    assert "lack score.weight" in refusal(llama, task="text-classification")
    assert "'yes' and 'no'" in refusal(llama, task="text-ranking")
    (copy / "2_Dense/model.safetensors").unlink()
    assert "lacks 2_Dense/model.safetensors" in refusal(copy)


def test_a_changed_file_is_never_served_from_the_cache(copy):
    before = planned(copy).model_dir
    (copy / POOLING).write_text('\ufeff{"pooling_mode_cls_token": true}\r\n', encoding="utf-8")
    assert "by cls pooling" in str(findings(after := planned(copy).model_dir)["output"]) and after != before


@pytest.mark.parametrize("name", ["POOLING", "DENSE_PATH", "DEFAULT_PROMPT", "DEFAULT_PROMPT_NAME"])
def test_a_variable_of_tei_that_would_change_the_vectors_stops_only_an_embedder(
    name, tmp_path, tiny_model, logs
):
    def plan(folder):
        prepare(resolve([], {"MODEL_ID": str(folder), name: "x"}).options())

    with pytest.raises(SetupError, match=f"{name} would change the vectors.*Fix: unset it, and .*json"):
        plan(write_embedder(tmp_path, pooling()))
    plan(tiny_model())
    assert f"Ignoring {name}=x, for which text generation has no use." in logs
