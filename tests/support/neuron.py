"""The two things that stand under the Neuron back end in tests: the emulated library, and its double."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from shard.backends.base import Span
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.neuron_packages import real_package
from tests.support.backends import five_methods
from tests.support.models import oracle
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
    config = ShardConfig(
        str(model_dir), **{**shape, "backend": "neuron", "emulate": library == "emulated", **fields}
    )
    return config, ModelSpec.read(model_dir)


def load(library, model_dir, **fields):
    from shard.backends.neuron.library.loading import load_neuron

    with using(library):
        return load_neuron(*settings(library, model_dir, **fields))


def worst_error(backend, model_dir):
    """The largest gap to transformers' logits over two prompts, one of which joins in mid-decode."""
    first, second = [*range(5, 35, 2)], [*range(90, 60, -3)]
    rows = [
        (first[:-2], five_methods(backend).prefill([Span(1, 0, first[:-2])])[0]),
        (first[:-1], five_methods(backend).decode([Span(1, len(first) - 2, first[-2:-1])])[0]),
        (second[:-1], five_methods(backend).prefill([Span(0, 0, second[:-1])])[0]),
    ]
    last = five_methods(backend).decode(
        [Span(0, len(second) - 1, second[-1:]), Span(1, len(first) - 1, first[-1:])]
    )
    rows += zip((second, first), last, strict=True)
    return max(gap(model_dir, tokens, logits) for tokens, logits in rows)


def gap(model_dir, tokens, logits):
    return float(np.abs(oracle(model_dir).logits(tokens)[-1] - np.asarray(logits)).max())


def edited_copy(model_dir, target, config=None, tensors=None):
    """A copy of a model, after `config` and `tensors` have each changed their dictionary in place."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(model_dir, target)
    if config:
        fields = json.loads((target / "config.json").read_text())
        config(fields)
        (target / "config.json").write_text(json.dumps(fields))
    if tensors:
        weights = load_file(model_dir / "model.safetensors")
        tensors(weights)
        save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


def rope_written_by(major):
    """An edit that words a config's RoPE settings as that version of transformers does."""

    def edit(fields):
        spec = ModelSpec.from_config(dict(fields))
        for key in ("rope_theta", "rope_scaling", "rope_parameters"):
            fields.pop(key, None)
        if major == 4:
            fields.update(rope_theta=spec.rope_theta, rope_scaling=spec.rope_scaling)
        else:
            scaling = spec.rope_scaling or {"rope_type": "default"}
            fields["rope_parameters"] = {**scaling, "rope_theta": spec.rope_theta}

    return edit
