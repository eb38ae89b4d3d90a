"""The adapters that requests choose between: finding them, checking them, and the room that they need."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.plan.adapter_text import AdapterTexts
from launcher.plan.adapter_training import check_base
from launcher.plan.finding import Finding, ok
from launcher.plan.model_folder import fetch_large_files
from launcher.settings.options import Options, origin_of
from launcher.settings.values import AdapterChoice
from shard.backends.profiles import profile_of
from shard.checkpoint.adapter import ADAPTER_CONFIG, adapter_weights
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.opening import GENERATION_CONFIG, Checkpoint
from shard.checkpoint.source import Source
from shard.checkpoint.tokenizer import tokenizer_names
from shard.config import MAX_LORA_RANK, ShardConfig
from shard.families.catalogue import FAMILIES
from shard.lora.adapter import open_adapters, refusal
from shard.lora.settings import MERGE_INSTEAD, LoraSettings
from shard.model.architecture import Architecture
from shard.system.files import some
from shard.types import PLACEHOLDER_MODELS, SetupError

_SHOWN = 8


@dataclass(frozen=True)
class FoundAdapter:
    choice: AdapterChoice
    source: Source
    rank: int
    # Each is False while the check has to wait for a download or a conversion.
    has_checked_tensors: bool
    has_checked_base: bool
    has_checked_tokens: bool


def find_adapters(options: Options, checkpoint: Checkpoint, fetch: bool) -> list[FoundAdapter]:
    """Adapters are small, so `fetch` brings them before the model's own weights, to refuse them early."""
    _check_names(options)
    texts = AdapterTexts(checkpoint, options)
    return [_find(choice, options, checkpoint, texts, fetch) for choice in options.lora_adapters]


def check_downloaded_base(adapters: list[FoundAdapter], options: Options, checkpoint: Checkpoint) -> None:
    for each in adapters:
        try:
            if not each.has_checked_base:
                check_base(each.choice.name, each.source, checkpoint, options)
        except SetupError as error:
            raise refusal(each.choice.name, each.choice.location, error) from error


def own_tokenizers(
    adapters: list[FoundAdapter], options: Options, checkpoint: Checkpoint, model_dir: Path
) -> tuple[tuple[str, str], ...]:
    texts = AdapterTexts(checkpoint, options)
    folders = ((each.choice.name, texts.folder(each.source, model_dir)) for each in adapters)
    return tuple((name, str(folder)) for name, folder in folders if folder)


def fetch_adapter(source: Source) -> None:
    """With its tokenizer: offline, a file that was left out would pass for one that it does not have."""
    source.fetch(filter(source.has, (ADAPTER_CONFIG, GENERATION_CONFIG, *tokenizer_names(source))))
    fetch_large_files(source, [adapter_weights(source)])
    if source.snapshot:
        source.snapshot.remember()


def with_room(
    options: Options, adapters: list[FoundAdapter], checkpoint: Checkpoint, exporting: bool
) -> Options:
    """The options, with the room that the adapters need unless a setting or an artifact has decided it."""
    if not adapters or (checkpoint.manifest and not exporting):
        return options
    stored = checkpoint.manifest.graphs.settings if checkpoint.manifest else {}
    needed = {name: count for name, count in _needs(adapters).items() if count > stored.get(name, 0)}
    origins = dict.fromkeys(needed, origin_of(options, "lora_adapters"))
    origins |= {name: origin_of(options, name) for name in needed if name in options.given}
    return replace(options, given={**needed, **options.given}, origins={**origins, **options.origins})


def check_room(
    adapters: list[FoundAdapter], options: Options, checkpoint: Checkpoint, config: ShardConfig
) -> Finding:
    """Whether the engine applies adapters, and whether its graphs hold these."""
    given = origin_of(
        options, "lora_adapters" if adapters else "max_loras" if config.max_loras else "max_lora_rank"
    )
    _require_family(checkpoint, given)
    if config.engine == "library":
        step = "export the model again with" if checkpoint.manifest else "use"
        raise SetupError(
            f"{given} needs the native engine, and the library engine was chosen",
            f"{step} --neuron-engine native and {given}. For a single adapter, {MERGE_INSTEAD}",
        )
    if not profile_of(config).capabilities(checkpoint.spec, config).appends:
        raise _unserved_family(checkpoint, given)
    if config.engine == "cpu":
        return _describe(adapters, "")
    for name, needed in _needs(adapters).items():
        if needed > (room := getattr(config, name)):
            raise _too_little_room(name, needed, room, adapters, options)
    if not (config.max_loras and config.max_lora_rank):
        raise SetupError(
            f"max_loras is {config.max_loras} and max_lora_rank is {config.max_lora_rank}, which leaves room "
            "for no adapter",
            "give both --max-loras and --max-lora-rank, or neither.",
        )
    return _describe(adapters, f"the graphs have room for {config.max_loras} of rank {config.max_lora_rank}")


def _check_names(options: Options) -> None:
    given = origin_of(options, "lora_adapters")
    taken = {
        **dict.fromkeys(PLACEHOLDER_MODELS, "a name that clients send for the base model"),
        options.model_id or "": "the model's own id",
        **dict.fromkeys(options.served_model_name, f"also in {origin_of(options, 'served_model_name')}"),
    }
    for name, count in Counter(choice.name for choice in options.lora_adapters).items():
        if count > 1:
            raise SetupError(f"{count} adapters in {given} are named {name!r}", "give each its own NAME=.")
        if name in taken:
            raise SetupError(
                f"An adapter in {given} is named {name!r}, which is {taken[name]}", "give it another NAME=."
            )
    if strays := set(options.confirm_adapters) - {choice.name for choice in options.lora_adapters}:
        raise SetupError(
            f"{origin_of(options, 'confirm_adapters')} names {some(sorted(strays))}, and {given} does not",
            "use the adapter's name, as requests do.",
        )


def _open_source(choice: AdapterChoice, options: Options) -> Source:
    source = Source.open(choice.location, choice.revision, HubAccess(options.token, options.hub_cache))
    if not source.has(ADAPTER_CONFIG):
        raise SetupError(
            f"{source.name} has no {ADAPTER_CONFIG}; it holds {some(source.names(), _SHOWN) or 'nothing'}",
            "pass the folder that peft's save_pretrained() wrote.",
        )
    if choice.revision and not source.snapshot:
        raise SetupError(
            f"{source.name} is a local folder, which has no revision {choice.revision!r:.200}",
            "leave out the @ and what follows it, or name the adapter's hub id.",
        )
    return source


def _find(
    choice: AdapterChoice, options: Options, checkpoint: Checkpoint, texts: AdapterTexts, fetch: bool
) -> FoundAdapter:
    model = _require_family(checkpoint, origin_of(options, "lora_adapters"))
    try:
        source = _open_source(choice, options)
        content = source.json(ADAPTER_CONFIG)
        settings = LoraSettings(content)
        has_base = check_base(choice.name, source, checkpoint, options)
        has_tokens = texts.check(source, may_convert=fetch)
        if fetch:
            fetch_adapter(source)
        is_here = source.is_fetched([adapter_weights(source)])
    except SetupError as error:
        raise refusal(choice.name, choice.location, error) from error
    if is_here:
        folders = [(choice.name, str(source.folder))]
        rank = open_adapters(folders, model)[0].rank
    else:
        rank = max([settings.rank(""), *filter(None, (content.get("rank_pattern") or {}).values())])
    if rank > MAX_LORA_RANK:
        fault = SetupError(f"Its rank is {rank}, and the limit is {MAX_LORA_RANK}", MERGE_INSTEAD)
        raise refusal(choice.name, choice.location, fault)
    return FoundAdapter(choice, source, rank, is_here, has_base, has_tokens)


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
        "make a new one with `neuron-shard export --model-id THIS_ARTIFACT` and these --lora-adapters.",
    )


def _require_family(checkpoint: Checkpoint, given: str) -> Architecture:
    model = checkpoint.spec.architecture
    if model is None:
        raise _unserved_family(checkpoint, given)
    return model


def _unserved_family(checkpoint: Checkpoint, given: str) -> SetupError:
    return SetupError(
        f"{given} cannot be honoured for this {checkpoint.spec.model_type} model. Adapters are applied only "
        f"where our own code runs the model: one of {', '.join(FAMILIES)}, with no option "
        "that we lack",
        f"for each adapter, {MERGE_INSTEAD}",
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
