"""Tiny forms of the families that transformers 4.47 lacks, with their special features switched on.

Each entry is name -> (model_type, settings beside those of the tiny Llama).
"""

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 3e3}
_AXES = {"rope_type": "default", "rope_theta": 3e3, "mrope_section": [2, 3, 3]}
_EXPERTS = {"num_experts": 24, "num_experts_per_tok": 3, "moe_intermediate_size": 10}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rope_parameters": {**_AXES, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 14}
_GEMMA_4 = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "pad_token_id": 0,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 9,
    "final_logit_softcapping": 6.0,
    "use_bidirectional_attention": "vision",
}
_GROUPED = {
    "n_routed_experts": 24,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 10,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.8,
}
_GRANITE_4 = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.7,
    "shared_intermediate_size": 20,
    "mamba_n_heads": 6,
    "mamba_d_state": 8,
}

RECENT = {
    "qwen2_5_vl": ("qwen2_5_vl_text", {"rope_parameters": {**_AXES, "mrope_section": [2, 2, 2]}}),
    "qwen3_vl": ("qwen3_vl_text", {"head_dim": 16, "rope_parameters": _AXES}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {**_EXPERTS, "head_dim": 16, "rope_parameters": _AXES}),
    "qwen3_moe": (
        "qwen3_moe",
        {**_EXPERTS, "head_dim": 16, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 9},
    ),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_DELTA, **_SHARED}),
    "qwen3_next": (
        "qwen3_next",
        {**_DELTA, **_SHARED, "decoder_sparse_step": 2, "rope_parameters": None, "linear_conv_kernel_dim": 3},
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA_4,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 6,
            "vocab_size_per_layer_input": 340,
        },
    ),
    "gemma4-experts": (
        "gemma4_text",
        {
            **_GEMMA_4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 24,
            "top_k_experts": 3,
            "moe_intermediate_size": 10,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 16,
            "intermediate_size": 32,
            "num_local_experts": 16,
            "num_experts_per_tok": 2,
            "sliding_window": 9,
            "swiglu_limit": 1.5,
            "rope_parameters": {**_YARN, "truncate": False},
        },
    ),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.4}}),
    "olmo3": (
        "olmo3",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 9,
            "rope_parameters": {"full_attention": _YARN, "sliding_attention": {"rope_theta": 300.0}},
        },
    ),
    "muse_glimmer": ("muse_glimmer_text", {"head_dim": 16, "sliding_window": 9, "post_norm_eps": 0.1}),
    "glm4_moe": ("glm4_moe", {**_GROUPED, "head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        {
            **_GROUPED,
            "num_key_value_heads": 4,
            "attention_bias": True,
            "q_lora_rank": 14,
            "kv_lora_rank": 10,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 6,
            "v_head_dim": 12,
        },
    ),
    "laguna": (
        "laguna",
        {
            **_SHARED,
            "head_dim": 16,
            "layer_types": ["full_attention", "sliding_attention"],
            "num_attention_heads_per_layer": [4, 6],
            "sliding_window": 9,
            "moe_routed_scaling_factor": 2.5,
            "moe_router_logit_softcapping": 2.0,
            "rope_parameters": {
                "full_attention": {**_YARN, "partial_rotary_factor": 0.5},
                "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
            },
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            **_GROUPED,
            "hybrid_override_pattern": "ME*-",
            "num_hidden_layers": 4,
            "head_dim": 16,
            "mamba_num_heads": 6,
            "mamba_head_dim": 4,
            "ssm_state_size": 8,
            "n_groups": 2,
            "chunk_size": 8,
            "mlp_bias": True,
            "moe_latent_size": 20,
            "moe_shared_expert_intermediate_size": 14,
        },
    ),
    "granite4": (
        "granitemoehybrid",
        {
            **_GRANITE_4,
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "position_embedding_type": "rope",
        },
    ),
    "granite4-hybrid": (
        "granitemoehybrid",
        {
            **_GRANITE_4,
            "layer_types": ["mamba", "attention"],
            "position_embedding_type": "nope",
            "mamba_chunk_size": 8,
            "mamba_proj_bias": True,
            "time_step_limit": [0.3, 2.0],
            "intermediate_size": 10,
            "num_local_experts": 24,
            "num_experts_per_tok": 3,
        },
    ),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 6}),
    "llama4": (
        "llama4_text",
        {
            "head_dim": 16,
            "intermediate_size": 10,
            "intermediate_size_mlp": 20,
            "num_experts_per_tok": 2,
            "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 10,
            "floor_scale": 7,
            "attn_scale": 0.4,
        },
    ),
}

_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
# Text model -> what its makers publish it in: that model_type, and its other settings.
PUBLISHED_WITHIN = {
    "qwen2_5_vl_text": ("qwen2_5_vl", {"vision_config": _QWEN_TOWER}),
    **{
        f"{name}_text": (name, {"vision_config": {**_QWEN_TOWER, "deepstack_visual_indexes": []}})
        for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
    "gemma4_text": ("gemma4", {}),
    "ministral3": ("mistral3", {"vision_config": {**_TOWER, "image_size": 32, "patch_size": 2}}),
    "muse_glimmer_text": (
        "muse_glimmer",
        {"vision_config": _TOWER, "out_hidden_size": 16, "projector_hidden_size": 16},
    ),
    "llama4_text": (
        "llama4",
        {
            "vision_config": {
                **_TOWER,
                "vision_output_dim": 16,
                "projector_input_dim": 16,
                "projector_output_dim": 16,
            }
        },
    ),
}

# Between them, these have every block and every form of one.
WITH_NEW_BLOCKS = [
    *(
        "qwen3_5_moe",
        "gemma4",
        "gemma4-experts",
        "gpt_oss",
        "olmo3",
        "muse_glimmer",
        "glm4_moe_lite",
        "laguna",
    ),
    *("nemotron_h", "granite4-hybrid", "lfm2", "llama4"),
]
# A name of RECENT, a number of cores, and other settings.
OTHER_FORMS = [
    (
        "qwen3_5",
        3,
        {"layer_types": ["linear_attention"] * 3, "linear_num_key_heads": 6, "linear_value_head_dim": 33},
    ),
    (
        "granite4-hybrid",
        8,
        {"mamba_n_groups": 3, "num_experts_per_tok": 24, "position_embedding_type": "rope"},
    ),
    ("nemotron_h", 3, {"hybrid_override_pattern": "*M-E", "moe_latent_size": None, "norm_topk_prob": False}),
    (
        "glm4_moe_lite",
        3,
        {
            "q_lora_rank": None,
            "v_head_dim": 17,
            "rope_interleave": False,
            "rope_parameters": {**_YARN, "mscale": 2.0, "mscale_all_dim": 1.5},
        },
    ),
    ("laguna", 2, {"gating": "per-element", "attention_bias": True, "num_experts_per_tok": 1}),
    (
        "llama4",
        3,
        {"no_rope_layers": [0, 1], "moe_layers": [0], "attention_chunk_size": 4, "rope_parameters": _YARN},
    ),
]
