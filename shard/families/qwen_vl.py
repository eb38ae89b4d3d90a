"""The text models of Qwen2.5-VL and Qwen3-VL. On text, their RoPE of three axes is the plain one."""

from shard.families import decoder, qwen2, qwen3, qwen3_moe
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.mlp import GatedMlp

_QWEN2_5 = qwen2.DEFAULTS | {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}
_QWEN3 = qwen3.DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 5e5}
_QWEN3_MOE = qwen3_moe.DEFAULTS | {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}


def _dense(settings: Settings) -> Architecture:
    settings.require("use_sliding_window", False)
    parts = decoder.Parts(settings)
    return parts.model(parts.normed(parts.biased_attention()), parts.mlp(GatedMlp))


def _with_experts(settings: Settings) -> Architecture:
    settings.require("use_sliding_window", False)
    settings.require("norm_topk_prob", True)
    return qwen3_moe.build(settings)


QWEN2_5 = decoder.Family(_QWEN2_5, qwen2.build)
QWEN3 = decoder.Family(_QWEN3, _dense)
QWEN3_MOE = decoder.Family(_QWEN3_MOE, _with_experts)
