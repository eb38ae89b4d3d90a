"""A folder that holds only a LoRA or QLoRA adapter."""

import os
from dataclasses import dataclass

from shard.checkpoint.headers import read_header
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.source import Source
from shard.checkpoint.value_types import COUNT, LIST, NUMBER, OBJECT, SWITCH, check_kinds
from shard.files import some
from shard.types import SetupError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_BASE_KEY = "base_model_name_or_path"
ADAPTER_KINDS = {
    "r": COUNT,
    "lora_alpha|lora_dropout": NUMBER,
    "use_rslora|use_dora|fan_in_fan_out|lora_bias": SWITCH,
    "modules_to_save": LIST,
    "rank_pattern|alpha_pattern": OBJECT,
}


def adapter_weights(source: Source) -> str:
    """The name of the file that holds the adapter's tensors."""
    weights = next(filter(source.has, ADAPTER_WEIGHTS), None)
    if weights is None:
        raise SetupError(
            f"{source.name} has {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS[0]}; "
            f"it holds {some(source.names(), 8)}",
            "copy the adapter's weights into it.",
        )
    return weights


@dataclass(frozen=True)
class Adapter:
    source: Source
    weights: str
    base: Source

    @classmethod
    def open(cls, source: Source, access: HubAccess) -> "Adapter":
        settings = source.json(ADAPTER_CONFIG)
        where = f"{source.name}/{ADAPTER_CONFIG}"
        if settings.get("peft_type") != "LORA":
            raise SetupError(
                f"{where} has peft_type={settings.get('peft_type')!r}, and only LORA adapters are merged",
                'if it is one, write "LORA". Otherwise merge it with peft and pass the merged folder.',
            )
        check_kinds(settings, where, ADAPTER_KINDS)
        if settings.get("task_type") not in (None, "CAUSAL_LM"):
            raise SetupError(
                f"{where} has task_type={settings['task_type']!r}: it is not for text generation",
                "pass an adapter that was trained as CAUSAL_LM.",
            )
        weights = adapter_weights(source)
        base, revision = settings.get(_BASE_KEY), settings.get("revision")
        set_base = f"set {_BASE_KEY} in {ADAPTER_CONFIG} to the base model's hub id or folder."
        if not isinstance(base, str) or not base.strip():
            raise SetupError(f"{where} does not name its base model", set_base)
        base = base.strip()
        if source.snapshot is None and os.path.isdir(source.folder / base):
            base = str((source.folder / base).resolve())
        try:
            return cls(source, weights, Source.open(base, str(revision) if revision else None, access))
        except SetupError as error:
            raise SetupError(
                f"{source.name} is an adapter, and its base model is out of reach. {error.cause}",
                f"{error.fix} Or {set_base}",
            ) from error

    def check_weights(self) -> None:
        if not any(tensor.size for tensor in read_header(self.source.path(self.weights)).values()):
            raise SetupError(
                f"{self.source.name}/{self.weights} holds no tensors with data",
                "save the adapter again, gathering its weights first if it was trained sharded.",
            )
