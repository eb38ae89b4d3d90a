"""`python -m launcher.adapters.check STORE COPY NAME SRC`: the checks of --lora-adapters, on one more."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path

from launcher.adapters.root import copy_adapter
from launcher.adapters.store import Copy, NoAdapterError, Store, Verdict
from launcher.plan.adapter_text import AdapterTexts
from launcher.plan.adapters import check_adapter
from launcher.settings.options import Options
from launcher.settings.values import AdapterChoice
from shard.artifact.cache import digest
from shard.checkpoint.base_model import Confined
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.source import Source
from shard.checkpoint.tokenizer import SETTINGS
from shard.config import ShardConfig
from shard.jobs.frame import run_job
from shard.lora.adapter import open_for_room, parameters_a_rank
from shard.system.files import GIB, read_optional_json, sha256, write_json
from shard.types import SetupError

_WIDEST_FLOAT_BYTES = 8
_SPARE_BYTES = GIB  # for a vision tower's part, and so that one which is merely too large is told why


def check(store: str, folder: str, name: str, src: str) -> None:
    copy = Copy(Path(folder))
    try:
        verdict = Verdict(
            sha256=_take_in(pickle.loads(Store(store).model_file.read_bytes()), copy, name, src)
        )
    except SetupError as error:
        # A message may quote half a surrogate pair from a file.
        cause, fix = (text.encode(errors="replace").decode() for text in (error.cause, error.fix))
        verdict = Verdict(refusal=(cause, fix), is_absent=isinstance(error, NoAdapterError))
    copy.verdict.write_text(verdict.model_dump_json(), encoding="utf-8")


def _take_in(served: tuple[Options, Checkpoint, ShardConfig], copy: Copy, name: str, src: str) -> str:
    options, checkpoint, config = served
    assert options.adapter_root
    model, model_dir = checkpoint.spec.outline, Path(config.model_dir)
    most_bytes = _SPARE_BYTES + _WIDEST_FLOAT_BYTES * config.max_lora_rank * parameters_a_rank(model)
    copy_adapter(options.adapter_root, src, copy.files, most_bytes)
    paths = sorted(path for path in copy.files.rglob("*") if path.is_file())
    content = digest([(str(path.relative_to(copy.files)), sha256(path)) for path in paths])
    _drop_paths(copy.files / SETTINGS)

    source = Confined(
        src,
        copy.files,
        origin=Path(options.adapter_root, src).absolute(),
        models=(checkpoint.source, checkpoint.base),
    )
    # The model's own files may have changed since the start, and the server's copy of them has not.
    pinned = Source(config.model_id, model_dir)
    texts = AdapterTexts(
        Checkpoint(pinned, pinned, checkpoint.spec), replace(options, trust_remote_code=False)
    )
    check_adapter(AdapterChoice(name, src), source, options, checkpoint, texts, fetch=True)
    open_for_room(str(copy.files), model, config.max_lora_rank)
    if own := texts.folder(source, model_dir):
        shutil.copytree(own, copy.tokenizer)
    return content


def _drop_paths(settings_file: Path) -> None:
    """transformers would open the files that these name, wherever they are, to convert a tokenizer."""
    settings = read_optional_json(settings_file)
    named = {key for key in settings if key.endswith("_file") or key in ("vocab", "merges", "init_inputs")}
    if named:
        write_json(settings_file, {key: value for key, value in settings.items() if key not in named})


if __name__ == "__main__":
    run_job(check)
