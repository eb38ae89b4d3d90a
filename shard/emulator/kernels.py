"""Neuron's custom calls and NKI kernels. They have no public definition: each follows from its call sites."""

import json
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from shard.emulator.graph import GraphError, Instruction, Value

_CAUSAL_ATTENTION = "CausalAttentionMMSoftmaxMMWithoutSwap"


def custom_call(step: Instruction, *operands: Tensor) -> Value:
    target = step.attributes["custom_call_target"]
    if target not in _CUSTOM_CALLS:
        raise GraphError(f"the emulator has no custom call {target}")
    return _CUSTOM_CALLS[target](step.attributes.get("backend_config", ""), *operands)


def _rms_norm(config: str, hidden: Tensor, weight: Tensor, epsilon: Tensor) -> Tensor:
    axis = int(config)
    hidden = hidden.float().movedim(axis, -1)
    return (hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + epsilon) * weight).movedim(-1, axis)


def _native_kernel(config: str, *operands: Tensor) -> Tensor:
    kernel, argument = json.loads(config)
    if kernel == "cumsum":
        return operands[0].cumsum(argument)
    if kernel != _CAUSAL_ATTENTION:
        raise GraphError(f"the emulator has no NKI kernel {kernel}")
    # Queries and keys come as [heads, head size, tokens], values as [heads, tokens, head size].
    query, key, value = (
        part.float().contiguous()[None] for part in (operands[0].mT, operands[1].mT, operands[2])
    )
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=argument)[0]


_CUSTOM_CALLS: dict[str, Callable[..., Value]] = {
    "AwsNeuronArgMax": lambda config, operand: operand.argmax(int(config)),
    "AwsNeuronCustomNativeKernel": _native_kernel,
    "AwsNeuronGelu": lambda config, operand: functional.gelu(operand),
    "AwsNeuronGeluApprxTanh": lambda config, operand: functional.gelu(operand, approximate="tanh"),
    "AwsNeuronRmsNorm": _rms_norm,
    "AwsNeuronTopK": lambda config, operand: tuple(operand.topk(int(config))),
    "AwsNeuronTransferWithStaticRing": lambda config, operand: operand,
}

# The library wraps an NKI kernel in a function that may return nothing, so the kernels note their calls here.
_traced: list[tuple[str, float]] = []


def trace_cumsum(source: object, target: object, axis: int) -> None:
    _traced.append(("cumsum", axis))


def trace_attention(query: object, key: object, value: object, scale: float, out: object, name: str) -> None:
    _traced.append((name, scale))


class FrameworkKernel:
    """Turns a function that calls one NKI kernel into the configuration of a custom call."""

    def __init__(self, func: Callable[..., object], **options: object) -> None:
        self._call_kernel = func

    def dump_config(self, *operands: object) -> tuple[str, list[str], list[str]]:
        self._call_kernel(*operands)
        return json.dumps(_traced.pop()), [], []
