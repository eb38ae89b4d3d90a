"""Gemma 4's text model. Its full layers have larger heads, and the small models share keys among layers."""

from dataclasses import replace

from shard.families import decoder, gemma, gemma2, mixtures
from shard.families.rope import sections_by_kind
from shard.families.settings import Settings
from shard.model.architecture import Architecture, Layer, LayerTable
from shard.model.blocks.attention import Attention
from shard.model.blocks.base import Block
from shard.model.blocks.layer_embedding import LayerEmbedding
from shard.model.blocks.mlp import GatedMlp
from shard.model.blocks.parallel import Parallel
from shard.model.splits import Whole
from shard.model.weights import OUTSIDE, Norm, Rows, Vector

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "final_logit_softcapping": None,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {"rope_theta": 1e4},
    },
}
_OWN_KEYS = ("k_proj", "v_proj", "k_norm", "v_norm")


def build(settings: Settings) -> Architecture:
    settings.require("use_bidirectional_attention", "vision", False)  # among the tokens of an image
    parts = decoder.Parts(
        settings, has_rope=False, own_keys=("use_bidirectional_attention", "per_layer_config")
    )
    mixers, norm = _mixers(settings, parts), parts.norm
    mlp = gemma2.sandwiched(
        parts, parts.mlp(GatedMlp, decoder.read_activation(settings, "hidden_activation"))
    )
    wide = replace(
        mlp, intermediate_size=mlp.intermediate_size * (1 + settings.switch("use_double_wide_mlp"))
    )
    width = settings.optional_size("hidden_size_per_layer_input")
    layers = []
    for index, mixer in enumerate(mixers):
        blocks: list[Block] = [mixer, _with_experts(settings, norm, wide if mixer.shares_keys else mlp)]
        if width:
            embedding = LayerEmbedding(
                hidden_size=norm.size,
                post_norm=norm.like("embedding_post_norm", "post_per_layer_input_norm"),
                context_norm=norm.like("context_norm", f"{OUTSIDE}per_layer_projection_norm", width),
                context_rows=Rows(len(mixers) * width, range(index * width, (index + 1) * width)),
                activation=mlp.activation,
            )
            blocks.append(embedding)
        blocks[-1] = replace(blocks[-1], sum_scale=Vector("layer_scale", "layer_scalar", Whole(1)))
        layers.append(Layer(*blocks))
    model = gemma.with_scaled_embedding(parts.stacked(layers))
    table = LayerTable(settings.count("vocab_size_per_layer_input"), width) if width else None
    if table and table.rows < model.vocab_size:
        settings.refuse("vocab_size_per_layer_input", table.rows)
    sharing = (index for index, mixer in enumerate(mixers) if mixer.shares_keys)
    return replace(
        model,
        embedding=replace(model.embedding, by_layer=table),
        head=replace(parts.head, cap=settings.optional_number("final_logit_softcapping")),
        skipped=tuple(f"{index}.self_attn.{name}." for index in sharing for name in _OWN_KEYS),
    )


def _mixers(settings: Settings, parts: decoder.Parts) -> list[Attention]:
    post_norm = parts.norm.like("attention_post_norm", "post_attention_layernorm")
    plain = replace(parts.biased_attention(), post_norm=post_norm, query_scale=1.0)
    window, last = settings.count("sliding_window"), settings.num_layers - 1
    mixers = decoder.windowed(settings, plain, window, lambda index: (index + 1) % 6 != 0)
    mixers[last] = plain  # whatever the config says, as in transformers
    first_sharing = len(mixers) - settings.optional_size("num_kv_shared_layers", most=last)
    sections, keys_are_values = sections_by_kind(settings), settings.switch("attention_k_eq_v")
    latest: dict[int | None, Attention] = {}
    for index, mixer in enumerate(mixers):
        size, kv_heads = _own_sizes(settings, index, mixer.num_heads, is_full=not mixer.window)
        mixer = parts.normed(replace(mixer, head_dim=size, num_kv_heads=kv_heads))
        mixer = parts.with_rope(mixer, sections[bool(mixer.window)])
        if index >= first_sharing:
            if (source := latest.get(mixer.window)) is None or source.kv_heads != mixer.kv_heads:
                raise settings.malformed(
                    "num_kv_shared_layers", "so few that each has a like layer before it"
                )
            mixers[index] = replace(mixer, shares_keys=True, head_norms=mixer.head_norms[:1])
            continue
        mixer = replace(
            mixer, head_norms=(*mixer.head_norms, parts.norm.weightless("v_norm", mixer.head_dim))
        )
        if keys_are_values and not mixer.window:
            query, key, _, output = mixer.modules
            mixer = replace(mixer, modules=(query, key, key, output), rows=(None, None, Rows(1, range(1))))
        mixers[index] = latest[mixer.window] = mixer
    return mixers


def _own_sizes(settings: Settings, index: int, heads: int, is_full: bool) -> tuple[int, int]:
    """Its head size and KV heads. Google gives those of full layers, and transformers all by layer."""
    size, kv_heads = "head_dim", "num_key_value_heads"
    if settings.get("per_layer_config") is not None:
        by_layer = {key.lstrip("0") or "0": own for key, own in settings.section("per_layer_config").items()}
        if not isinstance(own := by_layer.get(str(index), {}), dict):
            raise settings.malformed("per_layer_config", "an object for each layer")
        if own.keys() - {size, kv_heads}:
            settings.refuse("per_layer_config", own)
        settings = Settings(own, {key: settings.count(key) for key in (size, kv_heads)})
    elif is_full:
        size = "global_head_dim"
        if settings.switch("attention_k_eq_v"):
            kv_heads = settings.first_given("num_global_key_value_heads", kv_heads)
    return settings.count(size, most=2**17), settings.divisor(kv_heads, heads)


def _with_experts(settings: Settings, norm: Norm, mlp: GatedMlp) -> Block:
    if not settings.switch("enable_moe_block"):
        return mlp
    router = mixtures.router(
        settings,
        "num_experts",
        "top_k_experts",
        norm=replace(norm.like("router_norm", "router.scale"), suffix=""),
        module="router.proj",
        score_scale=norm.size**-0.5,
        expert_scales="router.per_expert_scale",
    )
    narrow = replace(
        mlp, norm=None, post_norm=None, intermediate_size=settings.count("moe_intermediate_size")
    )
    experts = mixtures.mixture(narrow, router, "experts")
    return Parallel(
        hidden_size=norm.size,
        post_norm=mlp.post_norm,
        first=replace(
            mlp, role_prefix="shared_", post_norm=norm.like("shared_norm", "post_feedforward_layernorm_1")
        ),
        second=replace(
            experts,
            expert=replace(experts.expert, norm=norm.like("experts_norm", "pre_feedforward_layernorm_2")),
            post_norm=norm.like("experts_post_norm", "post_feedforward_layernorm_2"),
        ),
    )


FAMILY = decoder.Family(DEFAULTS, build)
