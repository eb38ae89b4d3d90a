"""What an adapter_config.json means to peft, and the settings that make an adapter more than B x A."""

import math
import re
from typing import Any

from shard.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_KINDS
from shard.families.value_types import COUNT, NUMBER, TEXT, Kind, check_kinds
from shard.types import SetupError

MERGE_INSTEAD = "pass it as --model-id, which merges it into its base model and serves it alone."

_INEXACT = {
    "use_dora": "DoRA also rescales the base weights",
    "modules_to_save": "it replaces whole modules of the base model",
    "lora_bias": "it adds a trained bias",
    "trainable_token_indices": "it retrains rows of the embedding",
    "layer_replication": "it repeats layers of the base model",
    "alora_invocation_tokens": "it applies only after certain tokens",
    "target_parameters": "it adapts bare parameters",
}
# peft switches each variant on with a setting named use_* or *_config. These leave the product as it is.
_HARMLESS = {"use_rslora"} | {
    f"{name}_config" for name in ("astra", "corda", "eva", "loftq", "lora_ga", "megatron", "runtime")
}
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


def _one_or_more(kind: type, wording: str) -> Kind:
    return Kind(
        lambda value: all(type(item) is kind for item in _listed(value)), f"{wording} or a list of them"
    )


_MORE_KINDS = {
    "target_modules|exclude_modules|layers_pattern": _one_or_more(str, "a string"),
    "layers_to_transform": _one_or_more(int, "a whole number"),
    "base_model_name_or_path": TEXT,
}


class LoraSettings:
    """Modules go by their dotted names in the base model, such as model.layers.0.self_attn.q_proj."""

    def __init__(self, content: dict[str, Any]) -> None:
        self._given = given = {name: value for name, value in content.items() if value is not None}
        if given.get("peft_type") != "LORA":
            raise SetupError(
                f"{ADAPTER_CONFIG} has peft_type={given.get('peft_type')!r}, not 'LORA'",
                "merge it with peft and pass the merged folder as --model-id.",
            )
        if given.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
            raise SetupError(
                f"{ADAPTER_CONFIG} has task_type={given['task_type']!r}: it is not for text generation",
                "pass an adapter that was trained as CAUSAL_LM.",
            )
        check_kinds(given, ADAPTER_CONFIG, ADAPTER_KINDS | _MORE_KINDS)
        check_kinds(given.get("rank_pattern", {}), "rank_pattern", {".*": COUNT})
        check_kinds(given.get("alpha_pattern", {}), "alpha_pattern", {".*": NUMBER})
        self._refuse_variants()
        self.base: str = given.get("base_model_name_or_path", "").strip()
        self.revision = str(given.get("revision", "")).strip()

    def rank(self, module: str) -> int:
        return int(self._by_pattern("rank_pattern", module, "r"))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._given.get("use_rslora") else rank
        return self._by_pattern("alpha_pattern", module, "lora_alpha") / divisor

    def targets(self, module: str) -> bool | None:
        """Whether peft adapts this projection. None where that is left to peft's default for the family."""
        if self._names("exclude_modules", module):
            return False
        targets = self._given.get("target_modules")
        if targets is None:
            return None
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or self._names("target_modules", module)
        return module in targets or (self._names("target_modules", module) and self._in_layers(module))

    def _refuse_variants(self) -> None:
        for name, value in self._given.items():
            if value and is_variant(name):
                reason = _INEXACT.get(name, "that is a variant of LoRA which we do not implement")
                raise SetupError(f"{ADAPTER_CONFIG} has {name}={value!r:.200}: {reason}", MERGE_INSTEAD)
        init = self._given.get("init_lora_weights")
        if str(init).lower() not in _INITS_THAT_KEEP_THE_BASE:
            raise SetupError(
                f"{ADAPTER_CONFIG} has init_lora_weights={init!r:.80}, which changed base weights",
                "convert it with peft's save_pretrained(path_initial_model_for_weight_conversion=...), or "
                + MERGE_INSTEAD,
            )

    def _by_pattern(self, setting: str, module: str, otherwise: str) -> float:
        patterns: dict[str, float] = self._given.get(setting, {})
        for pattern, value in patterns.items():
            if value is not None and _match(setting, rf"(.*\.)?({pattern})", module):
                return value
        return float(self._given.get(otherwise, 8))  # peft's default for both

    def _names(self, setting: str, module: str) -> bool:
        """A string is a pattern for the whole name, and a list holds endings of names."""
        value = self._given.get(setting, [])
        if isinstance(value, str):
            return bool(_match(setting, value, module))
        return any(f".{module}".endswith(f".{ending}") for ending in value)

    def _in_layers(self, module: str) -> bool:
        layers = _listed(self._given.get("layers_to_transform", []))
        for container in _listed(self._given.get("layers_pattern") or "[^.]*") if layers else ():
            if found := _match("layers_pattern", rf"(?:.*?\.)?{container}\.(?P<layer>\d+)\..*", module):
                return int(found["layer"]) in layers
        return not layers


def is_variant(setting: str) -> bool:
    """Whether the setting, when it is on, makes the adapter more than a product of two matrices."""
    is_switch = setting.startswith("use_") or setting.endswith("_config")
    return setting in _INEXACT or (is_switch and setting not in _HARMLESS)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _match(setting: str, pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise SetupError(
            f"{setting} in {ADAPTER_CONFIG} is not a valid regular expression: {error.msg}",
            "use the file that peft saved with the adapter.",
        ) from error
