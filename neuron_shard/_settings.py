"""Keyword arguments as the command's flags and variables, so that one table checks both."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from launcher.settings.flags import Typed
from launcher.settings.private import NAMES
from launcher.settings.resolve import resolve
from launcher.settings.setting import Setting
from launcher.settings.table import BY_NAME, TABLE
from shard.types import SetupError

_VLLM_NAMES = {
    "data_parallel_size": "replicas",
    "device": "backend",
    "download_dir": "hub_cache",
    "enable_prefix_caching": "prefix_caching",
    "hf_token": "token",
    "max_logprobs": "max_top_n_tokens",
    "max_model_len": "max_total_tokens",
    "max_num_seqs": "max_batch_size",
    "quantization": "quantize",
    "tensor_parallel_size": "num_cores",
}
_FOR_GPUS = {
    *("cpu_offload_gb", "disable_custom_all_reduce", "enforce_eager", "gpu_memory_utilization", "swap_space")
}
_ADVICE = {
    "max_num_batched_tokens": "use `prefill_chunk_tokens`",
    "model_id": "give the model as the first argument",
    "runner": "leave it out, as the model's files name its task, or use `task`",
    "seed": "give it to SamplingParams",
    "tokenizer": "the tokenizer is the model's own, and `tokenizer_config_path` changes its template",
}
_KEYWORDS = {flag[2:].replace("-", "_"): row.name for row in TABLE for flag in row.flags if flag[1] == "-"}
_FLAG = re.compile(r"`[^`]*`|(?<![\w-])--([a-z][a-z-]*)")


class Launch(NamedTuple):
    flags: list[Typed]
    variables: dict[str, str]  # for the settings that have no flag
    notes: list[str]


def launch_of(model: object, keywords: Mapping[str, object]) -> Launch:
    """Raises SetupError."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
        raise SetupError("No model was given", "pass a hub id or a folder as the first argument")
    flags, variables = [Typed("--model-id", os.fspath(model))], {}
    keywords = dict(keywords)
    notes = [f"Ignoring {each}. It concerns GPUs." for each in keywords if each in _FOR_GPUS]
    if keywords.pop("enable_lora", False):  # the program may read any folder itself
        keywords.setdefault("adapter_root", os.sep)
    for keyword, value in keywords.items():
        if keyword in _FOR_GPUS:
            continue
        row, text = _row_of(keyword), _text(value)
        if value is not None and row.flags:
            flags.append(Typed(row.flags[0], text))
        elif value is not None:
            variables[row.variables[0]] = text
    settings = resolve(flags, {**os.environ, **variables}, NAMES)
    return Launch(flags, variables, [*notes, *map(with_keywords, dict.fromkeys(settings.notes))])


def with_keywords(message: str) -> str:
    """Spells each of our flags as a keyword, except inside a quoted command."""

    def respelt(match: re.Match[str]) -> str:
        name = _KEYWORDS.get((match[1] or "").replace("-", "_"))
        return "model" if name == "model_id" else name if name in NAMES else match[0]

    return _FLAG.sub(respelt, message)


def _row_of(keyword: str) -> Setting:
    name = _VLLM_NAMES.get(keyword) or _KEYWORDS.get(keyword, keyword)
    if name in NAMES and keyword not in _ADVICE:
        return BY_NAME[name]
    if name in BY_NAME and keyword not in _ADVICE:
        raise SetupError(f"`{keyword}` is for a server, and an LLM opens no port", "leave it out")
    close = difflib.get_close_matches(keyword, [*NAMES, *_VLLM_NAMES, "enable_lora"], n=1, cutoff=0.8)
    listed = "leave it out. `neuron-shard batch --help` lists the settings"
    raise SetupError(
        f"`{keyword}` is not a setting", _ADVICE.get(keyword) or (f"use `{close[0]}`" if close else listed)
    )


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}={each}" for name, each in value.items())
    if isinstance(value, list | tuple | set):
        return ",".join(map(str, value))
    return str(value)
