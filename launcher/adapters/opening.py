"""What the launcher leaves in the store before any child starts."""

import os
import pickle
from dataclasses import replace
from pathlib import Path

from launcher.adapters.record import Record
from launcher.adapters.store import Setup, Store, Version
from launcher.plan.preparation import Plan
from launcher.settings.options import Options
from shard.artifact import cache
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import AdapterFiles


def open_store(folder: Path, options: Options, plan: Plan, pinned: ShardConfig) -> str | None:
    """The front's `adapter_store`, within the server's private folder. None without --adapter-root."""
    if options.adapter_root is None:
        return None
    record = Record(options.adapter_record or _default_record(options, options.adapter_root, plan))
    record.check()
    store = Store(folder / "adapters")
    store.folder.mkdir(0o700)
    entries = {each.name: "@".join(filter(None, each[1:])) for each in options.lora_adapters}
    tokenizers = dict(pinned.adapter_tokenizers)
    at_start = [
        Version(name, AdapterFiles(name, copy, tokenizers.get(name, "")), entries[name])
        for name, copy in pinned.lora_adapters
    ]
    setup = Setup(record=str(record.path.absolute()), room=pinned.max_loras, at_start=at_start)
    store.setup_file.write_text(setup.model_dump_json(), encoding="utf-8")
    with store.model_file.open("wb") as file:
        # The checks need no secret, and a spec is made again from its config.
        pickler = pickle.Pickler(file)
        pickler.dispatch_table = {
            HubAccess: lambda access: (HubAccess, (None, access.cache)),
            ModelSpec: lambda spec: (ModelSpec.from_config, (spec.raw,)),
        }
        pickler.dump((replace(options, token=None, given={}, spellings={}), plan.checkpoint, pinned))
    return str(store.folder)


def _default_record(options: Options, root: str, plan: Plan) -> Path:
    """In the cache, since the root may be read-only, or hold the adapters of several models."""
    # A new export, for more room or another image, may lie in another folder.
    manifest = plan.checkpoint.manifest if plan.checkpoint else None
    model = manifest.model_id if manifest else options.model_id or ""
    model = os.path.abspath(model) if os.path.isdir(model) else model
    key = cache.digest([model, os.path.abspath(root), options.served_model_name])
    return cache.private_folder("adapters") / f"{key}.json"
