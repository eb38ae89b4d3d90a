"""What the batched decoder serves, told without torch so that the launcher can ask too."""

from shard import families
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.files import some
from shard.types import SetupError

FAMILIES = tuple(name for name in families.FAMILIES if name != "mixtral")


def unsupported_feature(spec: ModelSpec, config: ShardConfig) -> str | None:
    """What would keep the batched decoder from matching transformers on this model, if anything."""
    model = spec.architecture
    if model is None or model.family not in FAMILIES:
        return f"the {spec.model_type} family"
    if config.trust_remote_code and "AutoModelForCausalLM" in (spec.raw.get("auto_map") or {}):
        return "the model's own code"
    if spec.raw.get("quantization_config"):
        return "quantised weights"
    if model.unimplemented:
        return " and ".join(model.unimplemented)
    if not is_supported(spec, config.max_total_tokens):
        return f"{model.ropes[0].kind} RoPE past {model.max_length} tokens, which --max-total-tokens allows"
    return None


def is_supported(spec: ModelSpec, positions: int) -> bool:
    """Whether `rope.rotations` gives what transformers does for sequences of up to this length."""
    model = spec.architecture
    if model is None or any("RoPE" in entry or "rotary" in entry for entry in model.unimplemented):
        return False
    return positions <= (model.max_length or positions)


def check_takes_adapters(spec: ModelSpec, config: ShardConfig) -> None:
    if config.lora_adapters and (feature := unsupported_feature(spec, config)):
        raise SetupError(
            f"The adapters {some([name for name, _ in config.lora_adapters])} cannot be served: only the "
            f"batched decoder applies adapters per request, and it lacks {feature}",
            "leave out --lora-adapters, and pass one adapter as --model-id to merge it into its base.",
        )
