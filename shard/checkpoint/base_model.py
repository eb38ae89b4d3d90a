"""Whether the base model that an adapter names is the one that is served.

Shapes cannot tell a model from its own fine-tunes, but a name or a sample of the weights often can.
"""

import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shard.artifact.manifest import Manifest
from shard.checkpoint.headers import ITEM_BYTES, Tensor, read_header, read_places
from shard.checkpoint.s3 import is_s3
from shard.checkpoint.source import Source
from shard.checkpoint.weights import find_weights
from shard.types import SetupError

_CACHED = re.compile(r"models--(?:([^/]+?)--)?([^/]+)/snapshots/([^/]+)")
_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)")
# QLoRA trains on a quantised copy of the base, and Meta dropped its prefix from published names.
_QUANTISED = re.compile(r"(-unsloth)?-bnb-[48]bit$")
_DECORATION = re.compile(rf"^meta-|{_QUANTISED.pattern}")
# Training scripts write to such paths, and a relative one is spelt as a hub id is.
_TRAINING_OUTPUT = re.compile(
    r"^(out|outputs?|runs?|results?|checkpoints?|saves?)/[^/]+$"
    r"|(^|/)(checkpoint-\d+|(final|best|last|latest|merged)([_-](model|checkpoint))?)/?$"
)
# Whoever has a repository named as one of theirs holds a copy. Two other owners' may share only the name.
_PUBLISHERS_AND_MIRRORS = {
    *("meta-llama", "mistralai", "qwen", "microsoft", "google", "ibm-granite", "huggingfacetb", "tinyllama"),
    *("deepseek-ai", "unsloth", "nousresearch"),
}
_VALUES = 1024  # from each end; training changes nearly every number of a tensor that it changes at all
_SMALLEST_STEP = 2.0**-24  # between two float16 numbers


class _Repository(NamedTuple):
    owner: str
    name: str


@dataclass(frozen=True, kw_only=True)
class Confined(Source):
    """The copy of an adapter that a client chose. A folder that it names is never looked at."""

    origin: Path  # where it was copied from
    models: tuple[Source, ...]  # those that it may name by their paths

    def model_named(self, named: str) -> Path | None:
        places = {os.path.abspath(self.origin / named), os.path.abspath(named)}
        for model in self.models:
            if places & {str(model.folder), None if model.snapshot else os.path.abspath(model.name)}:
                return model.folder
        return None


def local_base(named: str, adapter: Source) -> Path | None:
    """The folder that the name stands for, from the adapter's own folder or from the working one."""
    if isinstance(adapter, Confined):
        return adapter.model_named(os.path.expanduser(named)) if named else None
    starts = [Path.cwd()] if adapter.snapshot else [adapter.folder, Path.cwd()]
    places = [(start / os.path.expanduser(named)).resolve() for start in starts if named]
    folders = [place for place in dict.fromkeys(places) if os.path.isdir(place)]
    models = [folder for folder in folders if os.path.exists(folder / "config.json")]
    if len(models) > 1 and named != os.curdir:
        raise SetupError(
            f"The base of {adapter.name}, {named!r:.200}, may be {models[0]} or {models[1]}",
            "set base_model_name_or_path in its adapter_config.json to the whole path.",
        )
    return next(iter(models or folders), None)


def is_base(named: str, adapter: Source, served: Source, manifest: Manifest | None = None) -> bool | None:
    """None where nothing settles it, as with a folder on the machine that trained the adapter."""
    if not named:
        return None
    if is_s3(named) and named.rstrip("/") == served.name:
        return True
    if folder := local_base(named, adapter):
        is_same = folder == served.folder or hold_same_weights(Source(named, folder), served)
        if is_same is not None:
            return is_same
    # An artifact has any name. With no commit, its model's id is a path on the machine that exported it.
    path = manifest.model_id if manifest else f"{served.folder}/"
    theirs = _cached(named) or (None if folder else _on_hub(named))
    ours = _on_hub(path) if manifest and manifest.model_sha else _cached(path)
    if theirs and ours:
        owners = {theirs.owner, ours.owner}
        is_copy = len(owners) == 1 or "" in owners or not owners.isdisjoint(_PUBLISHERS_AND_MIRRORS)
        return theirs.name == ours.name and (is_copy or None)
    if manifest and Path(named) == Path(path):
        return True
    is_published = theirs or ours or _QUANTISED.search(named.lower().rstrip("/"))
    if not is_published or _TRAINING_OUTPUT.search(named):  # two folders' last names say nothing
        return None
    our_names = {ours.name} if ours else {_plain(path), _plain(path if manifest else served.name)}
    return (theirs.name if theirs else _plain(named)) in our_names or None


def cached_commit(path: str) -> str | None:
    """The commit whose files a folder of the hub library's cache holds."""
    found = _CACHED.search(path)
    return found[3] if found else None


def _on_hub(name: str) -> _Repository | None:
    found = _HUB_ID.fullmatch(name)
    return _Repository(found[1].lower(), _plain(found[2])) if found else None


def _cached(path: str) -> _Repository | None:
    found = _CACHED.search(path)
    return _Repository((found[1] or "").lower(), _plain(found[2])) if found else None


def _plain(name: str) -> str:
    return _DECORATION.sub("", Path(name).name.lower())


class _Float(NamedTuple):
    code: str  # struct's
    rounding: float  # the most that it changes a number by, relative to that number


_FLOATS = {
    "F64": _Float("d", 2.0**-53),
    "F32": _Float("f", 2.0**-24),
    "F16": _Float("e", 2.0**-11),
    "BF16": _Float("f", 2.0**-8),
}


class _Sample(NamedTuple):
    tensor: Tensor
    data: bytes

    def values(self) -> list[float]:
        data = self.data
        if self.tensor.dtype == "BF16":  # the upper half of a float32
            data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
        return [value for (value,) in struct.iter_unpack(f"<{_FLOATS[self.tensor.dtype].code}", data)]


def hold_same_weights(left: Source, right: Source) -> bool | None:
    """Whether two checkpoints hold the same weights, from a sample of each tensor and without torch.

    However they are split into files, and up to the rounding of a dtype. None if that cannot be told.
    """
    ours, theirs = _samples(left), _samples(right)
    verdicts = [_are_alike(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()]
    if False in verdicts:
        return False
    return (bool(verdicts) and all(verdicts) and len(verdicts) == min(len(ours), len(theirs))) or None


def _are_alike(left: _Sample, right: _Sample) -> bool | None:
    dtypes = {left.tensor.dtype, right.tensor.dtype}
    if not dtypes <= _FLOATS.keys():  # a quantised tensor may be just the one that was trained
        return left == right or None
    if len(dtypes) == 1 or left.tensor.shape != right.tensor.shape:
        return left == right
    rounding = sum(_FLOATS[dtype].rounding for dtype in dtypes)
    pairs = zip(left.values(), right.values(), strict=True)
    return all(abs(a - b) <= rounding * max(abs(a), abs(b)) + _SMALLEST_STEP for a, b in pairs)


def _samples(source: Source) -> dict[str, _Sample]:
    """Empty unless a whole set of safetensors is here. Without torch, their library cannot give bfloat16."""
    samples = {}
    try:
        files = find_weights(source)
        for name in files.names if files.is_safetensors and source.is_fetched(files.names) else ():
            tensors = read_header(source.folder / name)
            for key, place in read_places(source.folder / name).items():
                length = min(place.length, _VALUES * ITEM_BYTES.get(tensors[key].dtype, 1))
                starts = (place.start, place.start + place.length - length)
                data = b"".join(place._replace(start=start, length=length).read() for start in starts)
                samples[key] = _Sample(tensors[key], data)
    except (SetupError, OSError):
        return {}
    return samples
