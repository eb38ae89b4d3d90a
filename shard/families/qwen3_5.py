"""Qwen3-Next, and Qwen3.5 to 3.8: the gated delta rule in most layers, and gated attention in the rest."""

from dataclasses import replace

from shard.families import decoder, qwen3_moe
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.base import Block
from shard.model.blocks.gated_attention import GatedAttention
from shard.model.blocks.gated_delta import GatedDelta
from shard.model.blocks.mlp import GatedMlp
from shard.model.weights import Rows

_DENSE = decoder.DEFAULTS | {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE = _DENSE | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_NEXT = _MOE | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}


def _mixers(settings: Settings, parts: decoder.Parts, is_stored_by_key: bool) -> list[Block]:
    settings.require("attn_output_gate", True)
    settings.require("output_gate_type", "swish", "silu")
    settings.require("use_sliding_window", False)
    plain = parts.normed(parts.biased_attention())
    size = plain.head_dim  # each head of q_proj has its query, and then its gate
    attention = decoder.extended(
        replace(plain, rows=(Rows(2 * size, range(size)), None, None)),
        GatedAttention,
        gate_module="self_attn.q_proj",
        gate_rows=Rows(2 * size, range(size, 2 * size)),
        gate_bias=plain.qkv_bias,
    )
    delta = GatedDelta(
        hidden_size=plain.hidden_size,
        norm=plain.norm,
        module="linear_attn",
        key_heads=settings.divisor("linear_num_key_heads", settings.count("linear_num_value_heads")),
        value_heads=settings.count("linear_num_value_heads"),
        key_dim=settings.count("linear_key_head_dim"),
        value_dim=settings.count("linear_value_head_dim"),
        taps=decoder.read_taps(settings, "linear_conv_kernel_dim"),
        mixer_activation=decoder.read_activation(settings, "hidden_act"),
        output_epsilon=parts.norm.epsilon,
        is_stored_by_key=is_stored_by_key,
    )
    blocks: dict[str, Block] = {"linear_attention": delta, "full_attention": attention}
    interval = settings.count("full_attention_interval")
    return settings.chosen(
        "layer_types", blocks, lambda index: delta if (index + 1) % interval else attention
    )


def _dense(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings, norm_offset=1.0, partial_rotary=True)
    return parts.model(_mixers(settings, parts, False), parts.mlp(GatedMlp))


def _with_experts(settings: Settings, is_next: bool = False) -> Architecture:
    if not is_next:  # Qwen3.5 has lost these switches
        settings.require("norm_topk_prob", True)
        settings.require("decoder_sparse_step", 1)
        settings.require("mlp_only_layers", [])
    parts = decoder.Parts(settings, norm_offset=1.0, partial_rotary=True)
    return parts.model(_mixers(settings, parts, is_next), qwen3_moe.feed_forwards(settings, parts, True))


DENSE = decoder.Family(_DENSE, _dense)
MOE = decoder.Family(_MOE, _with_experts)
NEXT = decoder.Family(_NEXT, lambda settings: _with_experts(settings, is_next=True))
