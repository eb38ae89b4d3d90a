"""Doctor's word on speed: what to expect of the plan, and what another engine or layout would gain."""

from dataclasses import replace

from launcher.plan.finding import Finding, ok, skip
from launcher.plan.hardware import DEGREES, Target
from launcher.plan.memory import has_headroom, most_replicas
from launcher.plan.shape import resolve_shape
from launcher.plan.speed import estimate, rough, usual_requests
from launcher.settings.options import Options
from shard.backends.profiles import is_supported
from shard.checkpoint.opening import Checkpoint
from shard.config import NeuronEngine, ShardConfig
from shard.types import SetupError

_NOTABLE = 1.2  # a smaller gain is within the model's error


def describe_speed(
    options: Options, checkpoint: Checkpoint, config: ShardConfig, target: Target, replicas: int
) -> Finding:
    spec = checkpoint.spec
    if (speed := estimate(spec, config, replicas)) is None:
        return skip("the cost model does not know this family")
    parts = [
        f"an estimated {rough(speed.instance)} tokens/s in all and {rough(speed.request)} for each of "
        f"{replicas * usual_requests(config)} chats that average a quarter of the limit"
    ]

    def planned(engine: NeuronEngine, cores: int) -> ShardConfig | None:
        try:
            other, _ = resolve_shape(replace(options, num_cores=cores), checkpoint, "neuron", target, engine)
        except SetupError:
            return None
        return other if is_supported(spec, other) and has_headroom(spec, other) else None

    native = planned("native", config.num_cores) if config.engine == "library" else None
    if native and (paged := estimate(spec, native, replicas)):
        parts.append(
            f"--neuron-engine native would pool {native.max_batch_total_tokens} tokens where the slots hold "
            f"{config.max_batch_size * config.max_total_tokens}, and give about {rough(paged.instance)} to "
            f"{replicas * usual_requests(native)} chats"
        )
    best, cores_in_all = _NOTABLE * speed.instance, replicas * config.num_cores
    narrower = []
    for cores in (each for each in DEGREES[target.chip or "inf2"] if each < config.num_cores):
        if other := planned(config.neuron_engine, cores):
            count = min(cores_in_all // cores, most_replicas(spec, other, target.memory) or cores_in_all)
            if count > replicas and (split := estimate(spec, other, count)) and split.instance > best:
                best = split.instance
                narrower = [
                    f"smaller replicas would beat it: --replicas {count} --num-cores {cores} would give "
                    f"about {rough(best)} in all and {rough(split.request)} for each"
                    + ", after another export"
                    * bool(checkpoint.manifest or checkpoint.optimum)
                ]
    return ok("; ".join(parts + narrower))
