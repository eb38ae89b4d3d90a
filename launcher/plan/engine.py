"""Which back end serves, and on Neuron which engine, and why.

Once Neuron is chosen, no failure leads back to the CPU. The library engine's graphs have years on real
devices, so `auto` keeps it for whatever it can serve.
"""

from dataclasses import replace
from typing import NamedTuple

from launcher.plan import sdk
from launcher.plan.choices import POOL
from launcher.plan.finding import Finding, ok, warn
from launcher.plan.hardware import Target
from launcher.plan.host import Host
from launcher.plan.shape import resolve_shape
from launcher.settings.options import Options, origin_of
from launcher.settings.table import BY_NAME
from shard.artifact.manifest import MANIFEST
from shard.backends.profile import Features
from shard.backends.profiles import PROFILES, is_supported
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.spec import ModelSpec
from shard.config import GRAPH_SETTINGS, BackendName, NeuronEngine, ShardConfig
from shard.types import SetupError


class BackendChoice(NamedTuple):
    backend: BackendName
    origin: str
    finding: Finding


def choose_backend(
    options: Options, checkpoint: Checkpoint | None, host: Host, exporting: bool
) -> BackendChoice:
    demands = (
        (options.backend == "neuron", origin_of(options, "backend")),
        (options.emulate, origin_of(options, "emulate")),
        (exporting, "export"),
        (options.instance_type, origin_of(options, "instance_type")),
    )
    origin = next((name for applies, name in demands if applies), None)
    if options.backend == "cpu":
        if origin:
            raise SetupError(
                f"{origin_of(options, 'backend')} is cpu, and {origin} is for the Neuron back end",
                "leave one of them out.",
            )
        return _cpu(options, checkpoint, origin_of(options, "backend"))
    if not origin and checkpoint and checkpoint.manifest:
        origin = "the artifact"
    if not origin and not host.devices:
        return _cpu(options, checkpoint, "the lack of a Neuron device")
    origin = origin or f"/dev/{host.devices[0].name}"
    return BackendChoice("neuron", origin, ok(f"neuron (from {origin})"))


def _cpu(options: Options, checkpoint: Checkpoint | None, origin: str) -> BackendChoice:
    chosen = f"cpu (from {origin})"
    if options.quantize:
        raise SetupError(
            f"{origin_of(options, 'quantize')} is for the Neuron back end, and the back end is {chosen}",
            "leave it out, or rehearse it with --emulate.",
        )
    of_neuron = [name for name, setting in GRAPH_SETTINGS.items() if "cpu" not in setting.engines]
    unused = [name for name in of_neuron if options.asked(name) and name != "enable_prefill_logprobs"]
    unused += [name for name in ("shortlist", "check_answers") if options.asked(name) is False]
    unused += ["neuron_runtime"] * (options.asked("neuron_runtime") not in (None, "auto"))
    notes = [f"{origin_of(options, name)} has no meaning there" for name in unused]
    if options.enable_prefill_logprobs is False:
        notes.append(f"{origin_of(options, 'enable_prefill_logprobs')} cannot turn prompt logprobs off there")
    if checkpoint and (checkpoint.manifest or checkpoint.optimum):
        notes.append("the export supplies weights and limits, and its NEFFs are not used")
    return BackendChoice("cpu", origin, warn("; ".join([chosen, *notes])) if notes else ok(chosen))


class EngineChoice(NamedTuple):
    engine: NeuronEngine
    origin: str
    refusal: SetupError | None = None  # where `auto` found that neither engine serves the model


def choose_engine(options: Options, checkpoint: Checkpoint | None, target: Target) -> EngineChoice:
    if options.neuron_engine:
        return EngineChoice(options.neuron_engine, origin_of(options, "neuron_engine"))
    if checkpoint and checkpoint.manifest:
        return EngineChoice(checkpoint.manifest.graphs.neuron_engine, f"the artifact's {MANIFEST}")
    is_absent = sdk.lacks_library(options.emulate)
    slotted, by_library = _tried(options, checkpoint, target, "library")
    if by_library:
        reason = f"the library engine cannot serve this ({by_library.cause.rstrip('.')})"
    elif wishes := _native_wishes(options) + _pool_wish(options, checkpoint, slotted):
        reason = f"only it honours {' and '.join(wishes)}"
    elif is_absent:
        reason = "transformers-neuronx is not installed"
    else:
        return EngineChoice("library", "auto: it serves this model")
    _, by_native = _tried(options, checkpoint, target, "native")
    if not by_native:
        return EngineChoice("native", f"auto: {reason}")
    if not by_library:
        return EngineChoice("library", "auto: only it serves this model")
    return EngineChoice("native" if is_absent else "library", "auto", _both(by_library, by_native))


def describe_engine(choice: EngineChoice, options: Options, spec: ModelSpec, config: ShardConfig) -> Finding:
    """Which engine runs, what the other would add, and which of the given settings this one cannot honour."""
    chosen = f"{choice.engine} ({choice.origin})"
    if choice.engine == "native":
        if is_supported(spec, replace(config, neuron_engine="library")):
            chosen += "; the library engine (--neuron-engine library) would add graphs that devices have run"
        chosen += "; the native graphs have not been tried on a device, which `neuron-shard verify` does"
        if options.enable_prefill_logprobs is False:
            return warn(
                f"{chosen}; {origin_of(options, 'enable_prefill_logprobs')} cannot turn prompt logprobs off"
            )
        return ok(chosen)
    native = replace(config, neuron_engine="native", speculate=1)
    if is_supported(spec, native):
        ours, theirs = (
            _abilities(PROFILES[each.engine].capabilities(spec, each)) for each in (config, native)
        )
        added = ", ".join(ability for ability in theirs if ability not in ours)
        chosen += f"; the native engine (--neuron-engine native) would add {added}"
    notes = []
    if wishes := _native_wishes(options):
        notes.append(f"this engine cannot honour {' and '.join(wishes)}")
    if options.asked("shortlist") is False:
        notes.append(f"it has no shortlist head for {origin_of(options, 'shortlist')} to leave out")
    if notes:
        return warn("; ".join([chosen, *notes]))
    return ok(chosen)


def _abilities(features: Features) -> list[str]:
    named = {
        "a paged cache, prefix reuse, chunked prefill": features.appends,
        "speculation": features.max_drafts,
        "prompt logprobs": features.prompt_logits,
    }
    return [name for name, has in named.items() if has]


def _native_wishes(options: Options) -> list[str]:
    """The flags and variables that ask for something which the library engine lacks."""
    names = [
        name
        for name, setting in GRAPH_SETTINGS.items()
        if "library" not in setting.engines and options.asked(name) and name != POOL
    ]
    names += [name for name in ("lora_adapters", "prefill_chunk_tokens") if options.asked(name)]
    names += ["neuron_runtime"] * (options.asked("neuron_runtime") == "libnrt")
    # TGI's own variables are in maps that were written for GPUs, and do not move those to another engine.
    reuse_origin = options.origins.get("prefix_caching")
    if options.prefix_caching and reuse_origin not in (None, *BY_NAME["prefix_caching"].fallbacks):
        names.append("prefix_caching")
    return list(dict.fromkeys(origin_of(options, name) for name in names))


def _pool_wish(options: Options, checkpoint: Checkpoint | None, slotted: ShardConfig | None) -> list[str]:
    """A pool that is smaller than the library engine's slots, unless those are compiled already."""
    pool = options.max_batch_total_tokens
    if not (pool and checkpoint and slotted):
        return []
    if checkpoint.optimum and not checkpoint.optimum.obstacles(checkpoint.spec.model_type):
        return []
    return [origin_of(options, POOL)] if pool < slotted.full_batch_tokens else []


def _tried(
    options: Options, checkpoint: Checkpoint | None, target: Target, engine: NeuronEngine
) -> tuple[ShardConfig | None, SetupError | None]:
    """The engine's config, or why it cannot serve the model. Without a model, neither."""
    if checkpoint is None:
        return None, None
    try:
        config, _ = resolve_shape(options, checkpoint, "neuron", target, engine)
        PROFILES[engine].check(checkpoint.spec, config)
    except SetupError as error:
        return None, error
    return config, None


def _both(library: SetupError, native: SetupError) -> SetupError:
    if library.cause == native.cause:
        return library
    return SetupError(
        f"Neither Neuron engine serves this. Library: {library.cause.rstrip('.')}. Native: {native.cause}",
        f"for the library engine, {library.fix.rstrip('.')}; for the native one, {native.fix}",
    )
