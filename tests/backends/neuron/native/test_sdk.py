"""The choice of a runtime, the route through torch-neuronx, and what users read when it fails."""

import os
import sys

import pytest
import torch

from shard import emulator
from shard.backends.neuron.native.sdk import opening
from shard.backends.neuron.native.sdk.libnrt import Libnrt
from shard.backends.neuron.native.sdk.torch_neuronx import TorchNeuronx
from shard.config import ShardConfig
from shard.types import SetupError
from tests.backends.contract import Driver
from tests.support import native


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    """Installed once, so that loading does not undo what a test patches."""
    emulator.activate(library=False)
    monkeypatch.setattr(emulator, "activate", lambda library: None)


@pytest.mark.parametrize(
    ("asked", "is_installed", "is_whole", "route"),
    [
        ("auto", True, True, TorchNeuronx),
        ("auto", True, False, Libnrt),
        ("auto", False, True, Libnrt),
        ("libnrt", True, True, Libnrt),
    ],
)
def test_torch_neuronx_is_the_route_where_it_is_whole(
    libnrt, monkeypatch, asked, is_installed, is_whole, route
):
    monkeypatch.setattr(opening, "real_package", lambda name: is_installed)
    if not is_whole:
        monkeypatch.delattr(torch.classes.neuron, "ParallelModel")
    assert opening.find_runtime(ShardConfig("", neuron_runtime=asked)).func is route


def test_missing_entry_points_are_named(tiny_model, monkeypatch):
    monkeypatch.delattr(torch.ops.neuron, "_parallel_slice_neuron")
    monkeypatch.delattr(torch.classes.neuron, "ParallelExecutor")
    names = "torch.ops.neuron._parallel_slice_neuron, torch.classes.neuron.ParallelExecutor"
    with pytest.raises(SetupError, match=f"lacks {names}.*--neuron-runtime libnrt"):
        native.load(tiny_model("llama"), emulate=False, neuron_runtime="torch-neuronx")


def test_an_sdk_that_is_not_installed(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_neuronx", None)
    with pytest.raises(SetupError, match="torch-neuronx is not installed"):
        native.load(tiny_model("llama"), emulate=False, neuron_runtime="torch-neuronx")


def test_the_runtime_claims_only_our_cores_and_its_failures_are_explained(tiny_model, monkeypatch):
    def start():
        raise RuntimeError(f"nrt_init failed for {os.environ['NEURON_RT_NUM_CORES']}")

    monkeypatch.setattr(torch.ops.neuron, "_init_neuron", start)
    with pytest.raises(SetupError, match=r"could not claim 2 cores.*failed for 2"):
        native.load(tiny_model("llama"), num_cores=2, **native.PLAIN_GRAPHS)


def test_a_runtime_that_joins_the_cores_outputs_in_a_buffer_of_its_own(tiny_model, monkeypatch):
    execute, buffers = torch.ops.neuron._parallel_executor_run, {}

    def joining(executor, inputs, ranks):
        outputs = [torch.cat(shards) for shards in execute(executor, inputs, ranks) if shards]
        return [buffers.setdefault(executor, output).copy_(output) for output in outputs]

    monkeypatch.setattr(torch.ops.neuron, "_parallel_executor_run", joining)
    backend = native.load(tiny_model("llama"), num_cores=2, **native.PLAIN_GRAPHS)
    driver = Driver(backend, tiny_model("llama"))
    driver.forward(driver.piece(0, 4), driver.piece(1, 4))
    driver.verify()
