"""Which format a checkpoint has, and which weights its tensors stand for."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from shard.checkpoint.quantised import awq, bnb, compressed, fp8, gptq, modelopt, mxfp4
from shard.checkpoint.quantised.keys import OTHER_CHECKPOINT, Settings
from shard.checkpoint.quantised.packed import Packed
from shard.checkpoint.quantised.shelf import RESTORE, Format, Shelf
from shard.families.settings import Config
from shard.types import SetupError

KEY = "quantization_config"
_KEYS = (KEY, "compression_config")  # compressed-tensors first wrote the second
_MODELOPT, _AUTO_GPTQ = SIDE_FILES = ("hf_quant_config.json", "quantize_config.json")
_READERS: dict[str, Callable[[Settings, str], Format]] = {
    "fp8": fp8.read,
    "fbgemm_fp8": fp8.read,
    "compressed-tensors": compressed.read,
    "awq": awq.read,
    "gptq": gptq.read,
    "mxfp4": mxfp4.read,
    "modelopt": modelopt.read,
    "bitsandbytes": bnb.read,
}
# These only serve to round activations and the KV cache, which we leave as they are.
_OF_ACTIVATIONS = re.compile(
    r"[._](input|output|activation)_(global_)?(scale|zero_point)$"
    r"|\.([qkv]|kv|prob)_(scale|zero_point)$|_proj\.[kv]_bias$"
)
_OF_WEIGHTS = re.compile(
    r"\.(qweight|qzeros|weight_packed|absmax|quant_map|SCB|act\.scales)$"
    r"|[._]weight_(global_)?scale(_2)?$|_scale_inv$|_proj_(blocks|scales)$"
)
_CONV1D = re.compile(r"\.(c_attn|c_proj|c_fc)\.weight$")  # GPT-2's, which quantisers make into linears


def with_quantisation(config: Config, side_file: Callable[[str], dict[str, Any]]) -> Config:
    """The config with its quantization_config at the top, wherever the checkpoint has that."""
    text = config.get("text_config")
    holders = (config, text) if isinstance(text, dict) else (config,)
    settings = next(
        (holder[key] for holder in holders for key in _KEYS if _is_quantisation(holder, key)), None
    )
    if not settings and (stated := side_file(_MODELOPT)):
        inner = stated.get("quantization")
        settings = {"quant_method": "modelopt"} | (inner if isinstance(inner, dict) else stated)
        if settings.get("quant_algo", "") is None:  # only the KV cache is quantised
            settings = None
    elif not settings and (stated := side_file(_AUTO_GPTQ)):
        settings = {"quant_method": "gptq"} | stated
    return without_quantisation(config) | {KEY: settings} if settings else config


def without_quantisation(config: Config) -> Config:
    """The config of the expanded model."""
    plain = {key: value for key, value in config.items() if not _is_quantisation(config, key)}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = without_quantisation(text)
    return plain


def _is_quantisation(holder: Config, key: str) -> bool:
    value = holder.get(key)
    return bool(value) and (
        key == KEY or (key in _KEYS and isinstance(value, dict) and "quant_method" in value)
    )


def format_of(config: Config, where: str) -> Format | None:
    """For a config from `with_quantisation`. Whatever we cannot expand exactly is refused."""
    if not (settings := config.get(KEY)):
        return None
    where = f"{KEY} of {where}"
    if not isinstance(settings, dict):
        raise SetupError(f"{where} is {settings!r:.200}", f"make {KEY} an object.")
    method = settings.get("quant_method")
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    elif method is None and "quant_algo" in settings:
        method = "modelopt"
    if (reader := _READERS.get(str(method).lower())) is None:
        raise SetupError(
            f"{where} sets quant_method={method!r:.200}, and we implement only {', '.join(_READERS)}",
            OTHER_CHECKPOINT,
        )
    return reader(settings, where)


class Unpacked(NamedTuple):
    """A checkpoint's tensors under the names that the unquantised model gives them."""

    plain: list[str]
    packed: dict[str, Packed]


def unpack(config: Config, shelf: Shelf) -> Unpacked:
    """It goes by what is stored, since a checkpoint's lists of unquantised modules follow no one rule."""
    quantised = format_of(config, shelf.where)
    packed = dict(quantised.find(shelf)) if quantised else {}
    if config.get("model_type") == "gpt2":
        packed |= {
            name: replace(each, is_turned=True) for name, each in packed.items() if _CONV1D.search(name)
        }
    parts = {part for each in packed.values() for part in each.parts}
    plain = [n for n in shelf.tensors if n not in parts and not (quantised and _OF_ACTIVATIONS.search(n))]
    for name in plain:
        module, _, ending = name.rpartition(".")
        is_beside_packed = module in packed or (f"{module}.weight" in packed and ending != "bias")
        if not (is_beside_packed or _OF_WEIGHTS.search(name)):
            continue
        if quantised:
            raise SetupError(
                f"{shelf.where} holds {name}, which is part of no weight in {quantised.title} as we know it",
                f"{RESTORE} If it is as published, {OTHER_CHECKPOINT}",
            )
        raise SetupError(f"{shelf.where} holds {name}, and its config.json has no {KEY}", RESTORE)
    return Unpacked(plain, packed)
