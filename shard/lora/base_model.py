"""Whether the base model that an adapter names is the one that is served.

Shapes cannot tell a model from its own fine-tunes, but a name often can.
"""

import filecmp
import os
import re
from pathlib import Path

from shard.artifact.manifest import MANIFEST
from shard.checkpoint.adapter import ADAPTER_CONFIG
from shard.files import read_optional_json
from shard.types import SetupError

_CACHED = re.compile(r"models--(?:[^/]+?--)?([^/]+)/snapshots/")
_HUB_ID = re.compile(r"\w[\w.-]*/(\w[\w.-]*)")
# Meta dropped its prefix from published names, and QLoRA trains on a quantised copy of the base.
_DECORATION = re.compile(r"^meta-|(-unsloth)?-bnb-[48]bit$")


def check_base(named: str, model_id: str, model_dir: Path) -> None:
    """A name that settles nothing passes, such as a folder on the machine that trained the adapter."""
    exported_from = read_optional_json(model_dir / MANIFEST).get("model_id")  # an artifact has any name
    served_names = [str(exported_from)] if exported_from else [f"{model_dir}/", model_id]
    theirs, ours = _hub_name(named), next(filter(None, map(_hub_name, served_names)), None)
    if theirs and ours:
        differs = theirs != ours
    else:
        differs = bool(named) and _holds_other_weights(Path(named), model_dir)
    if differs:
        served = exported_from or model_id or model_dir
        raise SetupError(
            f"It was made for {named!r:.200}, and the served model is {served}",
            f"serve it beside its own base model. If the two are the same model, set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG} to {served}.",
        )


def _hub_name(name: str) -> str | None:
    """Without the owner, since mirrors republish a model under their own."""
    found = _CACHED.search(name) or (None if os.path.isdir(name) else _HUB_ID.fullmatch(name))
    return _DECORATION.sub("", found[1].lower()) if found else None


def _holds_other_weights(folder: Path, model_dir: Path) -> bool:
    """Compares the first weight file that both folders have."""
    for ours in sorted(model_dir.glob("*.safetensors")):
        if os.access(theirs := folder / ours.name, os.R_OK):
            return not (theirs.samefile(ours) or filecmp.cmp(theirs, ours, shallow=False))
    return False
