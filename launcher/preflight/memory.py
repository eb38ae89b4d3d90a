"""Memory needs, from a config alone. They are lower bounds: the runtime and the graphs take more."""

from dataclasses import replace

from launcher.plan.shape import is_supported
from launcher.preflight.finding import GIB, Finding, ok, size, skip, warn
from launcher.preflight.hardware import Target
from launcher.preflight.host import Host, Memory
from launcher.preflight.instances import CORE_MEMORY, DEGREES, instances_with
from shard.backends.neuron.library.support import kv_heads_per_core
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import anatomy, parameter_count
from shard.config import DTYPE_BYTES, ShardConfig
from shard.types import SetupError

_TIGHT = 0.8  # of device memory; a model with half of it in tensors has failed on an old runtime
_PROCESS = GIB // 2  # Python with torch imported


def weight_bytes(spec: ModelSpec, config: ShardConfig) -> int:
    return parameter_count(spec) * DTYPE_BYTES[config.dtype]


def _slot_bytes(spec: ModelSpec, config: ShardConfig, kv_heads: int) -> int:
    per_token = 2 * spec.num_layers * kv_heads * spec.head_dim * DTYPE_BYTES[config.dtype]
    return per_token * config.max_total_tokens


def _on_device(spec: ModelSpec, config: ShardConfig, cores: int) -> tuple[int, int]:
    """Bytes of weights, and of one slot's cache, over all cores."""
    known = anatomy(spec)
    # The embedding stays on the host, and the head is there even when it is tied to it.
    parameters = known.body_size if known else parameter_count(spec)
    weights = parameters * (1 if config.quantize else DTYPE_BYTES[config.dtype])
    return weights, _slot_bytes(spec, config, kv_heads_per_core(spec, cores) * cores)


def check_device_memory(spec: ModelSpec, config: ShardConfig, target: Target) -> Finding:
    weights, slot = _on_device(spec, config, config.num_cores)
    capacity, needed = config.num_cores * CORE_MEMORY, weights + slot * config.max_batch_size
    largest = max(0, (capacity - weights) // slot)
    sums = (
        f"weights {size(weights)} + KV cache {size(needed - weights)} ({config.max_batch_size} x "
        f"{config.max_total_tokens} tokens) = {size(needed)}, and {config.num_cores} "
        f"core(s) have {size(capacity)}"
    )
    if needed > capacity:
        limit = (
            f"the largest batch size that would fit is {largest}" if largest else "no batch size would fit"
        )
        raise SetupError(
            f"The model does not fit in device memory: {sums}; {limit}",
            _ways_to_fit(spec, config, target, largest),
        )
    if needed > _TIGHT * capacity:
        return warn(
            f"{sums}; that leaves little for the runtime, which this sum leaves out",
            "if allocation fails, lower --max-batch-size or --max-total-tokens, or use more cores.",
        )
    return ok(f"{sums}; the largest batch size that would fit is {largest}")


def _ways_to_fit(spec: ModelSpec, config: ShardConfig, target: Target, largest: int) -> str:
    ways = [f"set --max-batch-size to {largest} or less"] if largest else []
    if _on_device(spec, config, config.num_cores)[0] < config.num_cores * CORE_MEMORY:
        ways.append("lower --max-total-tokens")
    if config.dtype == "float32":
        ways.append("use --dtype bfloat16")
    if not config.quantize and is_supported(spec, replace(config, quantize="int8")):
        ways.append("use --quantize int8")
    for cores in DEGREES[target.chip or "inf2"]:
        weights, slot = _on_device(spec, config, cores)
        fits = weights + slot * config.max_batch_size <= _TIGHT * cores * CORE_MEMORY
        if fits and is_supported(spec, replace(config, num_cores=cores)):
            ways.append(f"use --num-cores {cores} ({instances_with(cores)})")
            break
    return f"{', or '.join(ways) or 'choose a smaller model'}."


def check_host_memory(spec: ModelSpec, config: ShardConfig, memory: Memory | None, compiles: bool) -> Finding:
    weights = weight_bytes(spec, config)
    if memory is None or weights == 0:
        return skip("the model's size is unknown" if memory else "there is no /proc/meminfo")
    has = f"{memory.holder} has {size(memory.available)} free of {size(memory.total)}"
    if config.backend == "cpu" or config.emulate:
        cache = _slot_bytes(spec, config, spec.num_kv_heads) * config.max_batch_size
        sums = f"weights {size(weights)} + KV cache up to {size(cache)}, and {has}"
        fix = "use more memory, a smaller model, a 16-bit --dtype, or a smaller --max-batch-size."
        if weights > memory.total:
            raise SetupError(f"The model does not fit in host memory: {sums}", fix)
        return warn(sums, fix) if weights + cache + _PROCESS > memory.available else ok(sums)
    if not compiles:
        sums = f"{size(weights)} of weights pass through the host a layer at a time, and {has}"
        return (
            warn(sums, "if the shard is killed, use more memory.") if weights > memory.available else ok(sums)
        )
    needed = weights + _worker_bytes(spec, config)
    sums = f"compiling holds {size(weights)} of weights, about {size(needed)} with one compiler, and {has}"
    fix = "run `neuron-shard export` on a host with more memory (it needs no device), and serve the result."
    if weights > memory.total + memory.swap:
        raise SetupError(f"There is too little host memory to compile: {sums}", fix)
    return warn(sums, fix) if needed > memory.available else ok(sums)


def _worker_bytes(spec: ModelSpec, config: ShardConfig) -> int:
    """A guess, as AWS publishes no figure: compilers have been killed in groups on hosts of 32 GiB."""
    return _PROCESS if config.emulate else 2 * GIB + weight_bytes(spec, config) // 2


def compile_workers(spec: ModelSpec, config: ShardConfig, host: Host) -> int:
    """How many compilers can run side by side."""
    if host.memory is None:
        return 1
    room = host.memory.available - weight_bytes(spec, config)
    return max(1, min(host.cpus, room // _worker_bytes(spec, config)))
