"""Turns what neuronx-cc wrote as it failed into a cause and a fix. The codes are those of AWS's documents."""

import os
import re
import signal
import subprocess

from shard.artifact.cache import DISK_IS_FULL
from shard.backends.neuron.runtime import COMPILER_FLAGS
from shard.types import SetupError

_LONGEST_WORDS = 1000
_OTHER_ENGINE = "The other --neuron-engine may compile meanwhile."
# How neuronx-cc, or the Python around it, reports that it was killed.
_KILLED = r"forcibly killed|SIGKILL|(?:status|code|returned) (?:-9|137|247)\b|\bMemoryError|bad_alloc"
_DISK_IS_FULL = "|".join(DISK_IS_FULL)
# (pattern, what the compiler did, fix). The first match wins.
_KINDS = (
    (
        r"EBVF030|EVRF007|EXTP004|Too many instructions",
        "reached its limit of instructions",
        f"add -O1 to {COMPILER_FLAGS}, lower --max-batch-size or --max-total-tokens, or raise --num-cores.",
    ),
    (
        r"XCG815|EOOM00[12]|EVRF009|EXSP001",
        "needs more than a core's 16 GiB",
        "lower --max-batch-size or --max-total-tokens, raise --num-cores, or use --quantize int8.",
    ),
    (
        r"EARG001|unrecognized arguments|error: argument",
        "refused its arguments",
        f"correct {COMPILER_FLAGS}; `neuronx-cc compile --help` lists the flags of your release.",
    ),
    (
        r"EVRF0(?:35|6[0-3])",
        "refused to narrow an integer",
        f"leave --implicit-integer-downcast out of {COMPILER_FLAGS}; if it is not there, report this.",
    ),
    (
        r"ESPP004|ESPP047|EVRF00[45]|EVRF05[12]",
        "lacks a data type",
        f"use --dtype bfloat16, and leave --auto-cast-type out of {COMPILER_FLAGS}.",
    ),
    (
        r"EUOC002|EVRF001|EHCA005|EVRF015|EVRF059|EVRF065",
        "lacks an operation",
        f"install the SDK that `neuron-shard doctor` names, and report this. {_OTHER_ENGINE}",
    ),
    (
        r"NCC_E[A-Z]{3}\d{3}",
        "found a fault",
        f"no setting causes this, so report it as a fault of neuron-shard. {_OTHER_ENGINE}",
    ),
    (
        r"NCC_I[A-Z]{3}\d{3}|Internal (?:\w+ )?error|terminated abnormally",
        "had an internal error",
        f"try -O1 in {COMPILER_FLAGS}, another --max-batch-size or --num-cores, or another SDK release, and "
        "report it at github.com/aws-neuron/aws-neuron-sdk.",
    ),
)


class HostExhausted(SetupError):
    """The same graph may compile at the next try."""


def compiler_words(error: Exception) -> str:
    """A failed command's error quotes only the command line. The cause is somewhere in its output."""
    if not (isinstance(error, subprocess.CalledProcessError) and error.stderr):
        return f"{type(error).__name__}: {error}"
    said = re.sub(r"^Failed compilation with \[.*?\]:", "", os.fsdecode(error.stderr))
    patterns = (_KILLED, _DISK_IS_FULL, *(pattern for pattern, _, _ in _KINDS))
    if found := next(filter(None, (re.search(pattern, said) for pattern in patterns)), None):
        start = max(said.rfind("\n", 0, found.start()) + 1, found.start() - _LONGEST_WORDS // 4)
        said = said[start : start + _LONGEST_WORDS]
    return f"neuronx-cc returned {error.returncode}: {' '.join(said.split())[-_LONGEST_WORDS:]}"


def ending_words(exit_code: int) -> str:
    ending = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
    return f"a compile worker ended with {ending}"


def compiler_failed(graph: str, words: str, workers: int) -> SetupError:
    if re.search(_KILLED, words):
        fewer = f"use fewer than {workers} compile workers, " if workers > 1 else ""
        return HostExhausted(
            f"The compiler was killed on the graph {graph}, most likely because the host ran out of memory "
            f"[{words}]",
            f"{fewer}lower --max-total-tokens, or export on a host with more memory "
            "(it needs no Neuron device).",
        )
    if re.search(_DISK_IS_FULL, words):
        cause = f"The Neuron compiler ran out of disk space on the graph {graph} [{words}]"
        return HostExhausted(cause, "free some, or point TMPDIR at a larger disk.")
    unknown = "failed", f"read its output above, and try other shapes or {COMPILER_FLAGS}."
    what, fix = next(((what, fix) for pattern, what, fix in _KINDS if re.search(pattern, words)), unknown)
    return SetupError(f"The Neuron compiler {what} on the graph {graph} [{words}]", fix)
