"""Compiling without a device, and loading what was compiled."""

import os

import pytest

from shard.backends.neuron.failures import NeffMismatch
from shard.backends.neuron.library.compiling import compile_graphs, missing_neffs
from shard.backends.neuron.library.layout import FAMILIES
from shard.types import SetupError
from tests.backends.contract import TOLERANCE
from tests.support import neuron

pytestmark = pytest.mark.slow

FOUR_GRAPHS = {"max_total_tokens": 200}


def compile_into(folder, library, model_dir, workers=2, **fields):
    reports = []
    with neuron.using(library):
        config, spec = neuron.settings(library, model_dir, **fields)
        compile_graphs(config, spec, folder, workers, lambda *counts: reports.append(counts))
    return reports


@pytest.fixture
def neffs(library, tiny_model, tmp_path):
    compile_into(tmp_path / "neffs", library, tiny_model("llama"))
    return tmp_path / "neffs"


@pytest.mark.parametrize("family", FAMILIES)
def test_what_was_compiled_loads_without_the_compiler(library, tiny_model, tmp_path, monkeypatch, family):
    reports = compile_into(tmp_path, library, tiny_model(family), num_cores=2)
    total = len(list(tmp_path.glob("*.neff")))
    assert reports == [(done, total) for done in range(total + 1)]
    assert len(set(os.listdir(tmp_path)) - {"compile-seconds.json"}) == total >= 2
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("a compile worker was started"))
    backend = neuron.load(library, tiny_model(family), num_cores=2, compiled_dir=str(tmp_path))
    assert neuron.worst_error(backend, tiny_model(family)) < TOLERANCE


def test_compiling_never_touches_the_runtime(tiny_model, tmp_path, monkeypatch):
    from shard.emulator import sdk

    for name in sdk._OPERATORS:
        monkeypatch.setitem(sdk._OPERATORS, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    for family in FAMILIES:
        assert compile_into(tmp_path / family, "emulated", tiny_model(family))[-1][0] >= 2


@pytest.mark.parametrize(
    ("change", "missing"),
    [
        ({}, 0),
        ({"max_input_tokens": 40}, 0),
        ({"enable_prefill_logprobs": True}, 1),
        ({"max_batch_size": 2}, 2),
        ({"max_total_tokens": 65}, 2),
        ({"num_cores": 2}, 2),
        ({"dtype": "bfloat16"}, 2),
        ({"quantize": "int8"}, 2),
        ({"optimum_graphs": True}, 2),
    ],
    ids=str,
)
def test_which_settings_change_the_graphs(library, tiny_model, neffs, change, missing):
    settings = neuron.settings(library, tiny_model("llama"), compiled_dir=str(neffs), **change)
    assert len(missing_neffs(*settings)) == missing


def test_theta_changes_the_graphs_and_the_weights_do_not(library, tiny_model, neffs):
    def missing(**options):
        return missing_neffs(*neuron.settings(library, tiny_model(**options), compiled_dir=str(neffs)))

    assert missing(initializer_range=0.1) == []
    assert len(missing(rope_theta=10000.0)) == 2


def test_no_matching_neff_comes_with_the_shape_and_the_fix(library, tiny_model, neffs):
    with pytest.raises(NeffMismatch) as failure:
        neuron.load(library, tiny_model("llama"), compiled_dir=str(neffs), max_batch_size=2)
    assert failure.value.cause.startswith(
        f"The NEFFs in {neffs} are not those of the graphs built here (batch size 2"
    )
    assert "Could not find a matching NEFF" in failure.value.cause
    assert "reserialize" not in failure.value.cause
    assert "neuron-shard export" in failure.value.fix


def test_a_damaged_neff_is_called_damaged(library, tiny_model, neffs):
    victim = min(neffs.iterdir())
    victim.write_bytes(victim.read_bytes()[:-9])
    with pytest.raises(NeffMismatch, match="cannot load a NEFF: it is damaged"):
        neuron.load(library, tiny_model("llama"), compiled_dir=str(neffs))


def test_a_folder_without_neffs_is_refused_before_the_weights_are_read(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(NeffMismatch, match="There is no NEFF in"):
        neuron.load("double", tmp_path, compiled_dir=str(tmp_path))


@pytest.mark.parametrize(
    ("fault", "workers", "words"),
    [
        ("kill", 3, "ran out of memory.*SIGKILL.*fewer than 3 compile workers"),
        ("kill", 1, "ran out of memory.*Fix: lower --max-total-tokens"),
        ("Command 'neuronx-cc compile' returned non-zero exit status 137.", 1, "ran out of memory"),
        ("[F137] neuronx-cc was forcibly killed", 1, "ran out of memory"),
        ("Too many instructions", 1, "limit of instructions.*Too many instructions.*NEURON_CC_FLAGS"),
    ],
)
def test_a_failed_compile_is_explained(tiny_model, tmp_path, monkeypatch, fault, workers, words):
    monkeypatch.setenv("NEURON_DOUBLE_COMPILE", fault)
    with pytest.raises(SetupError, match=words):
        compile_into(tmp_path, "double", tiny_model("llama"), workers, **FOUR_GRAPHS)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_artifact_loads_with_the_buckets_that_it_stored(library, tiny_model, tmp_path, family):
    stored = {"prompt_buckets": (16, 64), "decode_buckets": (24, 64)}
    compile_into(tmp_path, library, tiny_model(family), **stored)
    assert (
        missing_neffs(*neuron.settings(library, tiny_model(family), compiled_dir=str(tmp_path), **stored))
        == []
    )
    assert len(os.listdir(tmp_path)) >= 4
    backend = neuron.load(library, tiny_model(family), compiled_dir=str(tmp_path), **stored)
    assert neuron.worst_error(backend, tiny_model(family)) < TOLERANCE
