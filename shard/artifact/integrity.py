"""An exported folder: whether its files are those that its manifest lists."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from shard.artifact.manifest import MANIFEST, FileRecord, Manifest, differences
from shard.system.files import read_bytes, sha256
from shard.types import SetupError

COMPILED = "compiled"
SEAL = f"{COMPILED}/{MANIFEST}"  # a copy of the manifest, kept with the NEFFs that it describes
COMPILE_SECONDS = "compile-seconds.json"  # beside real NEFFs, by graph
ANSWERS = "answers.safetensors"  # beside an artifact's NEFFs: what its graphs should compute
UNFINISHED = "EXPORT-UNFINISHED"  # in a folder for as long as an export is writing it

# Loaders would pick these up if they were added later.
_INFLUENTIAL = (
    *("model.safetensors", "generation_config.json", "adapter_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
    *("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json"),
)
_MORE_TEMPLATES = "additional_chat_templates"
_RESTORE = "copy the artifact again, whole and unchanged, or export it again."


class Source(Protocol):
    """A folder whose files may still be on the hub."""

    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> Path: ...

    def inside(self, subfolder: str) -> "Source": ...

    def names(self) -> list[str]: ...

    def has(self, name: str) -> bool: ...

    def is_fetched(self, names: Iterable[str]) -> bool: ...

    def path(self, name: str) -> Path: ...


def is_weight_file(name: str) -> bool:
    return name.endswith(".safetensors")


def check_seal(source: Source, manifest: Manifest) -> None:
    """Name each field that was edited, or that differs because the NEFFs are another export's."""
    if not source.has(SEAL):
        raise SetupError(f"The artifact {source.name} lacks {SEAL}", _RESTORE)
    changed = differences(manifest, Manifest.read(source.path(SEAL)))
    changed = [change for change in changed if not change.field.startswith("files.")] or changed
    if changed:
        details = "; ".join(change.describe(f"in {MANIFEST}", "for its NEFFs") for change in changed[:12])
        raise SetupError(
            f"The manifest of {source.name} does not describe its NEFFs: {details}",
            "a manifest is a record, and editing it compiles nothing. Restore it from "
            f"{SEAL}, or export again.",
        )


def check_files(source: Source, files: Mapping[str, FileRecord], hash_weights: bool) -> None:
    """Check the files that are here. Without `hash_weights`, a weight file is judged by its size."""
    faults = [f"{name} is missing" for name in files if not source.has(name)]
    read = [*_INFLUENTIAL, *(f"{_MORE_TEMPLATES}/{name}" for name in source.inside(_MORE_TEMPLATES).names())]
    faults += [f"{name} was added" for name in read if source.has(name) and name not in files]
    present = [name for name in files if source.has(name) and source.is_fetched([name])]

    def fault(name: str) -> str | None:
        return _fault(source.folder / name, name, files[name], hash_weights or not is_weight_file(name))

    pool = ThreadPoolExecutor(4)  # hashing releases the GIL
    try:
        faults += filter(None, pool.map(fault, present))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if faults:
        raise SetupError(
            f"The files of {source.name} disagree with its manifest: {'; '.join(faults)}", _RESTORE
        )


def _fault(path: Path, name: str, record: FileRecord, hashed: bool) -> str | None:
    read_bytes(path, 0)
    if (size := path.stat().st_size) != record.size:
        return f"{name} has size {size:,}, not {record.size:,}"
    if hashed and (found := sha256(path)) != record.sha256:
        return f"{name} has sha256 {found[:12]}, not {record.sha256[:12]}"
    return None
