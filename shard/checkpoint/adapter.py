"""A folder that holds only a LoRA or QLoRA adapter."""

from dataclasses import dataclass
from pathlib import Path

from shard.checkpoint.base_model import is_base, local_base
from shard.checkpoint.headers import read_header
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.source import Source
from shard.checkpoint.weights import has_weights
from shard.families.value_types import COUNT, LIST, NUMBER, OBJECT, SWITCH, check_kinds
from shard.system.files import some
from shard.types import SetupError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MERGE_CHANGES = "changes.json"  # beside merged weights: where their config differs from the base's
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
            f"copy the adapter's weights into it. If it holds the merged model, remove {ADAPTER_CONFIG}.",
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
                "pass an adapter that was trained as CAUSAL_LM. For question answering, save the result of "
                "peft's merge_and_unload() into a new folder.",
            )
        weights = adapter_weights(source)
        named = settings.get(_BASE_KEY)
        named = named.strip() if isinstance(named, str) else ""
        is_whole = source.has("config.json") and has_weights(source)
        if is_whole and source.snapshot is None:
            return cls(source, weights, _own_base(source, named))
        set_base = f"set {_BASE_KEY} in {ADAPTER_CONFIG} to the base model's hub id or folder."
        if not named:
            raise SetupError(f"{where} does not name its base model", set_base)
        own_name = source.on_hub.repository if source.on_hub else source.name
        if is_whole and named.rstrip("/").lower() in (own_name.lower(), "."):
            return cls(source, weights, source)
        base, revision = str(local_base(named, source) or named), settings.get("revision")
        try:
            return cls(source, weights, Source.open(base, str(revision) if revision else None, access))
        except SetupError as error:
            merged = f" If its own weights are the merged model, serve a copy without {ADAPTER_CONFIG}."
            raise SetupError(
                f"{source.name} is an adapter, and its base model is out of reach. {error.cause}",
                f"{error.fix} Or {set_base}{merged if is_whole else ''}",
            ) from error

    def check_weights(self) -> None:
        if not any(tensor.size for tensor in read_header(self.source.path(self.weights)).values()):
            raise SetupError(
                f"{self.source.name}/{self.weights} holds no tensors with data",
                "save the adapter again, gathering its weights first if it was trained sharded.",
            )


def _own_base(source: Source, named: str) -> Source:
    """transformers 5 applies the adapter to the weights beside it, which may have it merged in already."""
    if not is_base(named, source, source):
        raise SetupError(
            f"{source.name} has full weights and an adapter that was made for {named!r:.200}, and nothing "
            "shows that those weights are that base rather than the result of merging",
            f'if they are the base, set {_BASE_KEY} in {ADAPTER_CONFIG} to ".". If they are merged, '
            f"move {ADAPTER_CONFIG} out of the folder.",
        )
    return source


def adapter_files(folder: str) -> list[Path]:
    return [Path(folder, name) for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if Path(folder, name).exists()]
