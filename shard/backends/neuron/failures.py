"""Turns the Neuron SDK's obscure failures into a cause and a fix. Its own words stay, in brackets."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from loguru import logger

from shard.backends.neuron.runtime import EXEC_TIMEOUT, MEETING_POINT
from shard.config import ShardConfig
from shard.types import SetupError

LIBRARY = "transformers-neuronx"

_P = ParamSpec("_P")
_R = TypeVar("_R")


class NeffMismatch(SetupError):
    """The compiled graphs on disk are not those that these settings and packages build."""


class OutOfDeviceMemory(SetupError):
    pass


class CoresStuck(SetupError):
    """The runtime is of no more use to this process."""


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
        r"Invalid NEFF|NEFF version|NRT_UNSUPPORTED_NEFF|nrt_load failed with status=2\b",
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
        r"Runtime could not be initialized|nrt_init|Core\(s\) not available|NRT_LOAD_NOT_ENOUGH_NC",
        SetupError,
        "The Neuron runtime could not claim {num_cores} cores: another process holds them, "
        "the host has fewer, or its driver is missing or does not suit this runtime",
        "see who holds them with `neuron-ls`, give each replica its own NEURON_RT_VISIBLE_CORES, "
        "pass /dev/neuron* to the container, and run `neuron-shard doctor`.",
    ),
    (
        r"NRT_RESOURCE|status=4\b|Allocation Failure|Failed to allocate",
        OutOfDeviceMemory,
        "The weights, a KV cache of {cache} tokens in {dtype} and the graphs "
        "do not fit in the device memory of {num_cores} cores",
        "lower {cache_flags}, raise --num-cores, or use --quantize int8.",
    ),
    (
        r"status=1003\b|Numerical Error",
        SetupError,
        "The device computed a NaN in {dtype}, and the runtime stopped the call",
        "use --dtype bfloat16 in place of float16, which overflows, and check the weights for NaN.",
    ),
    (
        r"nrt_load_collectives",
        SetupError,
        "The {num_cores} cores could not set up their collectives, or the NEFF does not suit this runtime",
        f"install the aws-neuronx-collectives of your SDK release, unset {MEETING_POINT}, and see that "
        "`neuron-shard doctor` passes. If the artifact comes from another SDK, export it again.",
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
        r"nrt_execute failed with status=(2|1002)\b",
        SetupError,
        "The runtime refused a graph's inputs or outputs",
        "report this as a fault of neuron-shard. --neuron-runtime torch-neuronx may serve meanwhile.",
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
        "run `neuron-shard doctor` on the folder to have it named, and save the model again.",
    ),
    (
        r"^MemoryError|can't allocate memory",
        SetupError,
        "The host ran out of memory while reading the weights",
        "use a host with more memory, or raise the container's limit.",
    ),
)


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
            raise explain(error, config, engine) from error


def explaining(forward: Callable[_P, _R], config: ShardConfig, engine: str = LIBRARY) -> Callable[_P, _R]:
    """`explained` for the calls of a loaded model, since some faults of the set-up show only in a call."""

    def explained_call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        try:
            return forward(*arguments, **keywords)
        except Exception as error:
            raise explain(error, config, engine) from error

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


def explain(error: Exception, config: ShardConfig, engine: str) -> SetupError:
    words, fields = _words(error), {**vars(config), "engine": engine}
    fields["cache"], fields["cache_flags"] = (
        (config.max_batch_total_tokens, "--max-batch-total-tokens")
        if engine != LIBRARY and config.max_batch_total_tokens
        else (
            f"{config.max_batch_size} x {config.max_total_tokens}",
            "--max-batch-size or --max-total-tokens",
        )
    )
    for pattern, kind, cause, fix in _KNOWN:
        if re.search(pattern, words):
            if kind is OutOfDeviceMemory and engine == LIBRARY and not config.few_graphs:
                fix += " --few-graphs makes some room too."
            return kind(f"{cause.format(**fields)} [{words}]", fix.format(**fields))
    logger.opt(exception=error).debug("{} failed", engine)
    return SetupError(
        f"{engine} failed on {config.model_dir} [{words}]",
        "run `neuron-shard doctor` with the same flags; LOG_LEVEL=debug shows the traceback.",
    )


def _words(error: Exception) -> str:
    """The error on one line, less the library's advice on its own API, which no user of ours can follow."""
    return " ".join(f"{type(error).__name__}: {error}".split()).partition(" Ensure that the model")[0]
