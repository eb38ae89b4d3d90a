"""What reaches the SDK, and what users read when it fails."""

import os
import sys

import pytest
import torch

from shard import emulator
from shard.backends.neuron.native import sdk
from shard.backends.neuron.native.graph import trace
from shard.types import SetupError
from tests.backends.contract import Driver
from tests.support import native


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    """Installed once, so that loading does not undo what a test patches."""
    emulator.activate(library=False)
    monkeypatch.setattr(emulator, "activate", lambda library: None)


@pytest.mark.parametrize(
    ("own", "flags"),
    [
        ("", "--model-type=transformer --auto-cast=none --execute-repetition=1"),
        (" -O1 --auto-cast all ", "-O1 --auto-cast all --model-type=transformer --execute-repetition=1"),
    ],
)
def test_the_users_compiler_flags_come_before_ours_and_replace_them(monkeypatch, own, flags):
    monkeypatch.setenv("NEURON_CC_FLAGS", own)
    monkeypatch.setattr(sys.modules["libneuronxla"], "neuron_xla_compile", lambda _, given, **more: given)
    traced = trace("double", lambda graph: graph.output("y", "host", graph.fed("x", "f32", 2) * 2.0))
    assert sdk.compile_module(traced.module) == flags


def test_missing_entry_points_are_named(tiny_model, monkeypatch):
    monkeypatch.delattr(sys.modules["libneuronxla"], "neuron_xla_compile")
    monkeypatch.delattr(torch.ops.neuron, "_parallel_slice_neuron")
    monkeypatch.delattr(torch.classes.neuron, "ParallelExecutor")
    names = (
        "neuron_xla_compile, torch.ops.neuron._parallel_slice_neuron, torch.classes.neuron.ParallelExecutor"
    )
    with pytest.raises(SetupError, match=f"lacks libneuronxla.{names}"):
        native.load(tiny_model("llama"))


def test_an_sdk_that_is_not_installed(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_neuronx", None)
    with pytest.raises(SetupError, match="torch-neuronx is not installed"):
        native.load(tiny_model("llama"), emulate=False)


def test_the_runtime_claims_only_our_cores_and_its_failures_are_explained(tiny_model, monkeypatch):
    def start():
        raise RuntimeError(f"nrt_init failed for {os.environ['NEURON_RT_NUM_CORES']}")

    monkeypatch.setattr(torch.ops.neuron, "_init_neuron", start)
    with pytest.raises(SetupError, match=r"could not claim 2 cores.*failed for 2"):
        native.load(tiny_model("llama"), num_cores=2, **native.FEWEST_GRAPHS)


def test_a_runtime_that_joins_the_cores_outputs_in_a_buffer_of_its_own(tiny_model, monkeypatch):
    execute, buffers = torch.ops.neuron._parallel_executor_run, {}

    def joining(executor, inputs, ranks):
        outputs = [torch.cat(shards) for shards in execute(executor, inputs, ranks)]
        return [buffers.setdefault(executor, output).copy_(output) for output in outputs]

    monkeypatch.setattr(torch.ops.neuron, "_parallel_executor_run", joining)
    backend = native.load(tiny_model("llama"), num_cores=2, **native.FEWEST_GRAPHS)
    driver = Driver(backend, tiny_model("llama"))
    driver.forward(driver.piece(0, 4), driver.piece(1, 4))
    driver.verify()
