"""What the simulated native device charges for each call. No torch, so a benchmark's launcher can read it."""

import json
import math
from dataclasses import asdict, dataclass, replace

from shard.backends.neuron.native.shapes import Shape

_MEASURED = ("step", "prompt_token")
_LANES = 128  # rows that a core's vector engine works on at once


@dataclass(frozen=True)
class Costs:
    """Seconds, for Llama 3.1 8B in bfloat16 on 8 cores with 32 slots.

    The first two are Hugging Face's measurements of TGI on that layout, and include the product that gives
    the logits. The rest are estimates of what the native engine adds. None has been measured on a device.
    """

    step: float = 26.8e-3
    prompt_token: float = 0.19e-3  # padding is charged too, as a graph has a fixed width
    # Launching a small graph, and waiting for it.
    plain_head: float = 0.15e-3
    fetch: float = 0.15e-3
    edit: float = 0.15e-3  # of the table of penalties
    # A row of 128,256 logits has 256 kB, which take this long at about 4 GB/s.
    row_transfer: float = 0.06e-3
    # Top-k finds 8 maxima a pass, which suggests 1 ms on 2 cores. 8 cores are quicker, but have to merge.
    shortlist_head: float = 1e-3
    # 256 tokens have 32 MB of cache, which the cores move in 0.02 ms. 64 gathers and scatters take longer.
    copy: float = 0.5e-3
    # Beside its tokens. Gathering a slot's 512 MB takes 0.3 ms at full speed, and is known to be slow.
    append: float = 2e-3

    def scaled(self, factor: float) -> "Costs":
        """With every estimate multiplied, and the measured costs as they are."""
        return replace(
            self, **{name: factor * cost for name, cost in asdict(self).items() if name not in _MEASURED}
        )

    def of(self, shape: Shape) -> float:
        tokens = shape.rows * shape.width * self.prompt_token
        return {
            "prompt": tokens,
            "append": tokens + self.append,
            "decode": self.step,
            "verify": max(self.step, tokens),
            "head": self.plain_head + shape.rows * self.row_transfer,
            "shortlist": self.shortlist_head * math.ceil(shape.rows / _LANES),
            "pick": self.fetch + shape.rows * self.row_transfer,
            "edit": self.edit,
            "copy": self.copy,
            "clear": self.copy,
        }[shape.kind]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Costs":
        return cls(**json.loads(text))
