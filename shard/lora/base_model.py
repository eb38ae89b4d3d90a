"""Whether the base model that an adapter names is the one that is served.

Shapes cannot tell a model from its own fine-tunes, but a name or a sample of the weights often can.
"""

import contextlib
import json
import os
import re
from pathlib import Path

from shard.artifact.manifest import MANIFEST
from shard.checkpoint.adapter import ADAPTER_CONFIG
from shard.checkpoint.headers import Tensor, read_header
from shard.files import read_optional_json
from shard.types import SetupError

_CACHED = re.compile(r"models--(?:[^/]+?--)?([^/]+)/snapshots/")
_HUB_ID = re.compile(r"\w[\w.-]*/(\w[\w.-]*)")
# Meta dropped its prefix from published names, and QLoRA trains on a quantised copy of the base.
_DECORATION = re.compile(r"^meta-|(-unsloth)?-bnb-[48]bit$")
_SAMPLE_BYTES = 4096  # training changes nearly every number of a tensor that it changes at all


def check_base(named: str, model_id: str, model_dir: Path) -> bool:
    """Refuses another base. False where nothing settles it, as with a folder on the training machine."""
    manifest = read_optional_json(model_dir / MANIFEST)
    served = str(manifest.get("model_id") or model_id or model_dir)  # an artifact has any name
    if manifest:  # with no commit, its id is a path on the machine that exported it
        ours = _hub_name(served) if manifest.get("model_sha") else _cached_name(served)
    else:
        ours = _cached_name(f"{model_dir}/") or _hub_name(model_id)
    theirs = _hub_name(named)
    is_same = theirs == ours if theirs and ours else _holds_same_weights(named, model_dir)
    if is_same is False:
        raise SetupError(
            f"It was made for {named!r:.200}, and the served model is {served}",
            f"serve it beside its own base model. If the two are the same model, set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG} to {served}.",
        )
    return is_same or named == served or theirs == _plain(Path(served).name)


def _hub_name(name: str) -> str | None:
    """Without the owner, since mirrors republish a model under their own."""
    found = None if os.path.isdir(name) else _HUB_ID.fullmatch(name)
    return _plain(found[1]) if found else _cached_name(name)


def _cached_name(path: str) -> str | None:
    found = _CACHED.search(path)
    return _plain(found[1]) if found else None


def _plain(name: str) -> str:
    return _DECORATION.sub("", name.lower())


def _holds_same_weights(named: str, model_dir: Path) -> bool | None:
    """Compares the tensors of one name, however they are split into files."""
    if not os.path.isdir(named):
        return None
    theirs, ours = _samples(Path(named)), _samples(model_dir)
    pairs = [(theirs[name], ours[name]) for name in theirs.keys() & ours.keys()]
    alike = [left == right for (form, left), (other_form, right) in pairs if form == other_form]
    if not all(alike):
        return False
    # A tensor in another dtype, or quantised, may be just the one that was trained.
    return True if pairs and len(alike) == len(pairs) else None


def _samples(folder: Path) -> dict[str, tuple[Tensor, bytes]]:
    """The first bytes of each tensor. Without torch, the safetensors library cannot give bfloat16."""
    samples = {}
    for path in folder.glob("model*.safetensors"):
        with contextlib.suppress(SetupError, OSError), path.open("rb") as file:
            tensors = read_header(path)
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
            for name, tensor in tensors.items():
                start, end = header[name]["data_offsets"]
                file.seek(data + start)
                samples[name] = tensor, file.read(min(end - start, _SAMPLE_BYTES))
    return samples
