"""The emulator never hides a real SDK, never turns itself on, and says what it is."""

import sys

import pytest
import torch

from shard import emulator
from shard.backends.load import load_backend
from shard.system.neuron_packages import SDK_PACKAGES, library_source, real_package, source_to_emulate
from shard.types import SetupError
from shard.wire.client import ShardClient
from tests.support import neuron
from tests.support.shards import running_shard

pytestmark = pytest.mark.skipif(
    bool(real_package("torch_neuronx") or real_package("transformers_neuronx")),
    reason="these tests make up their own Neuron packages",
)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(package, *modules)` on a machine where nothing of Neuron is imported or cloned."""
    for name in list(sys.modules):
        if name.partition(".")[0] in (*SDK_PACKAGES, "transformers_neuronx"):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setenv("NEURON_SHARD_PEERS", str(tmp_path / "peers"))

    def write(package, *modules, under="site"):
        folder = tmp_path / under / package
        folder.mkdir(parents=True)
        for module in ("__init__", *modules):
            (folder / f"{module}.py").touch()
        monkeypatch.syspath_prepend(tmp_path / "site")
        return folder

    return write


@pytest.mark.parametrize("package", SDK_PACKAGES)
def test_it_refuses_to_hide_any_part_of_a_real_sdk(install, package):
    install("transformers_neuronx", "base")
    folder = install(package, "runtime")
    with pytest.raises(SetupError, match="never stands in for it.*leave --emulate out") as refusal:
        emulator.activate()
    assert str(folder) in refusal.value.cause
    assert not set(SDK_PACKAGES) & set(sys.modules)


def test_placeholders_are_neither_an_sdk_nor_the_library(install, tmp_path):
    install("torch_neuronx", "version")
    install("transformers_neuronx")
    with pytest.raises(SetupError, match="empty placeholder.*git clone .* checkout 1ade6d7"):
        source_to_emulate()
    clone = install("transformers_neuronx", "base", under="peers/transformers-neuronx/src")
    assert source_to_emulate() == clone.parent


def test_an_installed_library_comes_before_a_clone(install):
    install("transformers_neuronx", "base", under="peers/transformers-neuronx/src")
    installed = install("transformers_neuronx", "base")
    assert library_source() == installed.parent


@pytest.mark.parametrize("library", neuron.LIBRARIES)
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_it_says_what_it_is_in_the_log_and_in_info(tiny_model, logs, library, version):
    def load(config):
        with neuron.using(library):
            return load_backend(config)

    neuron.library_path(library)
    with (
        running_shard(tiny_model(), load, backend="neuron", emulate=True) as socket_path,
        ShardClient(socket_path, version) as client,
    ):
        assert client.call("Info").device_type == "neuron-emulated"
    assert any("Emulating Neuron on the CPU" in line and "no device is used" in line for line in logs)


def test_without_the_flag_it_stays_off_even_where_it_could_run(install, tiny_model, monkeypatch):
    monkeypatch.syspath_prepend(neuron.library_path("emulated"))
    config, _ = neuron.settings("emulated", tiny_model(), emulate=False)
    with pytest.raises(SetupError, match="cannot be imported.*use --emulate or --backend cpu"):
        load_backend(config)
    assert not set(SDK_PACKAGES) & set(sys.modules)


@pytest.mark.parametrize(("variable", "expected"), [("", [1]), ("8", [])])
def test_it_keeps_to_the_container_s_cpu_quota_unless_told_otherwise(monkeypatch, variable, expected):
    counts = []
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("shard.system.processor.cpu_quota", lambda: 1.5)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    with neuron.using("double"):
        emulator.activate()
    assert counts == expected


def test_without_the_library_it_needs_no_clone_and_still_hides_no_sdk(install):
    folder = install("neuronxcc", "runtime")
    with pytest.raises(SetupError, match="never stands in for it"):
        emulator.activate(library=False)
    (folder / "runtime.py").unlink()
    emulator.activate(library=False)
    assert set(SDK_PACKAGES) <= set(sys.modules)
    assert library_source() is None
