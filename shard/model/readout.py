"""From the states of a text's tokens to one vector: its embedding, or a score for each label.

It is a few small products for each text, so the host computes it in float32, and no graph depends on it.
"""

from dataclasses import dataclass
from typing import Literal

from shard.model.weights import Shape

# As sentence-transformers names them, and in the order in which it joins several.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Curve = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid"]


@dataclass(frozen=True)
class Dense:
    module: str
    inputs: int
    outputs: int
    curve: Curve = "identity"
    is_biased: bool = True
    is_residual: bool = False  # its input is added, through a matrix of its own if the sizes differ
    file: str | None = None  # None: its tensors are among the model's

    def tensors(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {f"{self.module}.weight": (self.outputs, self.inputs)}
        if self.is_biased:
            shapes[f"{self.module}.bias"] = (self.outputs,)
        if self.is_residual and self.inputs != self.outputs:
            shapes["residual.weight"] = (self.outputs, self.inputs)
        return shapes


@dataclass(frozen=True)
class LayerNorm:
    size: int
    file: str

    def tensors(self) -> dict[str, Shape]:
        return {"norm.weight": (self.size,), "norm.bias": (self.size,)}


@dataclass(frozen=True)
class UnitLength:
    pass


@dataclass(frozen=True)
class Verdict:
    """A language model's logit for one word, less that for another. Each is a token or its id."""

    yes: int | str = "yes"
    no: int | str | None = "no"


Step = Dense | LayerNorm | UnitLength | Verdict


@dataclass(frozen=True)
class Readout:
    modes: tuple[Mode, ...]
    steps: tuple[Step, ...] = ()
    padding_id: int | None = None  # a token that is never pooled

    def width(self, hidden_size: int) -> int:
        width = hidden_size * len(self.modes)
        for step in self.steps:
            width = step.outputs if isinstance(step, Dense) else 1 if isinstance(step, Verdict) else width
        return width
