"""doctor, export, verify and serve for this task."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.plan.graphs import graphs_for
from launcher.plan.planner import Planner
from launcher.plan.preparation import prepare
from launcher.plan.task import choose_task
from launcher.settings.flags import Typed
from launcher.settings.options import Options
from launcher.settings.resolve import resolve
from shard import main
from shard.artifact.manifest import MANIFEST
from shard.backends.load import load_encoder
from shard.checkpoint.spec import ModelSpec
from shard.engine.device import Device
from shard.tasks import ANSWER, TASKS, Task
from shard.types import SetupError
from shard.verify.comparison import verify
from tests.answering.models import ask, load, settings, tokenizer_of
from tests.answering.oracle import assert_same_answers, recorded
from tests.answering.questions import CAFE, QUESTIONS
from tests.support.servers import NEURON_SHARD, free_port, launched, run_command

pytestmark = pytest.mark.slow

APPLES = {"question": "How many apples?", "context": "Joe got 5 apples"}


@pytest.fixture
def copy(tiny_encoder, tmp_path):
    return Path(shutil.copytree(tiny_encoder(), tmp_path / "model"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_tensors(folder, change):
    tensors = change(
        {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def planned(folder, **options):
    return prepare(Options(str(folder), **{"backend": "cpu", **options})).config


def refusal(folder, **options):
    with pytest.raises(SetupError) as caught:
        prepare(Options(str(folder), **{"backend": "cpu", **options}))
    return str(caught.value)


@pytest.mark.parametrize(
    ("is_encoder", "flags", "environ", "answers"),
    [
        (True, [], {}, True),
        (False, [], {}, False),
        (False, [], {"HF_TASK": '"Question_Answering" '}, True),
        (True, [Typed("--task", "text-generation")], {"HF_TASK": "question-answering"}, False),
        (True, [], {"HF_TASK": "summarization"}, True),
    ],
)
def test_a_flag_beats_hf_task_which_beats_the_config(
    tiny_encoder, tiny_model, is_encoder, flags, environ, answers
):
    given = resolve(flags, {"MODEL_ID": str(tiny_encoder() if is_encoder else tiny_model()), **environ})
    assert Planner(given.options(), "doctor").task.name == (
        "question-answering" if answers else "text-generation"
    )
    assert any("Ignoring HF_TASK" in note for note in given.notes) == ("summarization" in environ.values())


def test_a_setting_of_generation_is_named_as_unused(tiny_encoder, logs):
    given = resolve([], {"MODEL_ID": str(tiny_encoder()), "MAX_BEST_OF": "3", "MAX_BATCH_SIZE": "2"})
    Planner(given.options(), "doctor")
    assert logs == ["Ignoring MAX_BEST_OF=3, for which question answering has no use."]


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ({"model_type": "electra"}, {}, "serves distilbert, bert, roberta"),
        ({"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ({"hidden_act": "mish"}, {}, "hidden_act to 'mish'"),
        ({"num_attention_heads": "4"}, {}, "without quotes"),
        ({"num_attention_heads": 5}, {}, "do not divide"),
        ({"hidden_size": None}, {}, "does not give hidden_size"),
        ({"num_hidden_layers": 1}, {}, "the weights have more"),
        ({"num_hidden_layers": 3}, {}, "lack 16 tensor(s)"),
        ({"intermediate_size": 64}, {}, "config.json implies [64, 32]"),
        ({}, {"max_total_tokens": 513}, "the model has 512 positions"),
        (
            {},
            {"neuron_engine": "library"},
            "--neuron-engine asks for something that only text generation has",
        ),
        ({}, {"single_shard": True}, "`neuron-shard serve` with --task question-answering"),
        ({}, {"single_shard": True, "task": "question-answering"}, "this command generates text"),
    ],
)
def test_a_refusal_names_its_cause(copy, config, options, words):
    edit(copy / "config.json", **config)
    assert words in refusal(copy, **options)


def test_a_checkpoint_without_an_answer_head_is_refused(copy):
    rewrite_tensors(copy, lambda tensors: {k: v for k, v in tensors.items() if "qa_outputs" not in k})
    assert "has no trained answer head" in refusal(copy)


def test_a_head_that_looks_untrained_gets_a_warning(copy, logs):
    rewrite_tensors(copy, lambda tensors: tensors | {"qa_outputs.bias": torch.zeros(2)})
    load_encoder(settings(copy))
    assert any("before any training" in line for line in logs)


def test_damaged_weights_end_the_start(copy):
    rewrite_tensors(copy, lambda tensors: tensors | {"qa_outputs.bias": torch.full((2,), torch.nan)})
    with pytest.raises(SetupError, match="NaN"):
        main._load(settings(copy), Device(), load=None)


def test_tensors_under_older_or_wrapped_names_give_the_same_answer(copy):
    def rename(name):
        return "_orig_mod." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    rewrite_tensors(copy, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    config = planned(copy)
    assert_same_answers(
        ask(load_encoder(config), tokenizer_of(config.model_dir), **APPLES), recorded("bert")[0]
    )


@pytest.mark.parametrize(
    "saved",
    [{}, {"do_lower_case": True, "strip_accents": False}, {"do_lower_case": False, "strip_accents": True}],
)
def test_text_is_normalised_as_transformers_does(copy, saved):
    from transformers import AutoTokenizer

    (copy / "tokenizer_config.json").write_text(json.dumps(saved))
    ours = tokenizer_of(planned(copy).model_dir).encode("The", CAFE).ids
    assert ours == AutoTokenizer.from_pretrained(copy)("The", CAFE)["input_ids"]
    assert ours != tokenizer_of(copy).encode("The", CAFE).ids


def test_a_space_that_the_tokenizer_adds_takes_no_letter_from_an_answer(tiny_encoder, tmp_path):
    folder = Path(shutil.copytree(tiny_encoder("roberta"), tmp_path / "model"))
    edit(folder / "tokenizer_config.json", add_prefix_space=True)
    config = planned(folder)
    assert ask(load_encoder(config), tokenizer_of(config.model_dir), "Where?", "lake")["answer"] == "lake"


def test_a_checkpoint_from_before_tokenizer_json_and_safetensors(copy):
    vocabulary = tokenizer_of(copy).get_vocab()
    (copy / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)), encoding="utf-8")
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    for name in ("tokenizer.json", "model.safetensors"):
        (copy / name).unlink()
    config = planned(copy)
    answer = ask(load_encoder(config), tokenizer_of(config.model_dir), *QUESTIONS[12][:2])
    assert_same_answers(answer, recorded("bert")[12])


def test_doctor_checks_the_encoder_for_an_instance(tiny_encoder):
    flags = ("--model-id", tiny_encoder("distilbert"), "--instance-type", "inf2.xlarge", "--json")
    report = json.loads(run_command("doctor", *flags, env={"HF_NUM_CORES": 2}).stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"] and checks["task"]["detail"] == "question-answering (from the model)"
    assert "HF_NUM_CORES has no effect" in checks["cores"]["detail"]
    assert report["plan"]["max_input_tokens"] == {"value": 384, "origin": "the default"}


def test_tgis_router_is_refused(tiny_encoder):
    result = run_command("serve", "--model-id", tiny_encoder(), "--router", "none")
    assert result.returncode == 1
    assert "cannot carry question answering" in result.stderr.splitlines()[-1]
    result = run_command("doctor", "--model-id", tiny_encoder(), "--router", "tgi")
    assert result.returncode == 1
    assert "cannot carry question answering" in " ".join(result.stdout.split())


@pytest.mark.parametrize("fault", [None, "mismatch", "failure"])
def test_verify_names_the_first_graph_at_fault(tiny_encoder, tmp_path, monkeypatch, fault):
    encoder = load(tiny_encoder(), "neuron", tmp_path, length=160)
    run = encoder.run

    def spoiled(shape, windows):
        if shape.rows == 4 and fault == "failure":
            raise RuntimeError("the core hung")
        return [logits.flip(0) if shape.rows == 4 and fault else logits for logits in run(shape, windows)]

    monkeypatch.setattr(encoder, "run", spoiled)
    report = verify(settings(tiny_encoder(), "neuron", 160), encoder)
    assert (report.verdict, report.graphs[0].status, len(report.graphs)) == (fault or "match", "matches", 4)
    if fault:
        assert (report.first_difference or report.failure).graph == "prompt-4x128-128"


def test_an_export_verifies_and_serves_from_sagemakers_variables_with_no_compile(tiny_encoder, tmp_path):
    artifact, cache = tmp_path / "artifact", tmp_path / "cache"
    flags = ("--model-id", tiny_encoder("roberta"), "--emulate", "--max-batch-size", 2, "--output", artifact)
    exported = run_command("export", *flags)
    assert exported.returncode == 0, exported.stderr
    manifest = json.loads((artifact / MANIFEST).read_text())
    assert (manifest["version"], manifest["graphs"]["parameters"]) == (2, {"encoder_revision": 1})
    assert "max_batch_size is 3" in refusal(artifact, backend="auto", emulate=True, max_batch_size=3)

    verified = run_command("verify", "--model-id", artifact, "--emulate", env={"NEURON_SHARD_CACHE": cache})
    assert verified.stdout.splitlines()[-1] == "Verdict: match.", verified.stderr

    variables = {
        "HF_TASK": "question-answering",
        "SM_MODEL_DIR": artifact,
        "SAGEMAKER_BIND_TO_PORT": (port := free_port()),
        "HOSTNAME": "127.0.0.1",  # a test keeps to loopback
        "NEURON_SHARD_EMULATE": 1,
        "NEURON_SHARD_CACHE": cache,
    }
    with launched(*NEURON_SHARD, "serve", env=variables) as server:
        server.wait_for_log("Ready on")
        server.url = f"http://127.0.0.1:{port}"
        assert server.get("/ping").status_code == 200
        assert_same_answers(server.post("/invocations", APPLES).json(), recorded("roberta")[0])
        server.child("launcher.front").kill()
        server.wait_for_log("serving again")
        assert server.post("/invocations", {"inputs": APPLES}).is_success
        server.process.send_signal(signal.SIGTERM)
        assert server.wait() == 0
        assert "Compil" not in server.output() and not list(cache.glob("compiled/*"))


def test_verify_takes_only_the_scores_whatever_else_the_config_asks_for(copy):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"output_hidden_states": True}))
    config = settings(copy, "neuron", 160)
    assert verify(config, load_encoder(config)).verdict == "match"


def test_another_task_on_the_same_encoder_has_other_graphs_and_its_artifact_names_it(copy, monkeypatch):
    tagging = Task("tagging", ANSWER.loaders, replace(ANSWER.scoring, outputs=("a", "b", "c")))
    monkeypatch.setitem(TASKS, tagging.name, tagging)
    for task in (ANSWER, tagging):
        graphs = graphs_for(ModelSpec.read(copy, task), settings(copy, "neuron", 160))
        assert choose_task(Options(), mock.Mock(manifest=mock.Mock(graphs=graphs)), False) is task
