"""Which file describes which model_type."""

from dataclasses import replace

from shard.families import (
    gemma,
    gemma2,
    gemma3,
    granite,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    smollm3,
)
from shard.families.architecture import Architecture
from shard.families.multimodal import text_config
from shard.families.settings import Config, Settings
from shard.types import SetupError

FAMILIES = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "mixtral": mixtral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "phi3": phi3.FAMILY,
    "gemma": gemma.FAMILY,
    "gemma2": gemma2.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "granite": granite.FAMILY,
    "smollm3": smollm3.FAMILY,
}


def describe(config: Config) -> Architecture | None:
    """The model that a config.json describes, or None for a family that has no file here."""
    architecture = outline(config)
    if architecture and architecture.unimplemented:
        raise SetupError(
            f"config.json sets {' and '.join(architecture.unimplemented)}, which neuron-shard's own "
            f"{architecture.family} decoder does not implement",
            "choose a model without that setting, or pass --backend cpu to run it through transformers.",
        )
    return architecture


def outline(config: Config) -> Architecture | None:
    """As `describe`, but what we do not implement is only listed. The sizes and tensors still hold."""
    text = text_config(config)
    family = FAMILIES.get(str(text.get("model_type")))
    if family is None:
        return None
    settings = Settings(text, family.defaults)
    return replace(family.build(settings), unimplemented=tuple(dict.fromkeys(settings.unimplemented)))
