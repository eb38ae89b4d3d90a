"""Whether a model fits in memory, by its engine's figures and what is known of the runtime."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from launcher.plan.finding import Finding, ok, skip, warn
from launcher.plan.hardware import DEGREES, Target
from launcher.plan.host import Memory
from shard.backends.pool import Pool, block_size
from shard.backends.profile import MemoryNeeds
from shard.backends.profiles import PROFILES, is_supported, profile_of
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import mlp_width, parameter_count
from shard.config import DTYPE_BYTES, ShardConfig
from shard.model.architecture import Architecture
from shard.system.files import GIB, size
from shard.system.neuron_device import CORE_MEMORY, GRAPH_SHARE, MICROCODE, SCRATCH_PAGE
from shard.tasks import CALL_TOKENS
from shard.types import SetupError

MOST_POOL_TOKENS = 1 << 24

_TIGHT = 0.9  # of device memory, since the figure for a graph is a guess
_LOADING_MARGIN = 1.5  # transformers also holds stored tensors while it converts them
_PROCESS = GIB // 2  # Python with torch imported
_UNKNOWN = "the model's size is unknown"


def weight_bytes(spec: ModelSpec, config: ShardConfig) -> int:
    """Of the whole model in the config's dtype, or 0 where that is unknown."""
    needs = PROFILES["cpu"].memory(spec, config)
    return needs.weights if needs else 0


def has_headroom(spec: ModelSpec, config: ShardConfig) -> bool:
    needs = profile_of(config).memory(spec, config)
    room = _TIGHT * config.num_cores * CORE_MEMORY
    return needs is not None and sum(_on_device(needs, config)) <= room


class _DeviceBytes(NamedTuple):
    """Summed over all cores."""

    weights: int
    cache: int
    graphs: int
    runtime: int  # its microcode, and the scratchpad for the logits and attention scores of the largest call


def _on_device(needs: MemoryNeeds, config: ShardConfig) -> _DeviceBytes:
    cores, pages = config.num_cores, max(1, -(-needs.scratch // (config.num_cores * SCRATCH_PAGE)))
    graphs = int(needs.trunks * GRAPH_SHARE * needs.weights)
    runtime = cores * (MICROCODE + pages * SCRATCH_PAGE)
    return _DeviceBytes(needs.weights, needs.cache, graphs, runtime)


def largest_batch(spec: ModelSpec, config: ShardConfig) -> int:
    """The most slots that leave the runtime its headroom."""
    sizes = range(1, _most_slots(spec, config) + 1)
    return bisect(
        sizes, False, key=lambda slots: not has_headroom(spec, replace(config, max_batch_size=slots))
    )


def largest_pool(spec: ModelSpec, config: ShardConfig) -> int:
    """The most tokens, in whole blocks, that leave the native engine headroom. 0 if not one request's do."""
    if spec.architecture is None:
        return 0
    return _largest_pool(spec.architecture, replace(config, max_batch_total_tokens=0))


@lru_cache(256)
def _largest_pool(model: Architecture, config: ShardConfig) -> int:
    """A plan asks for the same one several times, and --recommend again for each instance."""
    spec, step = ModelSpec({}, model), block_size(config)
    sizes = range(-(-config.max_total_tokens // step) * step, MOST_POOL_TOKENS + 1, step)

    def is_too_large(tokens: int) -> bool:
        return not has_headroom(spec, replace(config, max_batch_total_tokens=tokens))

    if not sizes or is_too_large(sizes[0]):
        return 0
    return sizes[bisect(sizes, False, lo=1, key=is_too_large) - 1]


def most_full_requests(spec: ModelSpec, config: ShardConfig) -> int:
    """Of the longest kind, that the device has room for."""
    if config.engine == "native":
        return largest_pool(spec, config) // config.max_total_tokens
    return largest_batch(spec, config)


def roomier_cores(spec: ModelSpec, config: ShardConfig, target: Target, share: float = 1) -> int | None:
    """A smaller core count that AWS lists, and that holds over `share` of the tokens with fewer copies."""
    counts = [count for count in DEGREES[target.chip or "inf2"] if count < config.num_cores]
    fewer = replace(config, num_cores=max(counts, default=config.num_cores))
    if not is_supported(spec, fewer):
        return None
    is_roomier = most_full_requests(spec, fewer) > share * most_full_requests(spec, config)
    return fewer.num_cores if is_roomier else None


def _most_slots(spec: ModelSpec, config: ShardConfig) -> int:
    needs = profile_of(config).memory(spec, replace(config, max_batch_size=1))
    room = config.num_cores * (CORE_MEMORY - MICROCODE)
    return max(0, (room - needs.weights) // max(1, needs.cache)) if needs else 0


def check_device_memory(
    spec: ModelSpec,
    config: ShardConfig,
    target: Target,
    advice: Callable[[], str],
) -> Finding:
    needs = profile_of(config).memory(spec, config)
    if needs is None:
        return skip(_UNKNOWN)
    capacity, held = config.num_cores * CORE_MEMORY, _on_device(needs, config)
    tokens = config.max_batch_total_tokens or f"{config.max_batch_size} x {config.max_total_tokens}"
    cache = f"KV cache {size(held.cache - needs.states)} ({tokens} tokens)"
    if needs.states:
        cache += f" + recurrent states {size(needs.states)} ({Pool.of(spec.outline, config).states} of them)"
    sums = (
        f"weights {size(held.weights)} + {cache} + {needs.trunks} "
        f"graphs {size(held.graphs)} + runtime and scratchpad {size(held.runtime)} = {size(sum(held))}, and "
        f"{config.num_cores} core(s) have {size(capacity)}; {_batch_limits(spec, config)}"
    )
    if cores := roomier_cores(spec, config, target):
        sums += f"; on {cores} cores, {_batch_limits(spec, replace(config, num_cores=cores))}"
    # The graphs and the scratchpad are estimates, and so no ground for a refusal.
    if held.weights + held.cache + config.num_cores * MICROCODE > capacity:
        raise SetupError(f"The model does not fit in device memory: {sums}", advice())
    if has_headroom(spec, config):
        return ok(sums)
    fix = advice()
    if sum(held) <= capacity:
        return warn(f"{sums}; that leaves little room for an error in the graphs' figure", fix)
    if config.engine == "native" and sum(held) - held.graphs <= capacity:
        return warn(f"{sums}; it is likely to serve without some graphs, or to fail when it is loaded", fix)
    return warn(f"{sums}; it is likely to fail when it is compiled or loaded", fix)


def reference_shortfall(spec: ModelSpec, memory: Memory | None) -> str | None:
    """Why the host cannot compute the reference, if it cannot. One that streams needs little."""
    needed = _LOADING_MARGIN * parameter_count(spec) * DTYPE_BYTES["float32"]
    if spec.streamed_architecture or memory is None or needed <= memory.available:
        return None
    return (
        f"The reference for this {spec.model_type} model is transformers in float32, which needs about "
        f"{size(needed)}, and {size(memory.available)} is available"
    )


def check_encoder_memory(spec: ModelSpec, config: ShardConfig, target: Target, replicas: int) -> Finding:
    weights, length, is_on_host = weight_bytes(spec, config), config.max_input_tokens, _is_on_host(config)
    tokens = config.max_batch_size * length
    tokens = min(tokens, max(CALL_TOKENS, length)) if spec.task.pools else tokens
    scores = 0 if config.backend == "cpu" else spec.outline.num_heads * length  # a graph holds them all
    scratch = tokens * (mlp_width(spec) + scores) * DTYPE_BYTES["float32"]
    if not is_on_host:
        room, holder = CORE_MEMORY, "a NeuronCore"
        weights -= spec.outline.vocab_size * spec.outline.hidden_size * DTYPE_BYTES[config.dtype]
    elif target.memory:
        room, holder = target.memory.available, target.memory.holder
    else:
        return skip("there is no /proc/meminfo")
    copies = replicas if is_on_host else 1
    each = f" for each of {copies} replicas" * (copies > 1)
    sums = f"weights {size(weights)} + a batch {size(scratch)}{each}, and {holder} has {size(room)}"
    smaller = "pass --dtype bfloat16" if config.dtype == "float32" else "choose a smaller model"
    if not is_on_host and weights > room:
        raise SetupError(f"The model needs {sums}", f"{smaller}, since {spec.task.title} uses one core.")
    if copies * (weights + scratch) <= room:
        return ok(sums)
    return warn(sums, f"lower --max-input-tokens or --max-batch-size, or {smaller}.")


def _batch_limits(spec: ModelSpec, config: ShardConfig) -> str:
    if config.engine == "native":
        pool = largest_pool(spec, config)
        return f"the largest pool that would fit has {pool} tokens" if pool else "no pool leaves headroom"
    largest, most = largest_batch(spec, config), _most_slots(spec, config)
    if not most:
        return "no batch size would fit"
    limit = (
        f"the largest batch size that would fit is {largest}" if largest else "no batch size leaves headroom"
    )
    return f"{limit} (weights and cache alone are full at {most})"


class _HostBytes(NamedTuple):
    """What one replica takes of the host's memory."""

    serving: int
    loading: int


def _is_on_host(config: ShardConfig) -> bool:
    return config.backend == "cpu" or config.emulate


def _host_needs(spec: ModelSpec, config: ShardConfig) -> MemoryNeeds | None:
    return (PROFILES["cpu"] if _is_on_host(config) else profile_of(config)).memory(spec, config)


def _host_bytes(spec: ModelSpec, config: ShardConfig, needs: MemoryNeeds) -> _HostBytes:
    if _is_on_host(config):  # a conversion holds the weights both as stored and as served
        serving = _PROCESS + needs.weights + needs.cache
        return _HostBytes(serving, serving + needs.weights)
    model, table = spec.outline, spec.outline.embedding.by_layer
    embedding = model.vocab_size * model.hidden_size * DTYPE_BYTES["float32"]
    embedding += model.vocab_size * model.num_layers * table.width * DTYPE_BYTES[config.dtype] if table else 0
    serving = _PROCESS + embedding
    return _HostBytes(serving, max(serving, _PROCESS + needs.host))


def most_replicas(spec: ModelSpec, config: ShardConfig, memory: Memory | None) -> int | None:
    """How many the host's memory holds while the last of them loads. None where that is unknown."""
    if memory is None or (needs := _host_needs(spec, config)) is None:
        return None
    each = _host_bytes(spec, config, needs)
    return 1 + max(0, memory.available - each.loading) // each.serving


def must_load_in_turn(spec: ModelSpec, config: ShardConfig, memory: Memory | None, replicas: int) -> bool:
    """Also where the sizes are unknown, since waiting costs less than being killed."""
    if memory is None or (needs := _host_needs(spec, config)) is None:
        return replicas > 1
    return replicas > 1 and replicas * _host_bytes(spec, config, needs).loading > memory.available


def check_host_memory(
    spec: ModelSpec, config: ShardConfig, memory: Memory | None, compiles: bool, replicas: int = 1
) -> Finding:
    alone, needs = _check_one_replica(spec, config, memory, compiles), _host_needs(spec, config)
    if replicas == 1 or memory is None or needs is None:
        return alone
    serving, most = _host_bytes(spec, config, needs).serving, most_replicas(spec, config, memory) or 1
    sums = f"{alone.detail}; {replicas} replicas keep up to {size(replicas * serving)} in all"
    fix = f"set --replicas to {most}, or use more memory."
    # A KV cache on the host takes memory only as it fills.
    if replicas * (_PROCESS + needs.weights if _is_on_host(config) else serving) > memory.total:
        raise SetupError(f"The replicas do not fit in host memory: {sums}", fix)
    if must_load_in_turn(spec, config, memory, replicas):
        sums += ", and load one at a time"
    return warn(sums, alone.fix or fix) if replicas > most else replace(alone, detail=sums)


def _check_one_replica(
    spec: ModelSpec, config: ShardConfig, memory: Memory | None, compiles: bool
) -> Finding:
    needs = _host_needs(spec, config)
    if memory is None or needs is None:
        return skip(_UNKNOWN if memory else "there is no /proc/meminfo")
    has = f"{memory.holder} has {size(memory.available)} free of {size(memory.total)}"
    if _is_on_host(config):
        sums = f"weights {size(needs.weights)} + KV cache up to {size(needs.cache)}, and {has}"
        if needs.weights > memory.total:
            halves = config.dtype == "float32" and needs.weights // 2 <= memory.total
            fix = f"use more memory{', --dtype bfloat16,' if halves else ''} or a smaller model."
            raise SetupError(f"The model does not fit in host memory: {sums}", fix)
        full = config.full_batch_tokens
        if config.max_batch_total_tokens > 2 * full and needs.weights + needs.cache > memory.total:
            raise SetupError(  # since finished requests fill it in time, however short they are
                f"The pool does not fit in host memory: {sums}",
                f"lower --max-batch-total-tokens; with {full}, every request has room for its whole length.",
            )
        flag = "--max-batch-total-tokens" if config.max_batch_total_tokens else "--max-batch-size"
        fix = f"if the shard is killed, use more memory, a smaller model or a smaller {flag}."
        return warn(sums, fix) if needs.weights + needs.cache + _PROCESS > memory.available else ok(sums)
    if not compiles:
        sums = f"loading holds up to {size(needs.host)} of weights on the host, and {has}"
        return (
            warn(sums, "if the shard is killed, use more memory.")
            if needs.host > memory.available
            else ok(sums)
        )
    needed = needs.compiling + worker_bytes(spec, config)
    held = f"{size(needs.compiling)} of weights" if needs.compiling else "no weights"
    sums = f"compiling holds {held}, about {size(needed)} with one compiler, and {has}"
    fix = "run `neuron-shard export` on a host with more memory (it needs no device), and serve the result."
    if needs.compiling > memory.total + memory.swap:
        raise SetupError(f"There is too little host memory to compile: {sums}", fix)
    return warn(sums, fix) if max(needed, needs.host) > memory.available else ok(sums)


def worker_bytes(spec: ModelSpec, config: ShardConfig) -> int:
    """A guess, as AWS publishes no figure: compilers have been killed in groups on hosts of 32 GiB."""
    return _PROCESS if config.emulate else 2 * GIB + weight_bytes(spec, config) // 2
