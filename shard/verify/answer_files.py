"""Where a model's reference answers are kept: beside an artifact's NEFFs, or in the cache. No torch."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from shard.artifact import cache
from shard.artifact.integrity import ANSWERS
from shard.artifact.provenance import Maker
from shard.backends.profiles import profile_of
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.files import sha256
from shard.types import SetupError

Arrays = dict[str, np.ndarray]

# Raise it when start-up needs other arrays. An artifact's answers of another revision are computed anew.
_REVISION = 1
# Tokens. It fills the widest graph and goes on, and lets a wrong RoPE base show in 16 bits.
_LONG_TEXT = 320
_LONGEST_WINDOW = 1024
_MAKER = Maker(("shard.verify.answers",))


def long_text(spec: ModelSpec, config: ShardConfig) -> int:
    """The tokens of the first probe. It also passes a sliding window, unless that would take long."""
    windows = filter(None, (mixer.window for mixer in spec.outline.attentions.values()))
    longest = min(_LONGEST_WINDOW, config.max_total_tokens - 1)
    passing = [window * 3 // 2 for window in windows if window <= longest]
    return min(max([_LONG_TEXT, *passing]), config.max_total_tokens)


def stored_answers(config: ShardConfig) -> Arrays | None:
    path = Path(config.compiled_dir, ANSWERS) if config.compiled_dir else None
    arrays = read_answers(path) if path and path.exists() else {}
    return arrays if np.array_equal(arrays.get("revision", ()), [_REVISION]) else None


def cached_answers(
    config: ShardConfig, build: Callable[[Path], None], adapters: Iterable[Path] = (), probe: object = None
) -> Path:
    """The file for the model, or for the files of its `adapters` on a `probe`. `build` writes it once."""
    spec, folder = ModelSpec.of(config), Path(config.model_dir)
    # A shard that starts again reads the same weights through other paths, and copies of its adapters.
    stats = [(path.name, path.stat()) for path in sorted(folder.glob("*.safetensors"))]
    weights = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    lengths = (
        [long_text(spec, config)]
        if spec.task.generates
        else profile_of(config).graphs(spec, config).prompt_buckets
    )
    contents = list(map(sha256, [folder / "config.json", folder / "tokenizer.json", *adapters]))
    key = cache.digest([weights, contents, config.task, lengths, probe])
    return cache.entry("answers", key, lambda entry: build(entry / ANSWERS), maker=_MAKER) / ANSWERS


def write_answers(arrays: Arrays, path: Path) -> None:
    whole = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    path.write_bytes(save({**whole, "revision": np.array([_REVISION])}))


def read_answers(path: Path) -> Arrays:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise SetupError(
            f"{path} cannot be read: {error}", "copy the artifact again or, in the cache, delete its folder."
        ) from error
