"""Watches an engine's calls into the runtime and the compiler, and words them so that two engines compare."""

import hashlib
import itertools
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from shard.emulator import runtime, sdk

_METHODS = {
    runtime.ParallelModel: ("__init__", "load"),
    runtime.ParallelTensorSet: ("__init__", "init", "add"),
    runtime.ParallelExecutor: ("__init__",),
}
_CC_FLAGS = ("", " -O1 ", "--auto-cast=all", "--model-type generic --auto-cast matmult")


@contextmanager
def watching_the_runtime():
    """Gives a set that the block fills with the form of each call, and the life of each runtime object."""
    facts, lives, first = set(), {}, []

    def watched(name, call):
        def watch(*arguments, **keywords):
            first[:] = first or [name]
            facts.add(f"call {name}({', '.join(_forms(name, arguments))}){keywords or ''}")
            if name == "ParallelModel.load":
                variables = sorted(item for item in set(os.environ.items()) - before if "NEURON" in item[0])
                facts.add(f"variables at load {variables}")
            for argument in arguments:
                if type(argument) in _METHODS:
                    lives.setdefault(argument, []).append(name)
            return call(*arguments, **keywords)

        return watch

    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ))
        for name in [name for name in os.environ if name.startswith("NEURON_RT_")]:
            del os.environ[name]
        before = set(os.environ.items())
        operators = {name: watched(name, operator) for name, operator in sdk._OPERATORS.items()}
        patches.callback(sdk.install)
        patches.enter_context(mock.patch.dict(sdk._OPERATORS, operators))
        for cls, methods in _METHODS.items():
            for method in methods:
                watcher = watched(f"{cls.__name__}.{method}", getattr(cls, method))
                patches.enter_context(mock.patch.object(cls, method, watcher))
        sdk.install()
        yield facts
    facts.add(f"first call {first[0]}")
    for owner, life in lives.items():
        facts.add(f"life of a {type(owner).__name__}: {' > '.join(n for n, _ in itertools.groupby(life))}")


def _forms(name, arguments):
    """Numbers are given as they are, except those that follow from a model's sizes."""
    sizes = {"ParallelTensorSet.add": 1, "_parallel_slice_neuron": 3}
    return ["n" if at == sizes.get(name) else _form(argument) for at, argument in enumerate(arguments)]


def _form(argument):
    if isinstance(argument, list | tuple):
        return f"{type(argument).__name__}[{'|'.join(sorted(set(map(_form, argument))))}]"
    if isinstance(argument, str):
        return argument.rstrip("0123456789") + "N"
    if isinstance(argument, torch.Tensor):
        return "Tensor" if argument.is_contiguous() else "strided Tensor"
    return str(argument) if isinstance(argument, int) else type(argument).__name__


def compiler_calls(owner, module, compile_module):
    """What `compile_module()` gives `owner.neuron_xla_compile`, under each of some NEURON_CC_FLAGS."""
    known = {
        module.SerializeToString(): "the graph's bytes",
        hashlib.sha256(str(module).encode()).hexdigest()[:20]: "the hash of the graph's text",
    }
    calls = {}
    for flags in _CC_FLAGS:
        with (
            mock.patch.dict(os.environ, NEURON_CC_FLAGS=flags),
            mock.patch.object(owner, "neuron_xla_compile") as compiler,
        ):
            compile_module()
        ((arguments, keywords),) = compiler.call_args_list
        given = [*enumerate(arguments), *sorted(keywords.items())]
        calls[flags] = ", ".join(f"{key}={known.get(value, value)!r}" for key, value in given)
    return calls
