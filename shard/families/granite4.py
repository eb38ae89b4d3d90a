"""Granite 4: Granite's scales, attention or Mamba-2 in each layer, and perhaps experts beside its MLP."""

from dataclasses import replace

from shard.families import decoder, granite, mixtures
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.base import Block
from shard.model.blocks.mamba import Mamba
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = granite.DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
_SPELLINGS = (  # IBM's names, and those within transformers
    (".router.layer.", ".router."),
    ("moe.experts.gate_up_proj", "moe.input_linear.weight"),
    ("moe.experts.down_proj", "moe.output_linear.weight"),
)


def build(settings: Settings) -> Architecture:
    settings.require("normalization_function", "rmsnorm")
    settings.require("position_embedding_type", "rope", "nope")
    parts = decoder.Parts(settings, has_rope=settings.get("position_embedding_type") == "rope")
    attention, inner = parts.biased_attention(), settings.count("mamba_expand") * parts.norm.size
    kinds = {"mamba": True, "linear_attention": True, "attention": False, "full_attention": False}
    are_mamba = settings.chosen(
        settings.first_given("layers_block_type", "layer_types"), kinds, lambda _: True
    )
    mixers: list[Block] = [attention] * settings.num_layers
    if any(are_mamba):
        heads = settings.divisor("mamba_n_heads", inner)
        settings.require("mamba_d_head", "auto", inner // heads)
        least, most = settings.limits("time_step_limit")
        mamba = Mamba(
            hidden_size=attention.hidden_size,
            norm=attention.norm,
            module="mamba",
            key_heads=settings.divisor("mamba_n_groups", heads),
            value_heads=heads,
            key_dim=settings.count("mamba_d_state"),
            value_dim=inner // heads,
            taps=decoder.read_taps(settings, "mamba_d_conv"),
            taps_bias=settings.switch("mamba_conv_bias"),
            mixer_bias=settings.switch("mamba_proj_bias"),
            mixer_activation=decoder.read_activation(settings, "hidden_act"),
            output_epsilon=parts.norm.epsilon,
            least_step=least,
            most_step=most,
        )
        mixers = [mamba if is_mamba else attention for is_mamba in are_mamba]
    model = parts.model(mixers, _feed_forward(settings, parts))
    return granite.scaled(settings, replace(model, spellings=_SPELLINGS))


def _feed_forward(settings: Settings, parts: decoder.Parts) -> Block:
    modules = tuple(f"shared_mlp.{side}_linear" for side in ("input", "input", "output"))
    mlp, width = parts.mlp(GatedMlp, modules=modules), settings.count("shared_intermediate_size")
    if settings.get("num_local_experts") == 0:
        return replace(mlp, intermediate_size=width)
    router = mixtures.router(settings, "num_local_experts", module="block_sparse_moe.router.layer")
    return mixtures.mixture(
        mlp, router, "block_sparse_moe.experts", shared=mixtures.shared(mlp, "shared_mlp", width)
    )


FAMILY = decoder.Family(DEFAULTS, build)
