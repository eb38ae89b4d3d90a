"""Variables outside the table: those that others read, and those that were meant for a setting."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from launcher.settings.setting import Group, Setting
from launcher.settings.table import TABLE
from shard.environment import path_variable, tidy, variable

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
# Without one of these, other weights or another template would answer, and the replies would look right.
CHOOSE_WHAT_ANSWERS = ("revision", "lora_adapters", "tokenizer_config_path")


class Stray(NamedTuple):
    name: str
    text: str
    row: Setting | None  # the setting that it seems to be meant for
    note: str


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


def misspelt_variables(environ: Mapping[str, str]) -> list[Stray]:
    """Each variable that nothing reads and that looks meant for one of our settings."""
    known = {name: row for row in TABLE for name in row.variables + row.fallbacks}
    by_stem = {_stem(name): name for name in reversed([*known, _PATHS[0]])}
    strays = []
    for name, text in environ.items():
        # Kubernetes sets tcp:// variables for a service that is named neuron-shard.
        if name in (*known, *_PATHS, *_VALUES) or text.startswith("tcp://") or len(name) > _LONGEST_NAME:
            continue
        clean, meant = _clean(name), None
        if clean in known and "_" in clean:
            meant = clean
        elif _PREFIX.match(clean) or clean.startswith(("MAX_", "LORA_")):
            close = difflib.get_close_matches(_stem(clean), by_stem, n=1, cutoff=0.88)
            meant = by_stem[close[0]] if close else None
        elif "_" in clean and (row := known.get(by_stem.get(clean, ""))):
            is_telling = row.group in (Group.SHAPE, Group.SHARD) or row.name in CHOOSE_WHAT_ANSWERS
            meant = by_stem[clean] if is_telling else None
        shown = name if name.isascii() and name.isidentifier() else ascii(name)
        if meant or clean.startswith("HF_MAX_"):
            hint = f"Did you mean {meant}?" if meant else "`neuron-shard --help` lists the limits."
            strays.append(
                Stray(shown, tidy(text), known.get(meant or ""), f"{shown} is not a setting. {hint}")
            )
    return strays


def _clean(name: str) -> str:
    return re.sub(r"[^A-Z0-9_]", "", name.upper().replace("-", "_"))


def _stem(name: str) -> str:
    return _PREFIX.sub("", name)
