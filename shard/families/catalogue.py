"""Which file describes which model_type."""

from dataclasses import replace

from shard.families import (
    arcee,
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
from shard.families.settings import Config, Settings
from shard.model.architecture import Architecture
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
    "arcee": arcee.FAMILY,
}
# The text model's family where text_config does not name one.
_TEXT_FAMILY = {"gemma3": "gemma3_text", "mistral3": "mistral", "llava": "llama", "llava_next": "llama"}
_TIE = "tie_word_embeddings"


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
    (model := family.build(settings)).check_computable()
    return replace(model, unimplemented=tuple(dict.fromkeys(settings.unimplemented)))


def text_config(config: Config) -> Config:
    """The part of a config.json that describes its text model. Text alone never reaches a vision tower."""
    wrapper = str(config.get("model_type"))
    if wrapper not in _TEXT_FAMILY or not config.get("text_config"):
        return config
    text = {"model_type": _TEXT_FAMILY[wrapper]} | Settings(config, {}).section("text_config")
    if wrapper == "gemma3":  # transformers caps the logits only in the text-only class
        text["final_logit_softcapping"] = None
    if wrapper in ("gemma3", "mistral3"):
        text[_TIE] = config.get(_TIE, text.get(_TIE, True))
    elif config.get(_TIE):
        text[_TIE] = True
    return text
