"""Puts the emulator's parts under the names by which an engine reaches the Neuron SDK."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import torch

from shard.emulator import compiler, graph, kernels, runtime, scribe

_META_TYPES = ["UINT8", "INT8", "INT16", "INT32", "INT64", "UINT16", "FLOAT16", "FLOAT", "DOUBLE", "BFLOAT16"]

# None marks a name that the library imports and no graph of ours uses.
_MODULES: dict[str, dict[str, object]] = {
    "torch_neuronx": {},
    "torch_neuronx.proto": {},
    "torch_neuronx.proto.metaneff_pb2": {
        "MetaTensor": SimpleNamespace(DataType=SimpleNamespace(**{name: name for name in _META_TYPES}))
    },
    "torch_neuronx.pyhlo": {},
    "torch_neuronx.pyhlo.constant": {},
    "torch_neuronx.pyhlo.constant.serialize_torch": {"serialize_torch": object()},
    "torch_neuronx.pyhlo.scribe": {"HloScribe": scribe.HloScribe, "HloShape": scribe.HloShape},
    "torch_neuronx.pyhlo.xla_data_pb2": {"PrimitiveType": graph.PrimitiveType},
    "libneuronxla": {"neuron_xla_compile": compiler.compile_module},
    "libneuronxla.neuron_cc_cache": {
        "CacheUrl": SimpleNamespace(get_cache_url=lambda: None),
        "create_compile_cache": lambda url: None,
    },
    "neuronxcc": {"__version__": "emulated"},
    "neuronxcc.nki": {"FrameworkKernel": kernels.FrameworkKernel, "trace": None},
    "neuronxcc.nki.language": {},
    "neuronxcc.nki.kernels": {},
    "neuronxcc.nki.kernels.attention": {"attention_isa_kernel": kernels.trace_attention, "flash_fwd": None},
    "neuronxcc.nki.kernels.cumsum": {"cumsum": kernels.trace_cumsum},
}

_OPERATORS = {
    "_init_neuron": lambda: None,
    "_parallel_to_neuron": runtime.upload,
    "_parallel_from_neuron": runtime.download,
    "_parallel_write_neuron": runtime.write,
    "_parallel_slice_neuron": runtime.view,
    "_parallel_run_neuron": runtime.run,
    "_parallel_executor_run": runtime.ParallelExecutor.execute,
}


def install() -> None:
    for name, members in _MODULES.items():
        # transformers and accelerate look for these packages, and fail on a module without a spec.
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    for name, operator in _OPERATORS.items():
        setattr(torch.ops.neuron, name, operator)
    for cls in (runtime.ParallelModel, runtime.ParallelTensorSet, runtime.ParallelExecutor):
        setattr(torch.classes.neuron, cls.__name__, cls)
