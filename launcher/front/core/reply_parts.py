"""The headers and values that the replies of every API have."""

import math
from collections.abc import Sequence

from launcher.front.core.run import Run
from launcher.front.core.service import Service
from shard.types import Token


def logprob_of(token: Token) -> float | None:
    """JSON has no NaN, which is the logprob of a prompt's first token."""
    return token.logprob if math.isfinite(token.logprob) else None


def reply_cost(runs: Sequence[Run]) -> int:
    """What listing the runs' tokens in a reply costs, for `Service.compute`."""
    return 2 * sum(
        (len(run.generations) + len(run.generations[0].prefill_tokens)) * (1 + run.request.top_n_tokens)
        for run in runs
    )


def compute_headers(service: Service, prompts: Sequence[str]) -> dict[str, str]:
    return {"x-compute-type": service.shard.device_type, "x-compute-characters": str(sum(map(len, prompts)))}


def timing_headers(service: Service, runs: Sequence[Run]) -> dict[str, str]:
    """Counts are summed over the runs; times are those of the slowest."""
    slowest = max(runs, key=lambda run: run.timings.total)
    timings = slowest.timings
    seconds = {
        "x-total-time": timings.total,
        "x-validation-time": timings.validation,
        "x-queue-time": timings.queue,
        "x-inference-time": timings.inference,
        "x-time-per-token": timings.inference / len(slowest.generations),
    }
    return {
        **compute_headers(service, [run.request.inputs for run in runs]),
        **{name: str(int(value * 1000)) for name, value in seconds.items()},
        "x-compute-time": f"{timings.total:.6f}",
        "x-prompt-tokens": str(sum(run.input_length for run in runs)),
        "x-generated-tokens": str(sum(len(run.generations) for run in runs)),
    }
