"""A checkpoint's own code is run, or the start is refused, wherever transformers would run it."""

import pytest

from launcher.plan.planner import Planner
from shard.text import Vocabulary
from tests.support.checkpoints import (
    assert_says,
    config_only,
    edit_json,
    finding,
    options,
    plan,
    refusal,
    served_dir,
)

OWN = {"AutoModelForCausalLM": "modeling_own.Own"}
ENGINES = {
    "cpu": {},
    "native": {"emulate": True, "neuron_engine": "native"},
    "library": {"instance_type": "inf2.xlarge", "neuron_engine": "library"},
}


@pytest.mark.parametrize(
    ("engine", "mapped"),
    [
        ("native", OWN),
        ("library", OWN),
        ("native", {"AutoConfig": "own.Own"}),
        ("cpu", {"AutoConfig": "own.Own"}),
    ],
    ids=str,
)
def test_trusted_code_that_cannot_run_is_refused(copy_of, engine, mapped):
    edit_json((folder := copy_of()) / "config.json", auto_map=mapped)

    found = finding("family", folder, trust_remote_code=True, **ENGINES[engine])
    assert_says(found, "fail: ", "own.Own", "leave out --trust-remote-code")
    assert finding("family", folder, **ENGINES[engine]).startswith("ok")  # as in transformers


@pytest.mark.parametrize("engine", ENGINES)
def test_weights_that_an_own_class_saved_are_not_served_as_the_plain_family(copy_of, engine):
    edit_json((folder := copy_of()) / "config.json", auto_map=OWN, architectures=["Own"])
    assert_says(finding("family", folder, **ENGINES[engine]), "fail: ", "--backend cpu --trust-remote-code")

    edit_json(
        folder / "config.json",
        auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"},
        architectures=["LlamaForCausalLM"],
    )
    assert finding("family", folder, **ENGINES[engine]).startswith("ok")


def test_question_answering_runs_no_own_code(machine, tmp_path):
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = dict.fromkeys((*sizes, "max_position_embeddings"), 16) | {"model_type": "bert"}
    config["auto_map"] = {"AutoModelForQuestionAnswering": "own.OwnForQuestionAnswering"}

    def status(name, **fields):
        folder = config_only(tmp_path / "model", config | {"architectures": [name]})
        return Planner(options(folder, **fields), "doctor").findings["model"].status

    assert status("BertForQuestionAnswering") == "ok"
    assert status("BertForQuestionAnswering", trust_remote_code=True) == "fail"
    assert status("OwnForQuestionAnswering") == "fail"


LOWERS_AT_LOAD = """
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.backend_tokenizer.normalizer = normalizers.Lowercase()
"""
LOWERS_EACH_CALL = """
    def __call__(self, text, **kwargs):
        return super().__call__(text.lower(), **kwargs)
"""


@pytest.fixture
def with_tokenizer_class(copy_of, jobs, tmp_path, monkeypatch):
    for module in ("dynamic_module_utils", "utils.hub"):
        monkeypatch.setattr(f"transformers.{module}.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def make(body):
        folder = copy_of()
        imports = "from tokenizers import normalizers\nfrom transformers import PreTrainedTokenizerFast\n"
        (folder / "own.py").write_text(f"{imports}class OwnTokenizerFast(PreTrainedTokenizerFast):{body}")
        mapped = {"AutoTokenizer": [None, "own.OwnTokenizerFast"]}
        edit_json(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=mapped)
        return folder

    return make


def test_a_tokenizers_own_class_counts(with_tokenizer_class):
    folder = with_tokenizer_class(LOWERS_AT_LOAD)
    assert_says(refusal(folder), "own.OwnTokenizerFast", "--trust-remote-code")

    ours = Vocabulary.load(served_dir(folder, trust_remote_code=True))
    assert ours.encode("PARIS") == ours.encode("paris")
    assert plan(folder, trust_remote_code=True, max_total_tokens=8, **ENGINES["native"]).config.compiled_dir


def test_a_tokenizer_class_that_no_file_can_stand_for_is_refused(with_tokenizer_class):
    found = refusal(with_tokenizer_class(LOWERS_EACH_CALL), trust_remote_code=True)
    assert_says(found, "OwnTokenizerFast has its own __call__")
