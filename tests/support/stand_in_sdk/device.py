"""The arithmetic behind libnrt.c, which imports this as it starts: the emulator, on that library's memory."""

import ctypes
import functools
import traceback
from ctypes import CFUNCTYPE, POINTER, c_int, c_long, c_size_t, c_void_p

import torch

from shard.emulator import runtime
from shard.emulator.compiler import compile_hlo
from shard.emulator.hardware import size_of
from tests.support.stand_in_sdk import NEFF_MARKER

_MOST_PORTS = 512
_models = {}  # by number, which all the ranks of one graph are given
_numbers = {}


@CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)
def _read_neff(address, size, ranks):
    neff = ctypes.string_at(address, size)
    if not neff.startswith(NEFF_MARKER):
        return -1
    number = _numbers.setdefault((neff, ranks), len(_numbers))
    if number not in _models:
        model = runtime.ParallelModel(compile_hlo(neff.removeprefix(NEFF_MARKER)), ranks, 0, ranks)
        model.load()
        _models.setdefault(number, model)
    groups = (step.attributes.get("replica_groups") for step in _models[number].module.instructions)
    return number if all(each == [list(range(ranks))] for each in groups if each) else -1


@functools.cache
def _ports(graph):
    signature = _models[graph].module.host_program_shape
    return signature.parameters, signature.outputs


@CFUNCTYPE(c_long, c_int, c_int, c_int)
def _port_size(graph, is_output, number):
    shapes = _ports(graph)[is_output]
    return size_of(shapes[number]) if number < len(shapes) else -1


@CFUNCTYPE(c_int, c_int, POINTER(c_void_p))
def _run(graph, addresses):
    model, sets, place = _models[graph], [], 0
    for side, shapes in zip(("input", "output"), _ports(graph), strict=True):
        sets.append(runtime.ParallelTensorSet([f"{side}{at}" for at in range(len(shapes))], model.cores))
        for number, shape in enumerate(shapes):
            shards = [_tensor_at(addresses[rank * _MOST_PORTS + place], shape) for rank in range(model.cores)]
            sets[-1].add(number, runtime.DeviceTensor(shards, whole=addresses))
            place += 1
    try:
        runtime.run(model, *sets)
    except Exception as error:
        traceback.print_exc()
        return 1006 if "status=1006" in str(error) else 1004
    finally:
        model.checked.clear()
    return 1003 if any(each.shards[0].isnan().any() for each in sets[1].in_order()) else 0


def _tensor_at(address, shape):
    memory = (ctypes.c_char * size_of(shape)).from_address(address)
    return torch.frombuffer(memory, dtype=shape.dtype).view(shape.dimensions)


for _name, _callback in {"read_neff": _read_neff, "port_size": _port_size, "run": _run}.items():
    c_void_p.in_dll(ctypes.CDLL(None), f"stand_in_{_name}").value = ctypes.cast(_callback, c_void_p).value
