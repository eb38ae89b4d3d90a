"""From what the user asked, what an export fixes and what the model allows, to one ShardConfig."""

from dataclasses import fields, replace
from typing import Literal

from launcher.plan import pool
from launcher.plan.choices import LIMITS, POOL, Choices
from launcher.plan.hardware import DEGREES, Target, can_load
from launcher.plan.lengths import choose_input, choose_total
from launcher.plan.memory import has_headroom, roomier_cores
from launcher.plan.windows import resolve_windows
from launcher.settings.options import CPU_CHUNK_TOKENS, NEURON_CHUNK_TOKENS, Options, origin_of
from launcher.settings.table import BY_NAME
from shard.artifact.manifest import MANIFEST
from shard.backends.profiles import is_supported
from shard.checkpoint.architecture import stored_dtype
from shard.checkpoint.opening import Checkpoint
from shard.config import GRAPH_SETTINGS, BackendName, NeuronEngine, ShardConfig
from shard.system.processor import default_dtype
from shard.types import SetupError

_NEARLY_THE_POOL = 0.9  # a larger one is not worth a number of cores that AWS does not list
_ONE_CHIP = 2
# Their activations are known to stay below 65,504. Gemma's do not, whatever its weights were saved in.
_FIT_FLOAT16 = ("llama", "mistral", "mixtral", "gpt2", "opt", "bloom")

_PREFILL_BUDGET = "max_batch_prefill_tokens"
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


def resolve_shape(
    options: Options,
    checkpoint: Checkpoint,
    backend: BackendName,
    target: Target,
    engine: NeuronEngine,
) -> tuple[ShardConfig, dict[str, str]]:
    """The config, whose model_dir is still the checkpoint as it came, and where each value is from."""
    spec = checkpoint.spec
    bare = ShardConfig(
        model_dir=str(checkpoint.source.folder),
        model_id=options.model_id or "",
        backend=backend,
        neuron_engine=engine,
        socket_path=options.socket_path,
        task=spec.task.name,
        **{name: options.asked(name) for name in _PASSED_ON if options.asked(name) is not None},
    )
    if spec.task.scoring:
        return resolve_windows(options, checkpoint, bare, spec.task.scoring)

    chosen, exported = _given(options, bare), _exported(checkpoint, bare)
    choose_total(chosen, exported, spec, bare)
    choose_input(chosen, exported)
    chosen.withdraw(_PREFILL_BUDGET)  # the rest of its job is the HTTP side's
    if not _keeps_pool(chosen, exported, bare):
        exported.withdraw(POOL)
    for name, value in exported.values.items():
        chosen.offer(name, value, exported.origins[name])
    _offer_defaults(chosen, checkpoint, options, backend)
    pool.choose_before_cores(chosen, spec, bare)
    if backend == "neuron" and "num_cores" not in chosen.values:
        cores = _default_cores(checkpoint, chosen.applied_to(bare), target, options.replicas)
        chosen.offer("num_cores", *cores)
    pool.choose_after_cores(chosen, spec, bare)

    passed_on = {name: options.origins[name] for name in _PASSED_ON if name in options.origins}
    return chosen.applied_to(bare), passed_on | chosen.origins


def _graph_settings(bare: ShardConfig) -> list[str]:
    """Those left to decide. The engine is chosen first, and the CPU takes only what it honours."""
    return [
        name
        for name, setting in GRAPH_SETTINGS.items()
        if name != "neuron_engine" and (bare.backend == "neuron" or "cpu" in setting.engines)
    ]


def _given(options: Options, bare: ShardConfig) -> Choices:
    given = Choices()
    if bare.engine != "library":
        given.offer("enable_prefill_logprobs", True, f"always on for {bare.engine}")
    for name in (*_graph_settings(bare), _PREFILL_BUDGET, "lookahead", "prefill_chunk_tokens"):
        given.offer(name, options.asked(name), origin_of(options, name))
    for name in (*LIMITS, POOL, _PREFILL_BUDGET, "num_cores"):
        if given.values.get(name, 1) < 1:
            raise SetupError(given.quote(name), "make it 1 or more.")
    return given


def _exported(checkpoint: Checkpoint, bare: ShardConfig) -> Choices:
    choices = Choices()
    for name in _graph_settings(bare) if bare.backend == "neuron" else (*LIMITS, POOL):
        if checkpoint.manifest:
            choices.offer(name, checkpoint.manifest.graphs.setting(name), f"the artifact's {MANIFEST}")
        choices.offer(name, getattr(checkpoint.optimum, name, None), "the optimum-neuron export")
    return choices


def _keeps_pool(chosen: Choices, exported: Choices, bare: ShardConfig) -> bool:
    """An artifact's pool filled the memory that its other settings left, so it holds only beside those."""
    if POOL not in exported.values:
        return False
    if bare.backend == "cpu":  # where a device's worth of finished requests would pile up
        slots, length = (
            chosen.values.get(name, exported.values[name]) for name in ("max_batch_size", "max_total_tokens")
        )
        return length <= exported.values[POOL] < slots * length
    for name in chosen.values.keys() & GRAPH_SETTINGS.keys() - {POOL, "max_input_tokens"}:
        setting = GRAPH_SETTINGS[name]
        wanted, stored = chosen.values[name], exported.values.get(name, setting.default)
        if wanted > stored if setting.is_bound else wanted != stored:
            return False
    return True


def _offer_defaults(chosen: Choices, checkpoint: Checkpoint, options: Options, backend: BackendName) -> None:
    if options.serves_http:
        chunk = NEURON_CHUNK_TOKENS if backend == "neuron" else CPU_CHUNK_TOKENS
        chosen.offer("prefill_chunk_tokens", chunk, f"the default for {backend}")
    chosen.offer("lookahead", backend == "neuron", f"the default for {backend}")
    if backend == "cpu":
        if checkpoint.spec.is_quantised:  # in float32, its weights would take twice the memory and time
            chosen.offer("dtype", "bfloat16", "the default for a quantised checkpoint")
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
    share, enough = target.cores, _NEARLY_THE_POOL if config.engine == "native" else 1
    if replicas == "auto":
        for cores in DEGREES[chip]:
            candidate = replace(config, num_cores=cores)
            if cores <= share and is_supported(spec, candidate) and has_headroom(spec, pool.least(candidate)):
                return cores, "the fewest that hold the model"
    elif replicas > 1:
        share, target = share // replicas, replace(target, name=f"a replica's share of {target.name}")
    for cores in range(min(share, spec.outline.num_heads), 1, -1):
        candidate = replace(config, num_cores=cores)
        if not (can_load(chip, cores) and is_supported(spec, candidate)):
            continue
        if cores not in DEGREES[chip] and (fewer := roomier_cores(spec, candidate, target, enough)):
            return fewer, f"{target.name}, where {cores} would add little or no room to {fewer}"
        return cores, target.name
    return 1, target.name
