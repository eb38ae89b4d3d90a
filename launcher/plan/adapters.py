"""The adapters that requests choose between: finding them and checking them."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from launcher.plan.adapter_text import AdapterTexts
from launcher.plan.adapter_training import check_base
from launcher.plan.model_folder import fetch_large_files
from launcher.settings.options import Options, origin_of
from launcher.settings.values import AdapterChoice
from shard.checkpoint.adapter import ADAPTER_CONFIG, adapter_weights
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.opening import GENERATION_CONFIG, Checkpoint
from shard.checkpoint.source import Source
from shard.checkpoint.tokenizer import tokenizer_names
from shard.config import MAX_LORA_RANK
from shard.families.catalogue import FAMILIES
from shard.lora.adapter import open_adapter, refusal
from shard.lora.settings import MERGE_INSTEAD, LoraSettings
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
    strays = set(options.confirm_adapters) - {choice.name for choice in options.lora_adapters}
    if strays and not options.adapter_root:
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
    require_family(checkpoint, origin_of(options, "lora_adapters"))
    try:
        return check_adapter(choice, _open_source(choice, options), options, checkpoint, texts, fetch)
    except SetupError as error:
        raise refusal(choice.name, choice.location, error) from error


def check_adapter(
    choice: AdapterChoice,
    source: Source,
    options: Options,
    checkpoint: Checkpoint,
    texts: AdapterTexts,
    fetch: bool,
) -> FoundAdapter:
    """All that can be checked without torch, at the start and while serving."""
    content = source.json(ADAPTER_CONFIG)
    settings = LoraSettings(content)
    has_base = check_base(choice.name, source, checkpoint, options)
    has_tokens = texts.check(source, may_convert=fetch)
    if fetch:
        fetch_adapter(source)
    if is_here := source.is_fetched([adapter_weights(source)]):
        rank = open_adapter(choice.name, source.folder, checkpoint.spec.outline).rank
    else:
        rank = max([settings.rank(""), *filter(None, (content.get("rank_pattern") or {}).values())])
    if rank > MAX_LORA_RANK:
        raise SetupError(f"Its rank is {rank}, and the limit is {MAX_LORA_RANK}", MERGE_INSTEAD)
    return FoundAdapter(choice, source, rank, is_here, has_base, has_tokens)


def require_family(checkpoint: Checkpoint, given: str) -> None:
    if checkpoint.spec.architecture is None:
        raise unserved_family(checkpoint, given)


def unserved_family(checkpoint: Checkpoint, given: str) -> SetupError:
    return SetupError(
        f"{given} cannot be honoured for this {checkpoint.spec.model_type} model. Adapters are applied only "
        f"where our own code runs the model: one of {', '.join(FAMILIES)}, with no option "
        "that we lack",
        f"for each adapter, {MERGE_INSTEAD}",
    )
