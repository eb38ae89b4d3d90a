import pytest

from launcher.commands.export import export
from tests.support.checkpoints import copy_of, hub, jobs, machine, options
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
