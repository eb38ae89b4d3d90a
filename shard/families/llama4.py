"""Llama 4's text model: RoPE within chunks, layers without it that see all, and experts with a shared one."""

from dataclasses import replace

from shard.families import decoder, mixtures
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention, pairs_apart
from shard.model.blocks.mlp import GatedMlp
from shard.model.weights import Rows, Stacks

DEFAULTS = decoder.DEFAULTS | {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 1,
    "use_qk_norm": True,
    "no_rope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "attn_temperature_tuning": True,
    "floor_scale": 8192,
    "attn_scale": 0.1,
}
_HOME = "feed_forward"


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings)
    mlp = mixtures.within(parts.mlp(GatedMlp), _HOME)
    router = mixtures.router(
        settings, "num_local_experts", module=f"{_HOME}.router", scoring="sigmoid", renormalises=False
    )
    stacks = Stacks(router.experts, f"{_HOME}.experts.gate_up_proj", f"{_HOME}.experts.down_proj", True)
    shared = mixtures.shared(mlp, f"{_HOME}.shared_expert", mlp.intermediate_size)
    experts = mixtures.mixture(
        replace(mlp, stacks=stacks), router, f"{_HOME}.experts", scales_input=True, shared=shared
    )
    dense = replace(mlp, intermediate_size=settings.count("intermediate_size_mlp"))
    numbers, step = range(settings.num_layers), settings.count("interleave_moe_layer_step")
    listed = settings.layer_numbers("moe_layers")
    sparse = numbers[step - 1 :: step] if listed is None else listed
    return parts.model(_mixers(settings, parts), [experts if index in sparse else dense for index in numbers])


def _mixers(settings: Settings, parts: decoder.Parts) -> list[Attention]:
    plain = parts.biased_attention()
    size = Settings({"head_dim": plain.head_dim}, {}).count("head_dim", most=4096)
    order = Rows(size, pairs_apart(size))
    turning = replace(plain, rows=(order, order, None))
    if settings.switch("use_qk_norm"):
        # It follows RoPE, and so takes RoPE's magnitude off again.
        magnitude = parts.ropes[0].magnitude
        norm = replace(
            parts.norm.weightless("q_norm", size),
            epsilon=parts.norm.epsilon / magnitude**2,
            offset=1 / magnitude,
        )
        turning = replace(turning, head_norms=(norm, replace(norm, role="k_norm")))
    key = "attn_temperature_tuning"  # for which the first configs have a number
    grows = settings.get(key) if type(settings.get(key)) is int else settings.switch(key)
    rate = settings.number_or_zero("attn_scale") if grows else 0.0
    still = replace(
        plain, rope=None, growth_rate=rate, growth_period=settings.count("floor_scale"), growth_lead=1
    )
    # Despite its name, no_rope_layers holds 1 for a layer that has RoPE.
    interval, chunk = (
        settings.count("no_rope_layer_interval"),
        settings.optional_count("attention_chunk_size"),
    )
    turns = settings.switches("no_rope_layers") or [
        (index + 1) % interval != 0 for index in range(settings.num_layers)
    ]
    kinds = {"full_attention": None} | ({"chunked_attention": chunk} if chunk else {})
    windows = settings.chosen("layer_types", kinds, lambda index: chunk if turns[index] else None)
    return [
        replace(turning if has_rope else still, window=window, is_chunked=bool(window))
        for has_rope, window in zip(turns, windows, strict=True)
    ]


FAMILY = decoder.Family(DEFAULTS, build)
