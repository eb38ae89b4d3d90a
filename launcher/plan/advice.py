"""Doctor's word on speed: what to expect of the plan, and what another engine or layout would gain."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from launcher.plan.engine import choose_engine
from launcher.plan.finding import Finding, ok, skip
from launcher.plan.hardware import DEGREES, Target
from launcher.plan.memory import has_headroom, most_replicas
from launcher.plan.replicas import count_replicas
from launcher.plan.shape import resolve_shape
from launcher.plan.speed import Speed, estimate, rough, usual_requests
from launcher.settings.options import Options
from shard.backends.profiles import is_supported
from shard.checkpoint.opening import Checkpoint
from shard.config import ShardConfig
from shard.types import SetupError

_NOTABLE = 1.2  # a smaller gain is within the model's error


class _Serving(NamedTuple):
    config: ShardConfig
    replicas: int
    speed: Speed

    @property
    def chats(self) -> int:
        return self.replicas * usual_requests(self.config)

    @property
    def rates(self) -> str:
        request, instance = map(rough, self.speed)
        return f"about {instance} in all and {request} for each of {self.chats} chats"


def describe_speed(
    options: Options, checkpoint: Checkpoint, config: ShardConfig, target: Target, replicas: int
) -> Finding:
    if (speed := estimate(checkpoint.spec, config, replicas)) is None:
        return skip("the cost model does not know this family")
    ours = _Serving(config, replicas, speed)
    parts = [
        f"an estimated {rough(speed.instance)} tokens/s in all and {rough(speed.request)} for each of "
        f"{ours.chats} chats that average a quarter of the limit"
    ]
    compiled = ", after another export" if checkpoint.manifest or checkpoint.optimum else ""
    as_native = replace(options, neuron_engine="native")
    paged = _planned(as_native, checkpoint, target) if config.engine == "library" else None
    slotted = config.full_batch_tokens
    if (
        paged
        and max(paged.config.max_batch_total_tokens / slotted, paged.speed.instance / speed.instance)
        > _NOTABLE
    ):
        parts.append(
            f"--neuron-engine native would pool {paged.config.max_batch_total_tokens} tokens where the slots "
            f"hold {slotted}, and give {paged.rates}{compiled}"
        )
    best = max(
        _narrower(options, checkpoint, target, ours), key=lambda each: each.speed.instance, default=ours
    )
    if best.speed.instance > _NOTABLE * speed.instance:
        parts.append(
            f"smaller replicas would beat it: --replicas {best.replicas} --num-cores {best.config.num_cores} "
            f"would give {best.rates}{compiled}"
        )
    return ok("; ".join(parts))


def _narrower(options: Options, checkpoint: Checkpoint, target: Target, wide: _Serving) -> Iterator[_Serving]:
    """More replicas on the cores that there are, as far as the host's memory holds them."""
    most = most_replicas(checkpoint.spec, wide.config, target.memory)
    for cores in DEGREES[target.chip or "inf2"]:
        count = (target.cores or wide.replicas * wide.config.num_cores) // cores
        count = min(count, most or count)
        asked = replace(options, num_cores=cores, replicas=count)
        if (
            count > wide.replicas
            and cores < wide.config.num_cores
            and (found := _planned(asked, checkpoint, target))
        ):
            yield found


def _planned(options: Options, checkpoint: Checkpoint, target: Target) -> _Serving | None:
    """What these options would give, if they fit."""
    spec, engine = checkpoint.spec, choose_engine(options, checkpoint, target).engine
    try:
        config, _ = resolve_shape(options, checkpoint, "neuron", target, engine)
    except SetupError:
        return None
    if not (is_supported(spec, config) and has_headroom(spec, config)):
        return None
    replicas = count_replicas(options, spec, config, target)
    speed = estimate(spec, config, replicas)
    return _Serving(config, replicas, speed) if speed else None
