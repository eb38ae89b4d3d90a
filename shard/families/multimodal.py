"""Checkpoints that hold a text model beside a vision tower. Text alone never reaches the tower."""

from shard.families.settings import Config, Settings

# The text model's family where text_config does not name one.
_TEXT_FAMILY = {"gemma3": "gemma3_text", "mistral3": "mistral", "llava": "llama", "llava_next": "llama"}
_TIE = "tie_word_embeddings"


def text_config(config: Config) -> Config:
    """The part of a config.json that describes its text model: all of it, unless it is multimodal."""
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
