"""What the library engine tells transformers-neuronx, recorded without it.

For a given model, these calls decide the graphs, and so the names by which an artifact finds its NEFFs.
"""

import json
from dataclasses import replace
from functools import partial
from unittest import mock

from shard.backends.neuron.library.loading import load_neuron
from shard.checkpoint.spec import ModelSpec
from tests.support.servers import ROOT

# Each has a model, settings, the calls for them, and the names that the library gives to those calls' graphs.
PINNED_GRAPHS = json.loads((ROOT / "tests/backends/neuron/library/neff_names.json").read_text())


def library_calls(config):
    """Every call and assignment up to the one that builds the graphs."""
    calls = []

    def show(value):
        if isinstance(value, Part):
            return vars(value)["name"]
        if isinstance(value, partial):
            return f"partial({', '.join(map(show, value.args))})"
        return "FOLDER" if value == config.model_dir else json.dumps(value, sort_keys=True)

    class Part:
        def __init__(self, name):
            vars(self)["name"] = name

        def __getattr__(self, name):
            return Part(f"{show(self)}.{name}")

        def __iter__(self):
            yield Part(f"{show(self)}[]")

        def __setattr__(self, name, value):
            if name != "compile":  # it runs the compiler on graphs that are built already
                calls.append(f"{show(self)}.{name} = {show(value)}")

        def __call__(self, *values, **named):
            arguments = [*map(show, values), *(f"{name}={show(named[name])}" for name in sorted(named))]
            calls.append(f"{show(self)}({', '.join(arguments)})")
            return Part(f"${len(calls)}")

    with mock.patch("shard.backends.neuron.library.model.library_module", Part):
        load_neuron(replace(config, emulate=False, compiled_dir=None), ModelSpec.read(config.model_dir))
    return calls
