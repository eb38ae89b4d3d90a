"""Which Neuron engine is chosen, and what is checked for it."""

import os
import sys

import pytest

from launcher.plan.planner import Planner
from tests.support.checkpoints import LLAMA_2_7B, assert_says, config_only, finding, plan, planner
from tests.support.hosts import SDK_2_25
from tests.support.published import MISTRAL_7B, RECENT
from tests.support.settings import settings_of

GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12}
WINDOWED = MISTRAL_7B | {"sliding_window": 1024}
WITHOUT_LIBRARY = {name: version for name, version in SDK_2_25.items() if name != "transformers-neuronx"}
LATER_SDK = {
    "torch-neuronx": "2.9.0.2.11.19912",
    "neuronx-cc": "2.22.12471.0",
    "libneuronxla": "2.2.14584.0",
    "torch": "2.9.0",
}


@pytest.fixture
def checked(machine, tmp_path):
    def check(config, *flags, **environ):
        model = config_only(tmp_path / "model", config)
        options = settings_of("--model-id", str(model), *flags, **environ).options(
            instance_type="inf2.8xlarge"
        )
        return Planner(options, "doctor")

    return check


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (
            LLAMA_2_7B,
            "",
            ["ok: library", "would add a paged cache, prefix reuse, chunked prefill, speculation, prompt"],
        ),
        (LLAMA_2_7B, "--no-prefix-caching --speculate 0 --prefill-chunk-tokens 0", ["ok: library"]),
        (LLAMA_2_7B, "--neuron-engine Native", ["ok: native (--neuron-engine)", "library engine (--neuron"]),
        (LLAMA_2_7B, "--speculate 2", ["ok: native (auto: only it honours --speculate)"]),
        (LLAMA_2_7B, "--prefix-caching", ["ok: native (auto: only it honours --prefix-caching)"]),
        (LLAMA_2_7B, "--prefill-chunk-tokens 64", ["ok: native (auto: only it honours --prefill-chunk"]),
        (LLAMA_2_7B, "--neuron-engine library --speculate 2", ["warn: library", "cannot honour --speculate"]),
        (LLAMA_2_7B | {"attention_bias": True}, "", ["ok: native", "attention_bias=True"]),
        (WINDOWED, "", ["ok: library"]),
        (WINDOWED, "--max-total-tokens 2048", ["ok: native", "sliding_window (1024)"]),
        (
            RECENT["Qwen3-8B"],
            "--enable-prefill-logprobs false",
            ["warn: native", "cannot turn prompt logprobs off"],
        ),
        (GPT2, "--speculate 2", ["warn: library (auto: only it serves", "cannot honour --speculate"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_engine_and_its_reason(config, flags, words, checked):
    made = checked(config, *flags.split())
    found = made.findings["engine"]

    assert made.failures == []
    assert_says(f"{found.status}: {found}", *words, f": {made.config.neuron_engine} (")


def test_a_map_written_for_tgi_stays_on_the_library_engine(checked):
    assert checked(LLAMA_2_7B, PREFIX_CACHING="1").config.neuron_engine == "library"


def test_a_named_engine_is_never_swapped_for_the_other(checked):
    assert_says(checked(GPT2, "--neuron-engine", "native").failures[0].detail, "native", "'gpt2'")
    assert_says(checked(RECENT["Qwen3-8B"], "--neuron-engine", "library").failures[0].detail, "'qwen3'")


def test_a_family_that_neither_engine_has_gets_both_lists(checked):
    (failure,) = checked(LLAMA_2_7B | {"model_type": "olmo"}).failures

    assert_says(str(failure), "Neither Neuron engine", "gpt2, opt, bloom", "qwen3", "--backend cpu")


def test_the_native_engine_needs_no_transformers_neuronx(machine, checked):
    machine.install(WITHOUT_LIBRARY)
    made = checked(LLAMA_2_7B)
    assert (made.failures, made.findings["packages"].detail) == ([], "Neuron SDK 2.25.0")
    assert made.origins["neuron_engine"] == "auto: transformers-neuronx is not installed"

    assert_says(checked(GPT2).failures[0].detail, "there is no transformers-neuronx")
    machine.install({"torch": "2.9.0"})
    assert "transformers" not in checked(LLAMA_2_7B).failures[0].fix


def test_a_later_sdk_may_serve_natively_and_a_mixed_one_may_not(machine, checked):
    machine.install(LATER_SDK)
    assert checked(LLAMA_2_7B).findings["packages"].status == "ok"
    machine.install({"neuronx-cc": "2.40.1.0", "torch-neuronx": "2.9.0.2.30.1", "libneuronxla": "9.0.1.0"})
    assert checked(LLAMA_2_7B).findings["packages"].status == "warn"

    machine.install({"libneuronxla": SDK_2_25["libneuronxla"]})
    assert_says(checked(LLAMA_2_7B).failures[0].detail, "not from one SDK release")


def test_the_emulator_takes_the_native_engine_where_the_library_is_not_cloned(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_SHARD_PEERS", str(tmp_path / "none"))
    made = planner(config_only(tmp_path / "7b", LLAMA_2_7B), emulate=True)

    assert (made.failures, made.config.neuron_engine) == ([], "native")
    assert_says(finding("packages", config_only(tmp_path / "gpt2", GPT2), emulate=True), "fail", "git clone")


def test_native_compiling_needs_no_room_for_the_weights(inf2, tmp_path):
    inf2.set_memory(12)
    model = config_only(tmp_path / "7b", LLAMA_2_7B)

    assert finding("host memory", model).startswith("fail")
    assert finding("host memory", model, neuron_engine="native").startswith("ok: compiling holds no weights")


def test_serve_logs_the_engine_and_the_cpu_notes_the_flag(inf2, tiny_model, logs):
    plan(tiny_model())
    plan(tiny_model(), backend="cpu", neuron_engine="native")

    assert_says("\n".join(logs), "Engine: library (auto", "--neuron-engine has no meaning there")


@pytest.mark.slow
def test_doctor_names_the_entry_points_that_an_sdk_lacks(machine, checked, tmp_path, monkeypatch):
    for name in ("torch_neuronx/__init__.py", "torch_neuronx/other.py"):
        (tmp_path / "sdk" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sdk" / name).touch()
    monkeypatch.syspath_prepend(tmp_path / "sdk")
    monkeypatch.delitem(sys.modules, "torch_neuronx", raising=False)  # the emulator's, from an earlier test
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "sdk"), prepend=os.pathsep)
    machine.install(WITHOUT_LIBRARY)
    asked = checked(LLAMA_2_7B, "--neuron-runtime", "torch-neuronx").findings["entry points"]
    auto = checked(LLAMA_2_7B).findings["entry points"]

    assert_says(
        f"{asked.status}: {asked}", "fail", "torch.classes.neuron.ParallelModel", "--neuron-runtime libnrt"
    )
    assert_says(f"{auto.status}: {auto}", "fail", "library cannot be loaded", "aws-neuronx-runtime-lib")
