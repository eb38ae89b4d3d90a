"""The two things that stand under the Neuron back end in tests: the emulated library, and its double."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from shard.config import ShardConfig
from shard.models.neuron_support import real_package
from shard.models.spec import ModelSpec
from tests.support.peers import TRANSFORMERS_NEURONX, peer

DOUBLE = Path(__file__).parent / "double"
LIBRARIES = ("emulated", "double")
COMPILE_LINE = "Emulated compile of graph"  # logged by either, in the worker, for each graph that it compiles


def library_path(library):
    """The folder that provides `transformers_neuronx`; skips the test where it cannot be used."""
    if library == "double":
        return DOUBLE
    if real_package("torch_neuronx"):
        pytest.skip("the emulator does not run beside a real Neuron SDK")
    return peer(TRANSFORMERS_NEURONX)


def library_env(library):
    """Variables that give a child process that library. Pass --emulate too."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(library_path(library)), os.getenv("PYTHONPATH")]))
    }


_imported = {library: {} for library in LIBRARIES}


@contextmanager
def using(library):
    """Within the block, `import transformers_neuronx` gives that library."""

    def take_modules():
        names = [name for name in sys.modules if name.partition(".")[0] == "transformers_neuronx"]
        return {name: sys.modules.pop(name) for name in names}

    with mock.patch.object(sys, "path", [str(library_path(library)), *sys.path]):
        before = take_modules()
        sys.modules.update(_imported[library])
        try:
            yield
        finally:
            _imported[library] = take_modules()
            sys.modules.update(before)


def settings(library, model_dir, **fields):
    """A config in the contract suite's shape, and the model's spec."""
    shape = {"max_batch_size": 4, "max_input_tokens": 32, "max_total_tokens": 64}
    config = ShardConfig(str(model_dir), "neuron", **{**shape, "emulate": library == "emulated", **fields})
    return config, ModelSpec.read(model_dir)


def load(library, model_dir, **fields):
    from shard.backends.neuron import load_neuron

    with using(library):
        return load_neuron(*settings(library, model_dir, **fields))
