"""Turns the Neuron SDK's obscure failures into a cause and a fix. Its own words stay, in brackets."""

import os
import re
import signal
import subprocess
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from loguru import logger

from shard.backends.neuron.runtime import EXEC_TIMEOUT, SDK_CACHE
from shard.config import ShardConfig
from shard.types import SetupError

LIBRARY = "transformers-neuronx"

_P = ParamSpec("_P")
_R = TypeVar("_R")


class NeffMismatch(SetupError):
    """The compiled graphs on disk are not those that these settings and packages build."""


_ONE_RELEASE = "install them all from one SDK release; `neuron-shard doctor` prints the command."
_RECOMPILE = "run `neuron-shard export` again with the packages that will serve it."

# (pattern, error, cause, fix). The first match wins; the texts may use the fields of the ShardConfig,
# and the name of the engine.
_KNOWN: tuple[tuple[str, type[SetupError], str, str], ...] = (
    (
        r"Could not find a matching NEFF",
        NeffMismatch,
        "The NEFFs in {compiled_dir} are not those of the graphs built here (batch size {max_batch_size}, "
        "{max_input_tokens} input and {max_total_tokens} total tokens, {dtype}, {num_cores} cores): "
        "one is missing, or they come from other settings or another version of transformers-neuronx",
        _RECOMPILE,
    ),
    (
        r"Invalid NEFF|NEFF version|NRT_UNSUPPORTED_NEFF",
        NeffMismatch,
        "This runtime cannot load a NEFF: it is damaged, or it comes from another compiler",
        _RECOMPILE,
    ),
    (
        r"expected at most \d+ argument|Tried to instantiate class 'neuron|'neuron' object has no attribute",
        SetupError,
        "{engine} and torch-neuronx come from different Neuron SDK releases",
        _ONE_RELEASE,
    ),
    (
        r"NRT_RESOURCE|status=4\b|Allocation Failure|Failed to allocate",
        SetupError,
        "The weights and a KV cache of {max_batch_size} x {max_total_tokens} tokens in {dtype} "
        "do not fit in the device memory of {num_cores} cores",
        "lower --max-batch-size or --max-total-tokens, raise --num-cores, or use --quantize int8.",
    ),
    (
        r"Runtime could not be initialized|nrt_init|Core\(s\) not available",
        SetupError,
        "The Neuron runtime could not claim {num_cores} cores: another process holds them, "
        "the host has fewer, or its driver is missing or does not suit this runtime",
        "see who holds them with `neuron-ls`, give each replica its own NEURON_RT_VISIBLE_CORES, "
        "pass /dev/neuron* to the container, and run `neuron-shard doctor`.",
    ),
    (
        r"status=1003\b|Numerical Error",
        SetupError,
        "The device computed a NaN in {dtype}, and the runtime stopped the call",
        "use --dtype bfloat16 in place of float16, which overflows, and check the weights for NaN.",
    ),
    (
        r"status=5\b|NRT_TIMEOUT",
        SetupError,
        "The Neuron runtime could not finish a call within its timeout",
        f"raise --device-timeout (now {{device_timeout:g}}) and unset {EXEC_TIMEOUT}; "
        "if it recurs, read the host's `dmesg`.",
    ),
    (
        r"status=1006\b|NRT_EXEC_OOB",
        SetupError,
        "A graph was given an index that is out of range, and the runtime stopped the call",
        "report this as a fault of neuron-shard, with the lines above.",
    ),
    (
        r"Failed to execute the model|nrt_execute",
        SetupError,
        "The Neuron runtime could not finish a call on its {num_cores} cores",
        "read the runtime's lines above and the host's `dmesg`; if it recurs, replace the host.",
    ),
    (
        r"uninitialized parameter|Could not find a weight|out of meta tensor|Can not find model\.safetensors",
        SetupError,
        "A tensor that the model needs is missing from {model_dir}, or has no data",
        "run `neuron-shard doctor --model-id` on the folder to have it named, and save the model again.",
    ),
    (
        r"^MemoryError|can't allocate memory",
        SetupError,
        "The host ran out of memory while reading the weights",
        "use a host with more memory, or raise the container's limit.",
    ),
)

# How neuronx-cc, or the Python around it, reports that it was killed.
_KILLED = r"forcibly killed|SIGKILL|(?:status|code|returned) (?:-9|137|247)\b|^MemoryError"


@contextmanager
def explained(config: ShardConfig, engine: str = LIBRARY) -> Iterator[None]:
    """Translate the SDK's failures, and send its warnings to the log. `engine` names what calls the SDK."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *origin, **more: logger.debug("{}: {}", engine, message)
        try:
            yield
        except SetupError:
            raise
        except Exception as error:
            raise _explain(error, config, engine) from error


def explaining(forward: Callable[_P, _R], config: ShardConfig, engine: str = LIBRARY) -> Callable[_P, _R]:
    """`explained` for the calls of a loaded model, since some faults of the set-up show only in a call."""

    def explained_call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        try:
            return forward(*arguments, **keywords)
        except Exception as error:
            raise _explain(error, config, engine) from error

    return explained_call


def broken_import(error: Exception, package: str = LIBRARY) -> SetupError:
    words = _words(error)
    if isinstance(error, ModuleNotFoundError) and error.name == package.replace("-", "_"):
        cause = f"{package} is not installed"
    elif "WRONG PACKAGE" in words:
        cause = "A Neuron package here is PyPI's empty placeholder, not the one from AWS's own index"
    else:
        cause = f"{package} cannot be imported: a Neuron package is missing or mismatched"
    return SetupError(
        f"{cause} [{words}]",
        f"for the Neuron packages, {_ONE_RELEASE} Without a device, use --emulate or --backend cpu.",
    )


def compiler_died(exit_code: int, workers: int) -> SetupError:
    if exit_code == -signal.SIGKILL:
        return _out_of_memory("SIGKILL", workers)
    ending = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
    return compiler_failed(f"a compile worker ended with {ending}", workers)


def compiler_words(error: Exception) -> str:
    """A failed command's error quotes only the command line. The cause is in its stderr."""
    if isinstance(error, subprocess.CalledProcessError) and error.stderr:
        said = re.sub(r"^Failed compilation with \[.*?\]:", "", os.fsdecode(error.stderr))
        return f"neuronx-cc returned {error.returncode}: {' '.join(said.split())[-1000:]}"
    return f"{type(error).__name__}: {error}"


def compiler_failed(words: str, workers: int) -> SetupError:
    if re.search(_KILLED, words):
        return _out_of_memory(words, workers)
    return SetupError(
        f"The Neuron compiler failed [{words}]",
        f"read its output above, and try other shapes or NEURON_CC_FLAGS.{_remembered()}",
    )


def _out_of_memory(words: str, workers: int) -> SetupError:
    fewer = f"use fewer than {workers} compile workers, " if workers > 1 else ""
    return SetupError(
        f"The compiler was killed, most likely because the host ran out of memory [{words}]",
        f"{fewer}lower --max-total-tokens, or export on a host with more memory (it needs no Neuron device)."
        + _remembered(),
    )


def _remembered() -> str:
    cache = os.environ.get(SDK_CACHE)
    return f" The cache at {cache} remembers failures: empty it, or unset {SDK_CACHE}." if cache else ""


def _explain(error: Exception, config: ShardConfig, engine: str) -> SetupError:
    words, fields = _words(error), {**vars(config), "engine": engine}
    for pattern, kind, cause, fix in _KNOWN:
        if re.search(pattern, words):
            return kind(f"{cause.format(**fields)} [{words}]", fix.format(**fields))
    logger.opt(exception=error).debug("{} failed", engine)
    return SetupError(
        f"{engine} failed on {config.model_dir} [{words}]",
        "run `neuron-shard doctor` with the same flags; LOG_LEVEL=debug shows the traceback.",
    )


def _words(error: Exception) -> str:
    """The error on one line, less the library's advice on its own API, which no user of ours can follow."""
    return " ".join(f"{type(error).__name__}: {error}".split()).partition(" Ensure that the model")[0]
