import shutil

import pytest

from launcher.commands.export import export
from tests.support.adapters import three_adapters
from tests.support.checkpoints import copy_of, edit_json, hub, jobs, machine, options
from tests.support.neuron import using

__all__ = ["copy_of", "hub", "jobs", "machine"]


@pytest.fixture
def inf2(machine, jobs):
    """An inf2.xlarge whose library is the double, so that nothing counts as emulated."""
    machine.become("inf2.xlarge")
    with using("double"):
        yield machine


@pytest.fixture
def exported(inf2, tiny_model, tmp_path):
    """`exported(**flags)` is an artifact of the tiny Llama, for that instance."""

    def make(model=None, name="artifact", **fields):
        export(options(model or tiny_model(), **fields), tmp_path / name)
        return tmp_path / name

    return make


@pytest.fixture
def adapter(machine, jobs, tiny_model, tmp_path):
    """`adapter(name, **settings)` is an adapter of rank 4 for the tiny Llama, which the test may change."""

    def make(name="mine", **settings):
        folder = shutil.copytree(dict(three_adapters(tiny_model()))["attention"], tmp_path / name)
        edit_json(folder / "adapter_config.json", **settings)
        return folder

    return make
