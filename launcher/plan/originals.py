"""The user's own files behind a model: who may read them, and whether they change while we read them."""

from pathlib import Path

from launcher.plan.model_folder import download, tokenizer_files
from launcher.settings.options import Options
from shard.artifact import cache
from shard.artifact.readers import Readers
from shard.checkpoint.adapter import ADAPTER_CONFIG
from shard.checkpoint.opening import GENERATION_CONFIG, Checkpoint
from shard.checkpoint.quantised.catalogue import SIDE_FILES
from shard.checkpoint.weights import find_weights
from shard.system.files import some
from shard.types import SetupError


def originals(checkpoint: Checkpoint, options: Options) -> list[Path]:
    """The user's files that a model is made from, once they are downloaded.

    They decide who may read what is made of them. Other files in their folders, such as an optimiser's, are
    left out.
    """
    source, base = checkpoint.source, checkpoint.base
    paths = [
        *base.fetch(find_weights(base).names),
        *base.fetch(checkpoint.sentence_files),
        *tokenizer_files(checkpoint, options).paths,
        *(each.folder / name for each in (source, base) for name in ("config.json", GENERATION_CONFIG)),
        *(base.folder / name for name in SIDE_FILES),
    ]
    if adapter := checkpoint.adapter:
        paths += adapter.source.fetch([ADAPTER_CONFIG, adapter.weights])
    return sorted({path for path in paths if path.exists()})


def readers_of(checkpoint: Checkpoint, options: Options, destination: Path) -> Readers:
    """What anyone can download is no secret, wherever its download lies."""
    snapshots = (checkpoint.source.snapshot, checkpoint.base.snapshot)
    public = {snapshot.folder for snapshot in snapshots if snapshot and snapshot.is_public}
    paths = originals(checkpoint, options)
    return Readers.of((path for path in paths if public.isdisjoint(path.parents)), destination)


class Watch:
    """A trainer may save again while we read its files, and what we make would then mix two models."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        download(checkpoint, options.trust_remote_code)
        self._before = {path: _identity(path) for path in originals(checkpoint, options)}

    def check_unchanged(self, when: str = "during the export") -> None:
        if changed := [str(path) for path, before in self._before.items() if _identity(path) != before]:
            raise SetupError(f"{some(changed)} changed {when}", "try again once nothing writes to the model.")


def _identity(path: Path) -> object:
    return cache.identity([path]) if path.exists() else None
