"""From what the user asked, what an export fixes and what the model allows, to one ShardConfig."""

from dataclasses import fields, replace
from typing import Any, Literal

from launcher.plan.finding import Finding, ok, warn
from launcher.plan.hardware import DEGREES, Target, can_load
from launcher.plan.memory import has_headroom, roomier_cores
from launcher.plan.speed import best_batch, filled
from launcher.settings.options import CPU_CHUNK_TOKENS, NEURON_CHUNK_TOKENS, Options, origin_of
from launcher.settings.table import BY_NAME
from shard.artifact.manifest import MANIFEST
from shard.backends.pool import Pool, block_size
from shard.backends.profiles import is_supported, profile_of
from shard.checkpoint.architecture import stored_dtype
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.spec import ModelSpec
from shard.config import GRAPH_SETTINGS, BackendName, NeuronEngine, ShardConfig
from shard.system.processor import default_dtype
from shard.tasks import Scoring
from shard.types import SetupError

DEFAULT_BATCH_SIZE = 4
DEFAULT_TOTAL_TOKENS = 2048
_ROOM_TO_ANSWER = 1024  # beyond a prompt limit that was given alone
_ONE_CHIP = 2
# Their activations are known to stay below 65,504. Gemma's do not, whatever its weights were saved in.
_FIT_FLOAT16 = ("llama", "mistral", "mixtral", "gpt2", "opt", "bloom")

_LIMITS = ("max_batch_size", "max_input_tokens", "max_total_tokens")
_POOL = "max_batch_total_tokens"
_BUDGETS = (_POOL, "max_batch_prefill_tokens")
_DECIDED = {
    "model_id",
    "backend",
    "task",
    "lora_adapters",
    "lookahead",
    "prefill_chunk_tokens",
    *GRAPH_SETTINGS,
}
# The settings that reach the shard as they were given.
_PASSED_ON = [each.name for each in fields(ShardConfig) if each.name in BY_NAME and each.name not in _DECIDED]
_SHORTEST_WINDOW = 8


class _Choices:
    """The first value offered for a field stands."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}

    def offer(self, name: str, value: object, origin: str) -> None:
        if value is not None and name not in self.values:
            self.values[name], self.origins[name] = value, origin

    def quote(self, name: str) -> str:
        return f"{name} is {self.values[name]} (from {self.origins[name]})"


def resolve_shape(
    options: Options,
    checkpoint: Checkpoint,
    backend: BackendName,
    target: Target,
    engine: NeuronEngine,
) -> tuple[ShardConfig, dict[str, str]]:
    """The config, whose model_dir is still the checkpoint as it came, and where each value is from."""
    bare = ShardConfig(
        model_dir=str(checkpoint.source.folder),
        model_id=options.model_id or "",
        backend=backend,
        neuron_engine=engine,
        socket_path=options.socket_path,
        task=checkpoint.spec.task.name,
        **{name: options.asked(name) for name in _PASSED_ON if options.asked(name) is not None},
    )
    if scoring := checkpoint.spec.task.scoring:
        return _resolve_windows(options, checkpoint, bare, scoring)
    given, exported = _given(options, bare), _exported(checkpoint, bare)
    _choose_total(given, exported, checkpoint.spec, bare)
    _choose_input(given, exported)
    _check_pool(given)
    if any(
        given.values.get(name, value) != value for name, value in exported.values.items() if _is_fixed(name)
    ):
        exported.values.pop(_POOL, None)  # it filled the memory that the old settings left
    for name, value in exported.values.items():
        given.offer(name, value, exported.origins[name])
    _offer_defaults(given, checkpoint, options, backend)
    sizes_itself = bare.engine == "native" and not bare.emulate and checkpoint.spec.architecture
    has_batch_size = "max_batch_size" in given.values
    _choose_batch_size(given)

    origins = {name: origin for name, origin in given.origins.items() if name != "max_batch_prefill_tokens"}
    config = replace(bare, **{name: given.values[name] for name in origins})
    if not is_paged(checkpoint.spec, config):
        config = replace(config, max_batch_total_tokens=0)
        origins.pop(_POOL, None)
    elif not has_batch_size:
        config = replace(config, max_batch_size=max(config.max_batch_size, DEFAULT_BATCH_SIZE))
    if backend == "neuron" and "num_cores" not in origins:
        cores, origins["num_cores"] = _default_cores(checkpoint, config, target, options.replicas)
        config = replace(config, num_cores=cores)
    if sizes_itself:
        if not has_batch_size:
            origins["max_batch_size"] = "the cost model"
            config = replace(config, max_batch_size=best_batch(checkpoint.spec, config))
        origins.setdefault(_POOL, "the device memory that is left")
        config = filled(checkpoint.spec, config)
    if is_paged(checkpoint.spec, config):  # so that an artifact records them
        pool = config.max_batch_total_tokens or Pool.of(checkpoint.spec.outline, config).tokens
        config = replace(config, max_batch_total_tokens=pool, block_size=block_size(config))
    return config, {name: options.origins[name] for name in _PASSED_ON if name in options.origins} | origins


def is_paged(spec: ModelSpec, config: ShardConfig) -> bool:
    return profile_of(config).capabilities(spec, config).appends


def _is_fixed(name: str) -> bool:
    return not GRAPH_SETTINGS[name].is_bound


def _resolve_windows(
    options: Options, checkpoint: Checkpoint, bare: ShardConfig, scoring: Scoring
) -> tuple[ShardConfig, dict[str, str]]:
    """An encoder's batch is so many windows of one length."""
    chosen, longest = _Choices(), checkpoint.spec.outline.max_positions
    defaults = {
        "max_input_tokens": min(scoring.window_tokens, longest),
        "max_batch_size": scoring.batch_size,
        "dtype": "float32",
        "few_graphs": False,
    }
    for name, default in defaults.items():
        for each in (name, "max_total_tokens") if name == "max_input_tokens" else (name,):
            chosen.offer(name, options.asked(each), origin_of(options, each))
        if checkpoint.manifest and (bare.backend == "neuron" or name in _LIMITS):
            chosen.offer(name, checkpoint.manifest.graphs.setting(name), f"the artifact's {MANIFEST}")
        chosen.offer(name, default, "the default")
    length, origin = chosen.values["max_input_tokens"], chosen.origins["max_input_tokens"]
    if not _SHORTEST_WINDOW <= length <= longest:
        raise SetupError(
            f"A window is to have {length} tokens (from {origin}), and the model has {longest} positions",
            f"set it to a length from {_SHORTEST_WINDOW} to {longest}; longer contexts are split.",
        )
    chosen.offer("max_total_tokens", length, origin)
    return replace(bare, neuron_engine="native", prefix_caching=False, **chosen.values), chosen.origins


def describe_windows(config: ShardConfig, options: Options) -> Finding:
    length = config.max_input_tokens
    summary = f"batches of {config.max_batch_size} window(s) of {length} tokens, {config.dtype}"
    if options.max_total_tokens in (None, length):
        return ok(summary)
    total, window = (origin_of(options, name) for name in ("max_total_tokens", "max_input_tokens"))
    return warn(f"{summary}; {total} has no effect beside {window}")


def describe_limits(config: ShardConfig, options: Options) -> Finding:
    slots, length, pool = config.max_batch_size, config.max_total_tokens, config.max_batch_total_tokens
    summary = f"{slots} slot(s) of {length} tokens"
    if pool:
        summary = f"{slots} request(s) of up to {length} tokens in a pool of {pool}"
    summary += f", prompts up to {config.max_input_tokens}, {config.dtype}"
    summary += f", {config.quantize} weights" if config.quantize else ""
    unused = []
    if not pool and (budget := options.max_batch_total_tokens) and budget < slots * length:
        unused.append(f"{origin_of(options, _POOL)} ({budget})")
    if not pool and options.block_size and config.backend == "cpu":  # on Neuron, the engine's check says so
        unused.append(origin_of(options, "block_size"))
    if unused:
        return warn(
            f"{summary}; {' and '.join(unused)} has no effect, since each slot of this engine reserves its "
            f"whole length, {slots * length} tokens in all",
            "leave it unset.",
        )
    return ok(summary)


def _graph_settings(bare: ShardConfig) -> list[str]:
    """Those left to decide. The engine is chosen first, and the CPU takes only what it honours."""
    return [
        name
        for name, setting in GRAPH_SETTINGS.items()
        if name != "neuron_engine" and (bare.backend == "neuron" or "cpu" in setting.engines)
    ]


def _given(options: Options, bare: ShardConfig) -> _Choices:
    given = _Choices()
    if bare.engine != "library":
        given.offer("enable_prefill_logprobs", True, f"always on for {bare.engine}")
    for name in (*_graph_settings(bare), *_BUDGETS, "lookahead", "prefill_chunk_tokens"):
        given.offer(name, options.asked(name), origin_of(options, name))
    for name in (*_LIMITS, *_BUDGETS, "num_cores"):
        if given.values.get(name, 1) < 1:
            raise SetupError(given.quote(name), "make it 1 or more.")
    return given


def _exported(checkpoint: Checkpoint, bare: ShardConfig) -> _Choices:
    choices = _Choices()
    for name in _graph_settings(bare) if bare.backend == "neuron" else (*_LIMITS, _POOL):
        if checkpoint.manifest:
            choices.offer(name, checkpoint.manifest.graphs.setting(name), f"the artifact's {MANIFEST}")
        choices.offer(name, getattr(checkpoint.optimum, name, None), "the optimum-neuron export")
    return choices


def _choose_total(chosen: _Choices, exported: _Choices, spec: ModelSpec, bare: ShardConfig) -> None:
    name = "max_total_tokens"
    chosen.offer(name, exported.values.get(name), exported.origins.get(name, ""))
    wanted = (DEFAULT_TOTAL_TOKENS, "the default")
    if (prompt := chosen.values.get("max_input_tokens", 0)) + _ROOM_TO_ANSWER > DEFAULT_TOTAL_TOKENS:
        wanted = (prompt + _ROOM_TO_ANSWER, f"{chosen.origins['max_input_tokens']} + {_ROOM_TO_ANSWER}")
    longest = (spec.max_positions, profile_of(bare).capabilities(spec, bare).max_slot_length)
    bounds = [wanted, *((length, "the model's config.json") for length in longest if length)]
    if budget := chosen.values.get("max_batch_total_tokens"):
        slots = chosen.values.get("max_batch_size", 1)
        if is_paged(spec, bare) or (prompt and budget // slots <= prompt):  # it then bounds one request alone
            slots = 1
        bounds.append((max(1, budget // slots), f"{chosen.origins['max_batch_total_tokens']} / {slots}"))
    chosen.offer(name, *min(bounds, key=lambda bound: bound[0]))
    if chosen.values[name] < 2:
        raise SetupError(chosen.quote(name), "leave room for a prompt token and a generated one.")
    # A scaled RoPE reaches beyond the positions that config.json lists.
    if spec.max_positions and chosen.values[name] > spec.max_positions and not spec.rope_scaling:
        raise SetupError(
            f"{chosen.quote(name)}, and the model has {spec.max_positions} positions (from config.json)",
            f"set it to {spec.max_positions} or less.",
        )


def _choose_input(chosen: _Choices, exported: _Choices) -> None:
    name, total = "max_input_tokens", chosen.values["max_total_tokens"]
    bounds = [(exported.values[name], exported.origins[name])] if name in exported.values else []
    if bounds and total > exported.values["max_total_tokens"] == exported.values[name] + 1:
        bounds = []  # it only followed the old total
    bounds.append((total - 1, "max_total_tokens - 1"))
    if budget := chosen.values.get("max_batch_prefill_tokens"):
        bounds.append((budget, chosen.origins["max_batch_prefill_tokens"]))
    chosen.offer(name, *min(bounds, key=lambda bound: bound[0]))
    if chosen.values[name] >= total:
        raise SetupError(
            f"{chosen.quote(name)} and {chosen.quote('max_total_tokens')}",
            "the total counts the prompt and the answer, so make it the larger.",
        )
    if budget and budget < chosen.values[name]:
        raise SetupError(
            f"{chosen.quote(name)} and {chosen.quote('max_batch_prefill_tokens')}",
            "the longest prompt must fit in one prefill, so raise the latter or leave it unset.",
        )


def _check_pool(chosen: _Choices) -> None:
    total = chosen.values["max_total_tokens"]
    if total > chosen.values.get(_POOL, total):
        raise SetupError(
            f"{chosen.quote(_POOL)} and {chosen.quote('max_total_tokens')}",
            f"the longest request must fit, so raise the first to {total} or more, or leave it unset.",
        )


def _choose_batch_size(chosen: _Choices) -> None:
    if budget := chosen.values.get(_POOL):
        count = budget // chosen.values["max_total_tokens"]
        chosen.offer("max_batch_size", count, f"{chosen.origins[_POOL]} / max_total_tokens")
    chosen.offer("max_batch_size", DEFAULT_BATCH_SIZE, "the default")


def _offer_defaults(chosen: _Choices, checkpoint: Checkpoint, options: Options, backend: BackendName) -> None:
    if options.serves_http:
        chunk = NEURON_CHUNK_TOKENS if backend == "neuron" else CPU_CHUNK_TOKENS
        chosen.offer("prefill_chunk_tokens", chunk, f"the default for {backend}")
    chosen.offer("lookahead", backend == "neuron", f"the default for {backend}")
    if backend == "cpu":
        chosen.offer("dtype", default_dtype(), "the fastest on this CPU")
        return
    stored = stored_dtype(checkpoint.spec.raw)
    if stored == "bfloat16" or (stored == "float16" and checkpoint.spec.model_type in _FIT_FLOAT16):
        chosen.offer("dtype", stored, "the model's config.json")
    chosen.offer("dtype", "bfloat16", "the default for neuron")


def _default_cores(
    checkpoint: Checkpoint, config: ShardConfig, target: Target, replicas: int | Literal["auto"]
) -> tuple[int, str]:
    """A replica's share of the cores, or as many of them as the model can be spread over."""
    if target.cores is None:
        return (1, "the default for the emulator") if config.emulate else (_ONE_CHIP, "the default, one chip")
    chip, spec = target.chip or "inf2", checkpoint.spec
    share = target.cores
    if replicas == "auto":
        for cores in DEGREES[chip]:
            candidate = replace(config, num_cores=cores)
            if cores <= share and is_supported(spec, candidate) and has_headroom(spec, candidate):
                return cores, "the fewest that hold the model"
    elif replicas > 1:
        share, target = share // replicas, replace(target, name=f"a replica's share of {target.name}")
    for cores in range(min(share, spec.outline.num_heads), 1, -1):
        candidate = replace(config, num_cores=cores)
        if not (can_load(chip, cores) and is_supported(spec, candidate)):
            continue
        if cores not in DEGREES[chip] and (fewer := roomier_cores(spec, candidate, target)):
            return fewer, f"{target.name}, where {fewer} hold more tokens than {cores}"
        return cores, target.name
    return 1, target.name
