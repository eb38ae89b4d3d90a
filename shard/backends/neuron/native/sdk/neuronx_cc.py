"""Compiles a graph with neuronx-cc's command line. Needs no device."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

from loguru import logger

from shard.backends.neuron.native.sdk.seam import Compiler
from shard.backends.neuron.runtime import COMPILER_FLAGS, SDK_CACHE
from shard.types import SetupError

_PROGRAM = "neuronx-cc"
# Each gives way to a flag of the user's that holds the words before it. The last is a default from SDK 2.27.
_DEFAULTS = {
    "--target": "--target=trn1",  # Inferentia2 has the same cores, and runs the same NEFFs
    "--model-type": "--model-type=transformer",
    "--auto-cast": "--auto-cast=none",
    "able-mixed-precision-accumulation": "--enable-mixed-precision-accumulation",
}
# libneuronxla takes these for its own cache, and the compiler would refuse them.
_OF_THE_WRAPPER = ("--cache_dir", "--no_cache", "--retry_failed_compilation")
_OUTPUT_SHOWN = 8000  # bytes, from its end
_OURS = ("--output", "--framework")


def open_neuronx_cc() -> Compiler:
    program = shutil.which(_PROGRAM)
    if program is None:
        raise SetupError(
            f"There is no {_PROGRAM} on PATH to compile the graphs with",
            "install it; `neuron-shard doctor` prints the command. Without the SDK, use --emulate.",
        )
    flags, kept = _flags(), os.environ.get(SDK_CACHE, "").removeprefix("file://")
    compiler = partial(_compile, os.path.abspath(program), flags)
    if "://" in kept:
        logger.warning(f"The native engine keeps no graphs at {SDK_CACHE}={kept}, which is no local folder")
    elif kept:
        return partial(_compile_once, compiler, Path(kept).absolute(), [metadata.version(_PROGRAM), *flags])
    return compiler


def _flags() -> list[str]:
    try:
        words = shlex.split(os.environ.get(COMPILER_FLAGS, ""))
    except ValueError as error:
        raise SetupError(f"{COMPILER_FLAGS} cannot be split into flags: {error}", "correct it.") from None
    own: list[list[str]] = []  # each flag with its values
    for word in words:
        if word.startswith("-") or not own:
            own.append([])
        own[-1].append(word)
    by_name = [(flag[0].partition("=")[0], flag) for flag in own]
    if taken := [name for name, _ in by_name if name in _OURS]:
        raise SetupError(f"{COMPILER_FLAGS} has {taken[0]}, which neuron-shard sets itself", "leave it out.")
    if unused := [name for name, _ in by_name if name in _OF_THE_WRAPPER]:
        logger.warning(f"The native engine ignores {', '.join(unused)}, which only libneuronxla reads")
    defaults = [flag for mark, flag in _DEFAULTS.items() if not any(mark in name for name, _ in by_name)]
    return [*(word for name, flag in by_name if name not in unused for word in flag), *defaults]


def _compile_once(compiler: Compiler, folder: Path, settings: Sequence[str], module: bytes) -> bytes:
    """So that an export which failed goes on from the graphs that it had finished."""
    path = folder / f"neuron-shard-{hashlib.sha256(repr(settings).encode() + module).hexdigest()}.neff"
    if os.path.exists(path):
        return path.read_bytes()
    neff, draft = compiler(module), path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        if neff:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(neff)
            draft.replace(path)
    except OSError as error:
        logger.warning(f"A graph cannot be kept in {SDK_CACHE}: {error}")
        with suppress(OSError):
            draft.unlink()
    return neff


def _compile(program: str, flags: Sequence[str], module: bytes) -> bytes:
    """The compiler writes its log and its drafts to its working folder."""
    with tempfile.TemporaryDirectory() as folder:
        source, neff = Path(folder, "graph.hlo"), Path(folder, "graph.neff")
        source.write_bytes(module)
        command = [program, "compile", str(source), "--framework=XLA", f"--output={neff}", *flags]
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        said = done.stdout + done.stderr
        level = "WARNING" if done.returncode else "DEBUG"
        logger.log(level, "{} wrote: {}", _PROGRAM, said[-_OUTPUT_SHOWN:].decode(errors="replace").strip())
        if done.returncode:
            raise subprocess.CalledProcessError(done.returncode, command, stderr=said)
        return neff.read_bytes() if neff.exists() else b""
