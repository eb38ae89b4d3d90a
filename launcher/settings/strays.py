"""Variables outside the table: those that others read, and those that were meant for a setting."""

import difflib
import os
import re
from collections.abc import Mapping

from launcher.settings.setting import Group
from launcher.settings.table import TABLE
from shard.environment import path_variable, variable

# Read by the SDK, the hub library or our children, none of which would remove a pair of quotes.
_PATHS = (
    *("NEURON_SHARD_CACHE", "NEURON_SHARD_PEERS", "NEURON_SHARD_HOST_ROOT", "NEURON_COMPILE_CACHE_URL"),
    *("HF_HOME", "HF_XET_CACHE", "TMPDIR"),
)
_VALUES = (
    *("NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES", "NEURON_RT_EXEC_TIMEOUT", "OMP_NUM_THREADS"),
    *("HF_ENDPOINT", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_ENABLE_HF_TRANSFER"),
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
)
_PREFIX = re.compile(r"^(NEURON_SHARD|HF|TGI|SM_ON|SM|OPTION)_")
_LONGEST_NAME = 100


def tidy_environment() -> None:
    """Clean this process's variables once, for every library and child that reads them later."""
    tidied = {name: path_variable(name) for name in _PATHS} | {name: variable(name) for name in _VALUES}
    # Quotes within the compiler's flags are its own.
    if not {'"', "'"} & set(flags := variable("NEURON_CC_FLAGS")):
        tidied["NEURON_CC_FLAGS"] = flags
    for name, value in tidied.items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def misspelt_variables(environ: Mapping[str, str]) -> list[str]:
    """A note for each variable that nothing reads and that looks meant for one of our settings."""
    known = {name: row for row in TABLE for name in row.variables + row.fallbacks}
    by_stem = {_stem(name): name for name in reversed([*known, _PATHS[0]])}
    notes = []
    for name, text in environ.items():
        # Kubernetes sets tcp:// variables for a service that is named neuron-shard.
        if name in (*known, *_PATHS, *_VALUES) or text.startswith("tcp://") or len(name) > _LONGEST_NAME:
            continue
        clean, meant = _clean(name), None
        if clean in known and "_" in clean:
            meant = clean
        elif _PREFIX.match(clean) or clean.startswith("MAX_"):
            close = difflib.get_close_matches(_stem(clean), by_stem, n=1, cutoff=0.88)
            meant = by_stem[close[0]] if close else None
        elif "_" in clean and (row := known.get(by_stem.get(clean, ""))):
            meant = by_stem[clean] if row.group in (Group.SHAPE, Group.SHARD) else None
        shown = name if name.isascii() and name.isidentifier() else ascii(name)
        if meant:
            notes.append(f"{shown} is not a setting. Did you mean {meant}?")
        elif clean.startswith("HF_MAX_"):
            notes.append(f"{shown} is not a setting. `neuron-shard --help` lists the limits.")
    return notes


def _clean(name: str) -> str:
    return re.sub(r"[^A-Z0-9_]", "", name.upper().replace("-", "_"))


def _stem(name: str) -> str:
    return _PREFIX.sub("", name)
