"""What the simulated native device charges for each call. No torch, so a benchmark's launcher can read it."""

import json
from dataclasses import asdict, dataclass, fields

from shard.backends.neuron.native.estimates import call_seconds
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import Shape, step_tokens
from shard.types import SetupError


@dataclass(frozen=True)
class Costs:
    """By default, the cost model's estimate for the graph that runs."""

    step: float | None = None  # seconds for any trunk, in place of its estimate
    pieces: float = 1.0  # multiplies what its room for prompts adds, where the model is least sure
    scale: float = 1.0  # multiplies every estimate

    def of(self, layout: Layout, shape: Shape) -> float:
        if shape.kind != "trunk":
            return self.scale * call_seconds(layout, shape)
        if self.step is not None:
            return self.step
        seconds = call_seconds(layout, shape)
        if self.pieces != 1 and shape.rows > (rows := step_tokens(layout)):
            seconds += (self.pieces - 1) * (seconds - call_seconds(layout, shape._replace(rows=rows)))
        return self.scale * seconds

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Costs":
        given, names = json.loads(text), [each.name for each in fields(cls)]
        if unknown := sorted(set(given) - set(names)):
            raise SetupError(
                f"The simulated device has no cost {', '.join(unknown)}: the cost model prices each graph",
                f"give only {', '.join(names)}.",
            )
        return cls(**given)
