"""Nemotron 3 and Nemotron-H. A layer is one block: Mamba-2, attention without RoPE, experts or an MLP."""

from dataclasses import replace

from shard.families import decoder, mixtures
from shard.families.settings import Settings
from shard.model.architecture import Architecture, Embedding, Layer
from shard.model.blocks.base import Block
from shard.model.blocks.mamba import Mamba
from shard.model.blocks.mlp import Mlp
from shard.model.blocks.squared_relu import SquaredRelu

DEFAULTS = decoder.DEFAULTS | {
    "vocab_size": 131072,
    "intermediate_size": 21504,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "hybrid_override_pattern": "ME*-",
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}
_MOST_LAYERS = 1024
_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "moe": "E",
    "mlp": "-",
}


def build(settings: Settings) -> Architecture:
    settings.require("sliding_window")
    parts = decoder.Parts(settings, has_rope=False, epsilon_key="layer_norm_epsilon")
    norm, heads = parts.norm.like("block_norm", "norm"), settings.count("mamba_num_heads")
    least, most = settings.limits(settings.first_given("mamba_dt_limit", "time_step_limit"))
    mamba = Mamba(
        hidden_size=norm.size,
        norm=norm,
        module="mixer",
        key_heads=settings.divisor(settings.first_given("mamba_n_groups", "n_groups"), heads),
        value_heads=heads,
        key_dim=settings.count("ssm_state_size"),
        value_dim=settings.count("mamba_head_dim"),
        taps=decoder.read_taps(settings, settings.first_given("mamba_d_conv", "conv_kernel")),
        taps_bias=settings.switch(settings.first_given("mamba_conv_bias", "use_conv_bias")),
        mixer_bias=settings.switch("use_bias"),
        mixer_activation=decoder.read_activation(settings, "mamba_hidden_act"),
        output_epsilon=norm.epsilon,
        least_step=least,
        most_step=most,
    )
    attention = replace(parts.attention, norm=norm, modules=tuple(f"mixer.{role}_proj" for role in "qkvo"))
    is_squared = settings.get("mlp_hidden_act") == "relu2"
    activation = "relu" if is_squared else decoder.read_activation(settings, "mlp_hidden_act")
    mlp = parts.mlp(SquaredRelu if is_squared else Mlp, activation, mlp_bias=settings.switch("mlp_bias"))
    mlp, pattern = replace(mixtures.within(mlp, "mixer"), norm=norm), _pattern(settings)
    layers = {"M": Layer(mamba, None), "*": Layer(attention, None), "-": Layer(None, mlp)}
    if "E" in pattern:
        layers["E"] = Layer(None, _experts(settings, mlp))
    return replace(
        parts.stacked([layers[letter] for letter in pattern]),
        embedding=Embedding("embeddings"),
        head=replace(parts.head, norm=replace(parts.norm, module="norm_f")),
    )


def _experts(settings: Settings, mlp: Mlp) -> Block:
    latent, width = settings.optional_count("moe_latent_size"), settings.count("moe_intermediate_size")
    return mixtures.mixture(
        replace(mlp, hidden_size=latent or mlp.hidden_size, intermediate_size=width, mlp_bias=False),
        mixtures.grouped_router(settings, "mixer.gate"),
        "mixer.experts",
        shared=mixtures.shared(
            mlp, "mixer.shared_experts", settings.count("moe_shared_expert_intermediate_size")
        ),
        latent=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj") if latent else (),
        latent_bias=mlp.mlp_bias,
    )


def _pattern(settings: Settings) -> list[str]:
    """A letter for each layer, however many num_hidden_layers says."""
    key = settings.first_given("layer_types", "layers_block_type", "hybrid_override_pattern")
    kinds = settings.get(key)
    if not isinstance(kinds, list | str) or not 0 < len(kinds) <= _MOST_LAYERS:
        raise settings.malformed(key, f"the kinds of 1 to {_MOST_LAYERS} layers")
    letters = [_LETTERS.get(str(kind), str(kind)) for kind in kinds]
    if unknown := [letter for letter in letters if letter not in _LETTERS.values()]:
        settings.refuse(key, unknown[0])
    return [letter if letter in _LETTERS.values() else "-" for letter in letters]


FAMILY = decoder.Family(DEFAULTS, build)
