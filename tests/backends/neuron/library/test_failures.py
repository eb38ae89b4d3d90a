"""No error of the SDK reaches a user without a cause and a fix."""

import json
import os
import subprocess
import sys
from importlib import metadata
from unittest import mock

import pytest

from shard.backends.base import Span
from shard.backends.neuron.library.loading import load_neuron
from shard.backends.neuron.library.model import library_module
from shard.types import SetupError
from tests.support import neuron
from tests.support.hosts import SDK_2_25, Machine

SDK_ERRORS = {
    'nrt_tensor_allocate status=4 message="Allocation Failure"': "4 x 64 tokens.*--max-batch-size",
    "The PyTorch Neuron Runtime could not be initialized.": "could not claim 2 cores.*neuron-ls",
    "neuron::_parallel_executor_run() expected at most 2 argument(s)": "different Neuron SDK releases",
    "Could not load the model status=10 message=Unsupported NEFF version": "another compiler.*export",
    "Failed to execute the model status=1003 message=Numerical Error": "computed a NaN.*bfloat16",
    "Failed to execute the model status=5 message=Timeout Exceeded": "could not finish a call.*dmesg",
    "Cannot copy out of meta tensor; no data!": "has no data.*doctor",
    "DefaultCPUAllocator: can't allocate memory": "host ran out of memory",
    "unheard of {braces}": "transformers-neuronx failed on .*LOG_LEVEL=debug",
}


@pytest.mark.parametrize(("text", "words"), SDK_ERRORS.items())
def test_an_error_while_loading_is_explained_and_quoted(tiny_model, monkeypatch, text, words):
    monkeypatch.setenv("NEURON_DOUBLE_LOAD_ERROR", text)
    with pytest.raises(SetupError, match=words) as failure:
        neuron.load("double", tiny_model("llama"), num_cores=2)
    assert failure.value.cause.endswith(f"[RuntimeError: {text}]")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_error_in_a_call_is_explained_too(tiny_model, monkeypatch, family):
    backend = neuron.load("double", tiny_model(family), num_cores=2)
    for text, words in SDK_ERRORS.items():
        monkeypatch.setenv("NEURON_DOUBLE_CALL_ERROR", text)
        for call in (backend.warmup, lambda: backend.decode([Span(0, 0, [1])])):
            with pytest.raises(SetupError, match=words):
                call()


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        ("model.norm.weight", "A tensor that the model needs is missing"),
        ("lm_head.weight", "no lm_head.weight"),
    ],
)
def test_a_missing_tensor_is_refused(library, tiny_model, tmp_path, tensor, words):
    folder = neuron.edited_copy(tiny_model(), tmp_path / "model", tensors=lambda weights: weights.pop(tensor))
    with pytest.raises(SetupError, match=words):
        neuron.load(library, folder)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise OSError('libnrt.so.1: cannot open shared object file')", "cannot be imported.*libnrt.so.1"),
        ("import a_missing_neuron_package", "missing or mismatched.*a_missing_neuron_package"),
        (
            "raise ImportError('WRONG PACKAGE. Please install from the Neuron repository')",
            "empty placeholder",
        ),
        (
            "raise ModuleNotFoundError(name='transformers_neuronx')",
            "is not installed.*--emulate or --backend cpu",
        ),
    ],
)
def test_a_library_that_cannot_be_imported_is_explained(tiny_model, tmp_path, monkeypatch, source, words):
    (tmp_path / "transformers_neuronx").mkdir()
    (tmp_path / "transformers_neuronx" / "__init__.py").write_text(source)
    for name in [name for name in sys.modules if name.startswith("transformers_neuronx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SetupError, match=words):
        load_neuron(*neuron.settings("double", tiny_model()))


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ({}, "2"),
        ({"NEURON_RT_NUM_CORES": "0"}, "2"),
        ({"NEURON_RT_NUM_CORES": "8"}, "8"),
        ({"NEURON_RT_VISIBLE_CORES": "2-3"}, None),
    ],
)
def test_the_runtime_claims_only_our_cores_unless_the_user_chose(tiny_model, monkeypatch, given, seen):
    monkeypatch.setattr(os, "environ", dict(given))
    claims = []
    with neuron.using("double"):
        model_class = library_module("llama.model").LlamaForSampling
    monkeypatch.setattr(
        model_class, "to_neuron", lambda _: claims.append(os.environ.get("NEURON_RT_NUM_CORES"))
    )
    neuron.load("double", tiny_model(), num_cores=2)
    assert claims == [seen]
    assert os.environ == {**given, "NEURON_RT_ROOT_COMM_ID": mock.ANY}


def test_the_library_loads_under_the_device_timeout(tiny_model, monkeypatch):
    monkeypatch.delenv("NEURON_RT_EXEC_TIMEOUT", raising=False)
    seen = []
    with neuron.using("double"):
        model_class = library_module("llama.model").LlamaForSampling
    monkeypatch.setattr(model_class, "to_neuron", lambda _: seen.append(os.getenv("NEURON_RT_EXEC_TIMEOUT")))
    neuron.load("double", tiny_model(), device_timeout=300.0)
    assert seen == ["300"]


def write_sdk_that_fails_to_import(folder):
    torch_series = ".".join(metadata.version("torch").split(".")[:2])
    versions = {**SDK_2_25, "torch-neuronx": SDK_2_25["torch-neuronx"].replace("2.7", torch_series, 1)}
    del versions["torch"]
    for name, version in versions.items():
        record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "transformers_neuronx").mkdir()
    (folder / "transformers_neuronx" / "__init__.py").write_text("raise OSError('libnrt.so.1 is missing')")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("installed", "words"), [(False, "The Neuron SDK is not installed"), (True, "libnrt.so.1 is missing")]
)
def test_auto_on_a_device_with_a_broken_sdk_neither_falls_back_nor_emulates(
    tiny_model, tmp_path, tmp_path_factory, monkeypatch, installed, words
):
    if neuron.real_package("torch_neuronx"):
        pytest.skip("a sound Neuron SDK is installed")
    Machine(tmp_path, monkeypatch).become("inf2.xlarge")
    if installed:
        write_sdk_that_fails_to_import(tmp_path / "site")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    socket = tmp_path_factory.mktemp("s") / "s"
    flags = ["--backend", "auto", "--router", "none", "--json-output", "--shard-uds-path", socket]
    ended = subprocess.run(
        [sys.executable, "-m", "launcher", "serve", "--model-id", tiny_model(), *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert ended.returncode != 0
    last_line = json.dumps(json.loads(ended.stdout.splitlines()[-1]))
    assert words in last_line
    assert "Fix:" in last_line
    assert "Emulating" not in ended.stdout
