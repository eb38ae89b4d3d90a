"""`neuron-shard export`: a self-contained folder of weights, tokenizer and NEFFs, whole or not at all."""

import fcntl
import hashlib
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from loguru import logger

from launcher.plan.planner import Planner
from launcher.plan.preparation import model_sha
from launcher.settings.options import Options
from launcher.settings.resolve import show
from shard.artifact.integrity import COMPILED, SEAL, UNFINISHED
from shard.artifact.manifest import MANIFEST, FileRecord, Manifest
from shard.backends.neuron.runtime import put_sdk_on_path
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.spec import ModelSpec
from shard.files import check_space, some
from shard.logs import phase
from shard.types import SetupError


def export(
    options: Options, output: Path, workers: int | None = None, planning: type[Planner] = Planner
) -> int:
    if workers is not None and workers < 1:
        raise SetupError(f"--compile-workers is {workers}", "make it 1 or more, or leave it out.")
    with phase("Checking the model and the host"):
        planner = planning(options, "export")
        checkpoint, config = planner.require()
    put_sdk_on_path()
    output = output.expanduser().resolve()
    with _whole_or_absent(output) as folder:
        model_dir = planner.servable_folder(checkpoint)
        config = replace(config, model_dir=str(model_dir))
        files = _model_files(checkpoint, model_dir)
        check_space("The artifact", files.values(), folder, "free some space, or choose another --output.")
        neffs = planner.compiled_dir(config, workers)
        files |= {f"{COMPILED}/{name}": neffs / name for name in Manifest.read(neffs / MANIFEST).files}
        (folder / COMPILED).mkdir()
        with phase(f"Writing {output}"):
            manifest = Manifest(
                model_id=checkpoint.manifest.model_id if checkpoint.manifest else config.model_id,
                model_sha=model_sha(checkpoint),
                graphs=planner.graphs(ModelSpec.read(model_dir), config),
                files={name: _copy(path, folder / name) for name, path in files.items()},
                merged_into=checkpoint.merged_into,
            )
            manifest.write(folder / SEAL)
            _copy(folder / SEAL, folder / MANIFEST)
    flag = " --emulate" if config.emulate else ""
    if options.lora_adapters:
        logger.info("The artifact has room for the adapters, and no copy of them: pass them to serve again")
        flag += f" --lora-adapters {shlex.quote(show(options.lora_adapters))}"
    if options.replicas != 1:
        flag += f" --replicas {options.replicas}"
    logger.success(f"Exported. Serve it with: neuron-shard serve --model-id {output}{flag}")
    return 0


def _model_files(checkpoint: Checkpoint, model_dir: Path) -> dict[str, Path]:
    if checkpoint.manifest and model_dir == checkpoint.source.folder:
        return {name: model_dir / name for name in checkpoint.manifest.files if "/" not in name}
    return {path.name: path for path in sorted(model_dir.glob("[!.]*")) if path.suffix != ".py"}


def _copy(source: Path, destination: Path) -> FileRecord:
    """A real copy: with a link, changing the artifact would change the checkpoint."""
    digest = hashlib.sha256()
    with source.open("rb") as reader, destination.open("wb") as writer:
        while block := reader.read(1 << 22):
            digest.update(block)
            writer.write(block)
        writer.flush()
        os.fsync(writer.fileno())
        return FileRecord(writer.tell(), digest.hexdigest())


@contextmanager
def _whole_or_absent(output: Path) -> Iterator[Path]:
    """A folder to fill, marked so that nothing loads it until the block has ended well."""
    # One that exists may be a mount point, which cannot be renamed over, so it is filled in place.
    in_place = output.exists()
    folder = output if in_place else output.with_name(f".{output.name}.partial")
    try:
        _check_vacant(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / UNFINISHED).open("a") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"Another export is writing {output}", "wait for it.") from None
            _clear(folder)
            try:
                yield folder
            except BaseException:
                _clear(folder)
                (folder / UNFINISHED).unlink()
                if not in_place:
                    # NFS keeps a file that is still open, and its refusal would hide the real cause.
                    shutil.rmtree(folder, ignore_errors=True)
                raise
            if not in_place:
                folder.rename(output)
            (output / UNFINISHED).unlink()
    except OSError as error:
        raise SetupError(
            f"Cannot write {output}: {error}", "choose another --output, or free some space."
        ) from error


def _check_vacant(folder: Path) -> None:
    names = sorted(set(os.listdir(folder)) - {"lost+found"}) if folder.exists() else []
    if names and UNFINISHED not in names:
        raise SetupError(
            f"{folder} is not empty ({some(names)}), and export overwrites nothing",
            "choose another --output, or remove that folder.",
        )


def _clear(folder: Path) -> None:
    """Remove what an export writes, and nothing that someone has put there since."""
    shutil.rmtree(folder / COMPILED, ignore_errors=True)
    for pattern in (
        "model*.safetensors",
        "model.safetensors.index.json",
        "*config.json",
        "tokenizer.json",
        MANIFEST,
    ):
        for path in folder.glob(pattern):
            path.unlink()
