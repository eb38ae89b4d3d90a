"""The user's files that a model is made from, which decide who may read what is made of them."""

from pathlib import Path

from launcher.settings.options import Options
from shard.artifact.readers import Readers
from shard.checkpoint.adapter import ADAPTER_CONFIG
from shard.checkpoint.opening import GENERATION_CONFIG, Checkpoint
from shard.checkpoint.tokenizer import TokenizerFiles
from shard.checkpoint.weights import find_weights


def originals(checkpoint: Checkpoint, options: Options) -> list[Path]:
    """Once they are downloaded. Other files in their folders, such as an optimiser's, are left out."""
    source, base = checkpoint.source, checkpoint.base
    paths = [
        *base.fetch(find_weights(base).names),
        *TokenizerFiles.find(checkpoint, options.tokenizer_config_path).paths,
        *(each.folder / name for each in (source, base) for name in ("config.json", GENERATION_CONFIG)),
    ]
    if adapter := checkpoint.adapter:
        paths += adapter.source.fetch([ADAPTER_CONFIG, adapter.weights])
    return sorted({path for path in paths if path.exists()})


def readers_of(checkpoint: Checkpoint, options: Options, destination: Path) -> Readers:
    return Readers.of(originals(checkpoint, options), destination)
