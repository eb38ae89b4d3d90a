"""The room for adapters: what those of the start need, and what --adapter-root keeps for later ones."""

import os
from dataclasses import replace

from launcher.plan.adapters import FoundAdapter, require_family, unserved_family
from launcher.plan.finding import Finding, ok, warn
from launcher.settings.options import Options, origin_of
from shard.backends.cpu.profile import adapter_room_bytes
from shard.backends.profiles import profile_of
from shard.checkpoint.opening import Checkpoint
from shard.config import MAX_LORAS, BackendName, ShardConfig
from shard.lora.settings import MERGE_INSTEAD
from shard.system.files import size
from shard.types import SetupError

SPARE_ADAPTERS, SPARE_RANK = 4, 32  # of --adapter-root alone


def check_root(options: Options, is_served_here: bool) -> None:
    root, given = options.adapter_root, origin_of(options, "adapter_root")
    if root is None:
        if options.adapter_record:
            raise SetupError(
                f"{origin_of(options, 'adapter_record')} has nothing to record without {given}",
                f"name the folder that adapters may come from with {given}, or leave both out.",
            )
    elif options.tgi_router:
        raise SetupError(
            f"{given} needs the built-in front, as TGI's router has no routes for loading adapters",
            "use `neuron-shard serve --router builtin`, or leave it out and list them in --lora-adapters.",
        )
    elif is_served_here and options.serves_http and not os.path.isdir(root):
        raise SetupError(
            f"{given} is {root}, and there is no such folder",
            "create it, and in a container check that it is mounted.",
        )


def with_room(
    options: Options,
    adapters: list[FoundAdapter],
    checkpoint: Checkpoint,
    backend: BackendName,
    exporting: bool,
) -> Options:
    """The options, with the room that the adapters need unless a setting or an artifact has decided it."""
    root, manifest = options.adapter_root, checkpoint.manifest
    is_compiled = backend == "neuron" and manifest and not exporting
    if is_compiled or not (root or (adapters and backend == "neuron")):
        return options
    stored, needs = manifest.graphs.settings if manifest else {}, _needs(adapters)
    if root and not stored.get("max_loras"):
        count, rank = needs.values()
        needs = {"max_loras": min(count + SPARE_ADAPTERS, MAX_LORAS), "max_lora_rank": max(rank, SPARE_RANK)}
    needed = {name: count for name, count in needs.items() if count > stored.get(name, 0)}
    if backend == "cpu":  # which takes nothing but its limits from an artifact by itself
        needed = {name: needed.get(name) or stored[name] for name in needs}
    origins = dict.fromkeys(needed, origin_of(options, "adapter_root" if root else "lora_adapters"))
    origins |= {name: origin_of(options, name) for name in needed if name in options.given}
    return replace(options, given={**needed, **options.given}, origins={**origins, **options.origins})


def wants_room(adapters: list[FoundAdapter], config: ShardConfig) -> bool:
    return bool(adapters or config.adapter_root or config.max_loras or config.max_lora_rank)


def check_room(
    adapters: list[FoundAdapter], options: Options, checkpoint: Checkpoint, config: ShardConfig
) -> Finding:
    """Whether the engine applies adapters, and whether its room holds these."""
    asking = ("lora_adapters", "adapter_root", "max_loras", "max_lora_rank")
    given = origin_of(options, next(name for name in asking if getattr(config, name)))
    if config.engine == "cpu" and not (adapters or config.adapter_root):
        return warn(f"{given} has no use on the CPU without --adapter-root or --lora-adapters")
    require_family(checkpoint, given)
    if config.engine == "library":
        step = "export the model again with" if checkpoint.manifest else "use"
        raise SetupError(
            f"{given} needs the native engine, and the library engine was chosen",
            f"{step} --neuron-engine native and {given}. For a single adapter, {MERGE_INSTEAD}",
        )
    if not profile_of(config).capabilities(checkpoint.spec, config).appends:
        raise unserved_family(checkpoint, given)
    is_fitted = config.engine == "cpu" and not config.adapter_root  # to its adapters, unless a limit is given
    for name, needed in _needs(adapters).items():
        if needed > (room := getattr(config, name)) and not (is_fitted and name not in options.given):
            raise _too_little_room(name, needed, room, adapters, options)
    if is_fitted:
        return _describe(adapters, "")
    if not (config.max_loras and config.max_lora_rank):
        raise _no_room(options, checkpoint, config)
    room = f"room for {config.max_loras} of rank {config.max_lora_rank}"
    if config.engine == "cpu":
        room = f"there is {room}, which takes up to {size(adapter_room_bytes(checkpoint.spec, config))}"
    else:
        room = f"the graphs have {room}"
    return _describe(
        adapters, room + (f", for those in {config.adapter_root}" if config.adapter_root else "")
    )


def _no_room(options: Options, checkpoint: Checkpoint, config: ShardConfig) -> SetupError:
    cause = f"max_loras is {config.max_loras} and max_lora_rank is {config.max_lora_rank}, which leaves room "
    if not config.adapter_root:
        return SetupError(f"{cause}for no adapter", "give both --max-loras and --max-lora-rank, or neither.")
    fix = "make both 1 or more, or leave them unset."
    if checkpoint.manifest and config.backend == "neuron":
        fix = "make a new artifact with `neuron-shard export THIS_ARTIFACT` and --adapter-root."
    return SetupError(f"{cause}for no adapter of {origin_of(options, 'adapter_root')}", fix)


def _needs(adapters: list[FoundAdapter]) -> dict[str, int]:
    return {"max_loras": len(adapters), "max_lora_rank": max((each.rank for each in adapters), default=0)}


def _too_little_room(
    name: str, needed: int, room: int, adapters: list[FoundAdapter], options: Options
) -> SetupError:
    largest = max(adapters, key=lambda each: each.rank).choice.name
    need = f"The adapter {largest!r} has rank {needed}"
    if name == "max_loras":
        need = f"{origin_of(options, 'lora_adapters')} names {needed} adapter(s)"
    if name in options.given:
        origin = origin_of(options, name)
        return SetupError(
            f"{need}, and {origin} is {room}", f"raise {origin} to {needed}, or leave it unset."
        )
    return SetupError(
        f"{need}, and the artifact was exported with {name} {room}",
        "make a new one with `neuron-shard export THIS_ARTIFACT` and these --lora-adapters.",
    )


def _describe(adapters: list[FoundAdapter], room: str) -> Finding:
    listed = ", ".join(f"{each.choice.name} (rank {each.rank})" for each in adapters)
    parts = [listed or "none is loaded", room]
    if not all(each.has_checked_tensors for each in adapters):
        parts.append("the tensors of those on the hub are checked once they are downloaded")
    if not all(each.has_checked_base for each in adapters):
        parts.append("a base in a local folder is compared with the model once that is downloaded")
    if not all(each.has_checked_tokens for each in adapters):
        parts.append("their tokens are compared with the model's once the tokenizers are converted")
    return ok("; ".join(filter(None, parts)))
