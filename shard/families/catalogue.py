"""Which file describes which model_type."""

from dataclasses import replace

from shard.families import (
    arcee,
    gemma,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    granite4,
    laguna,
    lfm2,
    llama,
    llama4,
    ministral3,
    mistral,
    mixtral,
    muse_glimmer,
    nemotron_h,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen_vl,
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
    "qwen2_5_vl_text": qwen_vl.QWEN2_5,
    "qwen3_vl_text": qwen_vl.QWEN3,
    "qwen3_vl_moe_text": qwen_vl.QWEN3_MOE,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_5.NEXT,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "gemma4_text": gemma4.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "ministral3": ministral3.FAMILY,
    "olmo3": olmo3.FAMILY,
    "muse_glimmer_text": muse_glimmer.FAMILY,
    "glm4_moe": glm4_moe.FULL,
    "glm4_moe_lite": glm4_moe.LITE,
    "laguna": laguna.FAMILY,
    "nemotron_h": nemotron_h.FAMILY,
    "granitemoehybrid": granite4.FAMILY,
    "lfm2": lfm2.FAMILY,
    "llama4_text": llama4.FAMILY,
}
# The text model's family where text_config does not name one.
_TEXT_FAMILY = {"mistral3": "mistral", "llava": "llama", "llava_next": "llama"} | {
    family.removesuffix("_text"): family for family in FAMILIES if family.endswith("_text")
}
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
    if wrapper == "qwen2_5_vl" and not config.get("text_config"):  # as Qwen published it
        return config | {"model_type": _TEXT_FAMILY[wrapper]}
    if wrapper not in _TEXT_FAMILY or not config.get("text_config"):
        return config
    text = {"model_type": _TEXT_FAMILY[wrapper]} | Settings(config, {}).section("text_config")
    if wrapper == "gemma3":  # transformers caps the logits only in the text-only class
        text["final_logit_softcapping"] = None
    if wrapper in ("gemma3", "gemma4", "mistral3"):
        text[_TIE] = config.get(_TIE, text.get(_TIE, True))
    elif config.get(_TIE):
        text[_TIE] = True
    elif wrapper == "qwen3_vl_moe":  # its text's default is never used
        text[_TIE] = False
    return text
