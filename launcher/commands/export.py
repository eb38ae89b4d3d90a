"""`neuron-shard export`: a self-contained folder of weights, tokenizer and NEFFs, whole or not at all."""

import contextlib
import fcntl
import itertools
import os
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from loguru import logger

from launcher.commands.next_step import command_line, given_settings, name_next
from launcher.plan.graphs import graphs_for
from launcher.plan.originals import Watch, readers_of
from launcher.plan.planner import Planner
from launcher.plan.preparation import model_sha
from launcher.process.children import python_module, run_child
from launcher.settings.options import Options
from shard.artifact import cache
from shard.artifact.integrity import ANSWERS, COMPILED, SEAL, UNFINISHED, check_files, check_seal
from shard.artifact.manifest import MANIFEST, FileRecord, Manifest
from shard.artifact.output import Output, whole_or_absent
from shard.artifact.provenance import Maker
from shard.artifact.readers import Readers
from shard.backends.neuron.runtime import put_sdk_on_path
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.source import Source
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.files import bytes_in, check_space
from shard.system.logs import phase
from shard.system.progress_text import BYTES
from shard.types import SetupError

_STORE = "exports"  # beside the link that --update keeps
_NOT_IN_AN_ARTIFACT = (
    *("lora_adapters", "confirm_adapters", "adapter_root"),
    *("replicas", "neuron_runtime", "max_batch_prefill_tokens"),
)
_MAKE_ROOM = "free some space, or choose another --output."


@dataclass(frozen=True)
class _Contents:
    """What an artifact is to hold."""

    manifest: Manifest  # with no files yet
    files: dict[str, Path]
    readers: Readers
    watch: Watch


def export(
    options: Options,
    output: Path,
    workers: int | None = None,
    update: bool = False,
) -> int:
    if workers is not None and workers < 1:
        raise SetupError(f"--compile-workers is {workers}", "make it 1 or more, or leave it out.")
    with phase("Checking the model and the host"):
        planner = Planner(options, "export")
        checkpoint, config = planner.require()
    put_sdk_on_path()
    output = output.expanduser()
    if update:
        output = output.parent.resolve() / output.name
        _update(output, planner, checkpoint, config, workers)
    else:
        output = output.resolve()
        with whole_or_absent(output) as made:
            _write(made, _gather(planner, checkpoint, config, workers, made.folder), output)
    if options.lora_adapters:
        logger.info("The artifact has room for the adapters, and no copy of them: pass them to serve again")
    settings = {"model_id": output, **given_settings(options, _NOT_IN_AN_ARTIFACT)}
    settings |= {"emulate": True} if config.emulate else {}
    logger.success(f"Exported. Serve it with: {command_line('serve', settings)}")
    name_next("check its answers once where it will serve", command_line("verify", settings))
    return 0


def _gather(
    planner: Planner,
    checkpoint: Checkpoint,
    config: ShardConfig,
    workers: int | None,
    destination: Path,
    needs_room: bool = True,
) -> _Contents:
    """Downloads, converts and compiles whatever the cache lacks."""
    watch = Watch(checkpoint, planner.options)
    model_dir = planner.servable_folder(checkpoint)
    readers = readers_of(checkpoint, planner.options, destination)
    config = replace(config, model_dir=str(model_dir))
    files = _model_files(checkpoint, model_dir)
    if needs_room:
        check_space("The artifact", files.values(), destination, _MAKE_ROOM)
    neffs = planner.compiled_dir(config, workers)
    files |= {f"{COMPILED}/{name}": neffs / name for name in Manifest.read(neffs / MANIFEST).files}
    _warn_if_no_shortlist(neffs)
    if config.check_answers:
        files[f"{COMPILED}/{ANSWERS}"] = _answers(config)
    manifest = Manifest(
        model_id=checkpoint.manifest.model_id if checkpoint.manifest else config.model_id,
        model_sha=model_sha(checkpoint),
        graphs=graphs_for(ModelSpec.of(config), config),
        files={},
        merged_into=checkpoint.merged_into,
    )
    watch.check_unchanged()
    return _Contents(manifest, files, readers, watch)


def _warn_if_no_shortlist(neffs: Path) -> None:
    """Also where the graphs come from the cache, and no compiler has said so."""
    from shard.backends.neuron.native.record import RECORD_FILE, GraphRecord  # pydantic is slow to import

    if (neffs / RECORD_FILE).exists() and (failure := GraphRecord.read(neffs).shortlist_failure):
        logger.warning(
            f"There is no shortlist head. {failure}. Other NEURON_CC_FLAGS or another SDK may compile it"
        )


def _answers(config: ShardConfig) -> Path:
    from shard.verify.answer_files import cached_answers  # numpy is slow to import

    def build(path: Path) -> None:
        run_child("reference", python_module("shard.jobs.answer", config.to_json(), str(path)))

    return cached_answers(config, build)


def _model_files(checkpoint: Checkpoint, model_dir: Path) -> dict[str, Path]:
    if checkpoint.manifest and model_dir == checkpoint.source.folder:
        return {name: model_dir / name for name in checkpoint.manifest.files if "/" not in name}
    return {path.name: path for path in sorted(model_dir.glob("[!.]*")) if path.suffix != ".py"}


def _write(made: Output, contents: _Contents, output: Path) -> None:
    made.readers = contents.readers
    total = bytes_in(contents.files.values())
    with (
        phase(f"Writing {output}", total, BYTES, lambda: bytes_in(made.folder.rglob("*"))),
        tempfile.TemporaryDirectory(prefix="neuron-shard-") as scratch,
    ):
        records = {name: made.copy(path, name) for name, path in contents.files.items()}
        contents.watch.check_unchanged()
        replace(contents.manifest, files=records).write(manifest := Path(scratch, MANIFEST))
        for name in (SEAL, MANIFEST):
            made.copy(manifest, name)
    if not contents.readers.is_everyone:
        logger.info(
            "Not every user can read the artifact, since the model's files, their folders or the umask shut "
            f"some out. For a server that runs as another user: chmod -R a+rX {shlex.quote(str(output))}"
        )


def _update(
    link: Path, planner: Planner, checkpoint: Checkpoint, config: ShardConfig, workers: int | None
) -> None:
    """Point the link at the artifact of these weights, settings and code, which is written if need be."""
    store = link.parent / _STORE
    is_ours = link.is_symlink() and link.readlink().parent == Path(_STORE)
    if os.path.lexists(link) and not is_ours:
        raise SetupError(
            f"{link} exists and is no link that --update made, and export overwrites nothing",
            "choose another --output, or move it away.",
        )
    try:
        store.mkdir(parents=True, exist_ok=True)
        with _locked(store / f".{link.name}.lock"):  # so that the export that began last has the last word
            artifact = _stored(_gather(planner, checkpoint, config, workers, store, needs_room=False), store)
            draft = store / f".{link.name}.link"
            draft.unlink(missing_ok=True)
            draft.symlink_to(artifact.relative_to(link.parent))
            draft.replace(link)
    except OSError as error:
        raise SetupError(f"Cannot write {link}: {error}", _MAKE_ROOM) from error


def _stored(contents: _Contents, store: Path) -> Path:
    with phase("Hashing the model"):
        records = {name: FileRecord.of(path) for name, path in contents.files.items()}
    contents.watch.check_unchanged()
    manifest = replace(contents.manifest, files=records)
    maker = Maker((__name__,))
    name = cache.digest([asdict(manifest), asdict(contents.readers), maker.state()])
    # One that someone has changed stays as it is, and the next name is taken.
    folders = (store / (f"{name}-{number}" if number else name) for number in itertools.count())
    with _locked(store / ".lock"):  # the export of another link may be writing the same artifact
        folder = next(each for each in folders if not each.exists() or _holds(each, manifest))
        if folder.exists():
            logger.info(f"{folder} is there already, with the same weights, settings and code")
            return folder
        with whole_or_absent(folder) as made:
            check_space("The artifact", contents.files.values(), made.folder, _MAKE_ROOM)
            _write(made, contents, folder)
    return folder


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _holds(folder: Path, manifest: Manifest) -> bool:
    source = Source(str(folder), folder)
    try:
        stored = Manifest.read(folder / MANIFEST)
        check_seal(source, stored)
        check_files(source, stored.files, hash_weights=True)
    except SetupError as error:
        logger.warning(f"{folder} is not used: {error.cause}")
        return False
    return stored == manifest and not source.has(UNFINISHED)
