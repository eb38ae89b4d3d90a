"""What `verify` found, and how much of a difference rounding explains. The launcher reads this too."""

from typing import Literal

from pydantic import BaseModel

from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.model.blocks.experts import Experts
from shard.model.blocks.gated_delta import GatedDelta

Verdict = Literal["match", "incomplete", "mismatch", "failure"]

_ROUNDING = {"float32": 0.005, "float16": 0.04, "bfloat16": 0.15}
_INT8_ROUNDING = 0.05  # on top of the type's


class GraphResult(BaseModel):
    name: str
    status: Literal["matches", "differs", "failed", "not run", "absent"]
    calls: int = 0
    median_ms: float | None = None
    estimated_ms: float | None = None  # by the cost model
    error: float | None = None  # the largest of the calls that it took part in
    memory_bytes: int | None = None  # that loading it took on a core, without its tensors
    why: str | None = None  # it is absent


class Difference(BaseModel):
    graph: str
    other_suspects: list[str]  # they ran in the same call
    action: str
    slot: int | None  # None where the engine was compared with itself
    position: int | None
    error: float | None  # None where the logits are not finite

    @property
    def suspects(self) -> str:
        others = ", ".join(self.other_suspects)
        return f"{self.graph} (or {others}, in the same call)" if others else self.graph


class Failure(BaseModel):
    graph: str | None
    message: str


class Report(BaseModel):
    verdict: Verdict
    reference: str | None = None
    tolerance: float | None = None
    rows_compared: int = 0
    first_difference: Difference | None = None
    failure: Failure | None = None
    graphs: list[GraphResult] = []
    route: str | None = None  # to the runtime
    memory_bytes: int | None = None  # on the fullest core
    step_ms: float | None = None

    @property
    def exit_status(self) -> int:
        """A script deploys after status 0, so a graph that was never tried must not give it."""
        return 0 if self.verdict == "match" else 1


def tolerance(config: ShardConfig, spec: ModelSpec) -> float:
    rounding = _ROUNDING[config.dtype] + (_INT8_ROUNDING if config.quantize else 0)
    if any(spec.outline.blocks(kind) for kind in (Experts, GatedDelta)) and rounding > _ROUNDING["float32"]:
        # Rounding can make a router choose another expert, which replaces one layer's share of the result.
        # So can the delta rule's norm, where it scales up an output that has nearly cancelled.
        return rounding + spec.outline.num_layers**-0.5
    return rounding
