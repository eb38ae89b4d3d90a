"""Whether an adapter meets the weights that it was trained with. What nothing confirms is refused."""

import os

from launcher.settings.options import Options
from shard.checkpoint.adapter import ADAPTER_CONFIG
from shard.checkpoint.base_model import cached_commit, is_base, local_base
from shard.checkpoint.hub import open_snapshot
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.source import Source
from shard.checkpoint.weights import find_weights
from shard.lora.settings import LoraSettings
from shard.types import SetupError


def check_base(name: str, source: Source, checkpoint: Checkpoint, options: Options) -> bool:
    """False if the check has to wait for the model's weights to be downloaded."""
    settings, manifest = LoraSettings(source.json(ADAPTER_CONFIG)), checkpoint.manifest
    # The names of adapters that are loaded later may not be known at the start, and their base's is.
    if name in options.confirm_adapters or (
        options.adapter_root and settings.base in options.confirm_adapters
    ):
        return True
    served = manifest.model_id if manifest else checkpoint.source.name
    folder, confirm = local_base(settings.base, source), f"pass --confirm-adapters {name}"
    if options.adapter_root and settings.base:
        confirm += f" (or, for all adapters of that base, --confirm-adapters {settings.base!r:.200})"
    if base := checkpoint.merged_into:
        if settings.base and _place(str(folder or settings.base)) == _place(served) != _place(base):
            return True
        alone = "the weights without that adapter" if base == served else base
        raise SetupError(
            f"It would be applied on top of {served}, which is an adapter merged into {base}",
            f"pass {alone} as --model-id, and list both adapters in --lora-adapters. If it was trained on "
            f"the merged model, {confirm}.",
        )
    weights = checkpoint.base
    if folder and weights.snapshot and not weights.is_fetched(find_weights(weights).names):
        return False
    is_same = is_base(settings.base, source, weights, manifest)
    if not is_same:
        made = f"was made for {settings.base!r:.200}" if settings.base else "names no base model"
        found = f"nothing confirms that {served} is its base"
        raise SetupError(
            f"It {made}, and {f'the served model is {served}' if is_same is False else found}",
            f"serve it beside its own base model. If you know that it fits this one, {confirm}, or set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG} to {served}.",
        )
    in_path = cached_commit(settings.base) if checkpoint.commit and not folder else None
    if (wanted := settings.revision or in_path) and not _is_served(wanted, checkpoint):
        choose = "choose it with --revision" if weights.on_hub and not manifest else "serve that revision"
        raise SetupError(
            f"It was made for revision {wanted!r:.200} of its base, which may not be the one that is served",
            f"{choose}. If you know that the weights are the same, {confirm}.",
        )
    return True


def _place(name: str) -> str:
    """Equal for two spellings of a path, and for one hub id."""
    return os.path.realpath(os.path.expanduser(name))


def _is_served(revision: str, checkpoint: Checkpoint) -> bool:
    snapshot = checkpoint.base.on_hub
    if checkpoint.is_commit(revision):
        return True
    if snapshot is None or checkpoint.manifest:
        return revision == "main"
    try:  # a branch and a tag often name one commit
        return (
            revision == snapshot.revision
            or open_snapshot(snapshot.repository, revision, snapshot.access).sha == snapshot.sha
        )
    except SetupError:
        return False
