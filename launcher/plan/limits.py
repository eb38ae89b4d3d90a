"""Doctor's word on the limits that were chosen, and on those that were given to no effect."""

from collections.abc import Mapping
from dataclasses import replace

from launcher.plan.choices import LIMITS, POOL
from launcher.plan.finding import Finding, ok, warn
from launcher.settings.options import Options, origin_of
from shard.backends.profiles import is_supported
from shard.checkpoint.opening import Checkpoint
from shard.config import ShardConfig


def _describe_cache(config: ShardConfig) -> str:
    slots, length, pool = config.max_batch_size, config.max_total_tokens, config.max_batch_total_tokens
    if pool:
        return f"{slots} request(s) of up to {length} tokens in a pool of {pool}"
    return f"{slots} slot(s) of {length} tokens"


def describe_limits(
    config: ShardConfig, origins: Mapping[str, str], options: Options, checkpoint: Checkpoint
) -> Finding:
    summary = f"{_describe_cache(config)}, prompts up to {config.max_input_tokens}, {config.dtype}"
    summary += f", {config.quantize} weights" if config.quantize else ""
    if config.max_batch_total_tokens or not (unused := _unused_by_slots(config, origins, options)):
        return ok(summary)
    server = "transformers, which serves this model on the CPU," if config.backend == "cpu" else "this engine"
    verb, them = ("has", "it") if len(unused) == 1 else ("have", "them")
    fix = f"leave {them} unset"
    if config.engine == "library" and is_supported(checkpoint.spec, replace(config, neuron_engine="native")):
        fix += f", or {'export it again with' if checkpoint.manifest else 'use'} --neuron-engine native"
    return warn(
        f"{summary}; {' and '.join(unused)} {verb} no effect, since {server} has no pool: each slot reserves "
        f"its whole length, {config.full_batch_tokens} tokens in all",
        f"{fix}.",
    )


def _unused_by_slots(config: ShardConfig, origins: Mapping[str, str], options: Options) -> list[str]:
    reserved, origin = config.full_batch_tokens, origin_of(options, POOL)
    pool = options.max_batch_total_tokens or reserved
    has_sized_them = any(origins[name].startswith(origin) for name in LIMITS)
    unused = [f"{origin} ({pool})"] if pool < reserved or (pool > reserved and not has_sized_them) else []
    if options.block_size and config.backend == "cpu":  # on Neuron, the engine's check says so
        unused.append(origin_of(options, "block_size"))
    return unused


def describe_excess(options: Options, stored: int) -> Finding:
    """Of a pool beyond an artifact's. It is no refusal, as deployments often set slots times length."""
    return warn(
        f"the artifact's graphs hold {stored} tokens, so {origin_of(options, POOL)} "
        f"({options.max_batch_total_tokens}) has no effect",
        "leave it unset, or export the artifact again with it.",
    )
