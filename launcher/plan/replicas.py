"""How many shards serve side by side, each a whole copy of the model on cores of its own."""

from launcher.plan.finding import Finding, ok, warn
from launcher.plan.hardware import Target
from launcher.plan.memory import most_replicas
from launcher.settings.options import Options, origin_of
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import SetupError


def count_replicas(options: Options, spec: ModelSpec, config: ShardConfig, target: Target) -> int:
    """`auto` is as many as the cores and the host's memory hold, and 1 where there are no cores to count."""
    if options.replicas != "auto":
        return options.replicas
    if config.backend == "cpu" or target.cores is None:
        return 1
    by_cores = target.cores // config.num_cores
    return max(1, min(by_cores, most_replicas(spec, config, target.memory) or by_cores))


def refuse_replicas(options: Options) -> None:
    """For the commands that start a single shard."""
    if options.replicas != 1:
        origin = origin_of(options, "replicas")
        raise SetupError(
            f"{origin} is {options.replicas}, and this command starts a single shard",
            f"remove {origin}, or use `neuron-shard serve`, which starts replicas behind either HTTP side.",
        )


def describe_replicas(
    count: int, options: Options, config: ShardConfig, target: Target, cpus: int
) -> Finding:
    requests = count * config.max_batch_size
    summary = f"{count} (from {origin_of(options, 'replicas')}), for {requests} requests at once in all"
    if config.backend == "cpu" and count > cpus:
        return warn(f"{summary}; they share {cpus} CPU(s)", f"more than {cpus} add no speed.")
    if config.backend == "neuron" and (idle := (target.cores or 0) - count * config.num_cores) > 0:
        summary += f"; {idle} of the {target.cores} cores stay idle"
        if options.replicas == "auto" and idle >= config.num_cores:
            summary += ", since host memory holds no more replicas"
    return ok(summary)
