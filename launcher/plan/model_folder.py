"""From a checkpoint as it came to a folder that every loader can read. The user's files are never written."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from launcher.process.children import python_module, run_child
from launcher.settings.options import Options, origin_of
from shard.artifact import cache
from shard.artifact.integrity import check_files
from shard.checkpoint.adapter import ADAPTER_CONFIG, MERGE_CHANGES, Adapter
from shard.checkpoint.architecture import (
    Config,
    has_own_code,
    portable,
    stored_dtype,
)
from shard.checkpoint.definitive import load_definitive, write_definitive
from shard.checkpoint.headers import read_header
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.opening import GENERATION_CONFIG, Checkpoint
from shard.checkpoint.quantised.catalogue import KEY
from shard.checkpoint.s3 import Prefix
from shard.checkpoint.sentence_files import flat_name
from shard.checkpoint.source import Source
from shard.checkpoint.tensors import parameter_count
from shard.checkpoint.tokenizer import FAST, TokenizerFiles
from shard.checkpoint.weights import (
    SAFETENSORS,
    SAFETENSORS_INDEX,
    Inventory,
    find_weights,
    is_servable,
    read_config,
    take_inventory,
)
from shard.config import DTYPE_BYTES
from shard.system.files import check_space, read_json, read_optional_json, read_text, write_json
from shard.system.logs import phase
from shard.system.progress_text import BYTES
from shard.types import SetupError


def open_checkpoint(options: Options) -> Checkpoint:
    if not options.model_id:
        raise SetupError(
            "No model was given",
            "name a hub id, a folder or an s3:// prefix after the command, or set MODEL_ID.",
        )
    if options.trust_remote_code:  # transformers copies the code, by default to where anyone may read it
        os.environ.setdefault("HF_MODULES_CACHE", str(cache.private_folder("modules")))
    access = HubAccess(options.token, options.hub_cache)
    checkpoint = Checkpoint.open(options.model_id, options.revision, access)
    revision = options.revision or "main"
    if not (checkpoint.source.snapshot or revision == "main" or checkpoint.is_commit(revision)):
        held = f"holds the commit {checkpoint.commit}" if checkpoint.commit else "has no revisions"
        raise SetupError(
            f"{origin_of(options, 'revision')} asks for {revision!r:.200}, and the folder "
            f"{checkpoint.source.name} {held}",
            "leave it out to serve the folder as it is, or pass the model's hub id.",
        )
    return checkpoint


def download(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """Fetch the weights, in one format only."""
    names = {*find_weights(checkpoint.base).names, *checkpoint.sentence_files}
    if checkpoint.manifest:  # an artifact is its own base
        names.update(checkpoint.manifest.files)
    if trust_remote_code:
        checkpoint.base.code()
    checkpoint.generation_config()
    fetch_large_files(checkpoint.base, sorted(names))
    if checkpoint.adapter:
        fetch_large_files(checkpoint.source, [checkpoint.adapter.weights])
    for source in (checkpoint.source, checkpoint.base):
        if source.snapshot:
            source.snapshot.remember()


def fetch_large_files(source: Source, names: Iterable[str]) -> None:
    """In a child process, which a signal can stop in the middle of a file."""
    snapshot = source.snapshot
    absent = [source.in_repository(name) for name in names if not source.is_fetched([name])]
    if not (snapshot and absent):
        return
    what, command = f"Downloading {source.name}", python_module(*snapshot.job(absent))
    if isinstance(snapshot, Prefix):
        with phase(what):
            run_child("download", command)
        snapshot.check_unchanged()
        return
    total = sum(snapshot.sizes.get(name, 0) for name in absent)
    with phase(what, total, BYTES, partial(snapshot.bytes_here, absent, time.time())):
        run_child("download", command, {"HF_TOKEN": snapshot.access.token} if snapshot.access.token else {})


def make_servable(checkpoint: Checkpoint, options: Options) -> Path:
    """A folder with a UTF-8 config.json, safetensors under their usual names and a definitive tokenizer."""
    download(checkpoint, options.trust_remote_code)
    if checkpoint.manifest:
        with phase("Checking the artifact's hashes"):
            check_files(checkpoint.source, checkpoint.manifest.files, hash_weights=True)
        if options.tokenizer_config_path is None:
            return checkpoint.source.folder
    trusted = options.trust_remote_code
    code = checkpoint.base.code() if trusted else []
    inventory = take_inventory(
        find_weights(checkpoint.base), checkpoint.spec, trusted and has_own_code(checkpoint.spec)
    )
    config, weights = portable(checkpoint.spec.raw), _as_safetensors(inventory)
    files = tokenizer_files(checkpoint, options)
    if adapter := checkpoint.adapter:
        has_own = any(path.parent == adapter.source.folder for path in (*files.vocabulary, *files.side_files))
        tokens = definitive_tokenizer(files, checkpoint, options).get_vocab_size() if has_own else 0
        base, needed = _base_to_merge(checkpoint, config, options)
        merged = _merged(adapter, base, weights, code, trusted, tokens, needed)
        changes = read_optional_json(merged / MERGE_CHANGES)
        config |= changes
        if config.get("text_config"):
            config["text_config"] = config["text_config"] | changes
        weights = sorted(merged.glob("*.safetensors"))
    generation = checkpoint.generation_config()
    around = {flat_name(name): checkpoint.base.path(name) for name in checkpoint.sentence_files}

    def build(folder: Path) -> None:
        _lay_out(folder, config, weights, code)
        for name, path in around.items():
            shutil.copyfile(path, folder / name)
        if generation:
            write_json(folder / GENERATION_CONFIG, generation)
        write_definitive(definitive_tokenizer(files, checkpoint, options), files.chat_settings(), folder)

    inputs = cache.identity([*weights, *code, *files.paths, *around.values()])
    return cache.entry("views", cache.digest([config, generation, trusted, inputs]), build)


def tokenizer_files(checkpoint: Checkpoint, options: Options) -> TokenizerFiles:
    return TokenizerFiles.find(checkpoint, options.tokenizer_config_path, options.trust_remote_code)


def definitive_tokenizer(files: TokenizerFiles, checkpoint: Checkpoint, options: Options) -> Tokenizer:
    fast = _converted(files, checkpoint, options.trust_remote_code) if files.needs_conversion else None
    return load_definitive(fast or files.vocabulary[0], files.settings())


def _lay_out(folder: Path, config: Config, weights: list[Path], code: list[Path]) -> None:
    write_json(folder / "config.json", config)
    for path in code:
        shutil.copyfile(path, folder / path.name)
    if len(weights) == 1:
        (folder / SAFETENSORS).symlink_to(weights[0])
    elif weights:
        index: dict[str, str] = {}
        for number, path in enumerate(weights, 1):
            name = f"model-{number:05}-of-{len(weights):05}.safetensors"
            (folder / name).symlink_to(path)
            index |= dict.fromkeys(read_header(path), name)
        size = sum(path.stat().st_size for path in weights)
        write_json(folder / SAFETENSORS_INDEX, {"metadata": {"total_size": size}, "weight_map": index})


def _as_safetensors(inventory: Inventory) -> list[Path]:
    paths = sorted({stored.path for stored in inventory.values()})
    if is_servable(inventory):
        return paths
    recipe: dict[str, dict[str, str]] = {str(path): {} for path in paths}
    for name, stored in inventory.items():
        recipe[str(stored.path)][stored.key] = name

    def build(folder: Path) -> None:
        check_space("Converting the weights", paths, folder, cache.MAKE_ROOM)
        write_json(folder / "recipe.json", recipe)
        with phase("Converting the weights to safetensors"):
            run_child("converter", python_module("shard.jobs.convert", f"{folder}/recipe.json", str(folder)))

    converted = cache.entry("weights", cache.digest([recipe, cache.identity(paths)]), build)
    return sorted(converted.glob("*.safetensors"))


def _base_to_merge(checkpoint: Checkpoint, config: Config, options: Options) -> tuple[Config, int]:
    """Its config, which names the dtype that a quantised one is merged in, and its bytes once expanded."""
    if not (settings := read_config(checkpoint.base).get(KEY)):
        return config, 0
    dtype = options.dtype or ("float16" if stored_dtype(config) == "float16" else "bfloat16")
    expanded = parameter_count(checkpoint.spec) * DTYPE_BYTES[dtype]
    return config | {KEY: settings, "torch_dtype": dtype}, expanded


def _merged(
    adapter: Adapter,
    config: Config,
    weights: list[Path],
    code: list[Path],
    trusted: bool,
    tokens: int,
    needed: int,
) -> Path:
    adapter.check_weights()
    settings, tuned = adapter.source.json(ADAPTER_CONFIG), adapter.source.path(adapter.weights)

    def build(folder: Path) -> None:
        check_space("Merging the adapter", weights, folder, cache.MAKE_ROOM, at_least=needed)
        base, clean = folder / "base", folder / "adapter"
        base.mkdir()
        clean.mkdir()
        _lay_out(base, config, weights, code)
        # An initialisation such as LoftQ's would run again, and a named base would be looked up again.
        inert: dict[str, object] = {"base_model_name_or_path": None, "revision": None, "loftq_config": {}}
        if settings.get("init_lora_weights") in ("loftq", "eva"):
            inert["init_lora_weights"] = True
        write_json(clean / ADAPTER_CONFIG, settings | inert)
        (clean / tuned.name).symlink_to(tuned)
        arguments = map(str, (base, clean / tuned.name, folder, trusted, tokens))
        with phase(f"Merging the adapter onto {adapter.base.name}"):
            run_child("adapter merge", python_module("shard.jobs.merge", *arguments))
        shutil.rmtree(base)
        shutil.rmtree(clean)

    key = cache.digest([config, settings, trusted, tokens, cache.identity([tuned, *weights, *code])])
    return cache.entry("weights", key, build)


def _converted(files: TokenizerFiles, checkpoint: Checkpoint, trusted: bool) -> Path:
    config = portable(checkpoint.spec.raw)
    code = [*checkpoint.base.code(), *files.code] if trusted else []

    def from_tekken(folder: Path) -> None:
        with phase("Converting the tokenizer"):
            command = python_module("shard.jobs.convert_tekken", str(files.vocabulary[0]), str(folder))
            run_child("tokenizer converter", command)

    def build(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as clean, phase("Converting the tokenizer"):
            _lay_out(Path(clean), config, [], code)
            for path in (*files.vocabulary, *files.side_files):
                _copy_for_transformers(path, Path(clean))
            command = python_module("shard.jobs.convert_tokenizer", clean, str(folder), str(trusted))
            run_child("tokenizer converter", command)

    key = cache.digest([config, trusted, cache.identity([*files.vocabulary, *files.side_files, *code])])
    return cache.entry("tokenizers", key, from_tekken if files.is_tekken else build) / FAST


def _copy_for_transformers(path: Path, folder: Path) -> None:
    if path.suffix == ".json":
        write_json(folder / path.name, read_json(path))
    elif path.suffix == ".txt":
        (folder / path.name).write_text(read_text(path), encoding="utf-8")
    else:
        shutil.copyfile(path, folder / path.name)
