"""The config.json of models that people deploy, with the keys that describe the model.

These agree with copies of their configs in public repositories: Llama 3.1 8B, Mistral 7B v0.3, Qwen2.5-7B,
Qwen3-8B, Phi-4, Granite-3.3-8B, SmolLM3-3B, Mistral-Small-24B and Gemma-3-1B. Some copies were excerpts, and
that of Qwen3-8B lacks head_dim. The others were written from memory, and not compared with a copy.
"""


def _config(model_type, vocab, hidden, inner, layers, heads, kv_heads, positions, **rest):
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
        "torch_dtype": "bfloat16",
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "use_cache": True,
        **rest,
    }


# fmt: off
_SILU = {"hidden_act": "silu", "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
_LLAMA_3 = {
    **_SILU, "rope_theta": 500000.0, "attention_bias": False, "mlp_bias": False, "pretraining_tp": 1,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                     "original_max_position_embeddings": 8192},
}
_QWEN = {**_SILU, "rms_norm_eps": 1e-6, "rope_theta": 1000000, "use_sliding_window": False}
_MISTRAL = {**_SILU, "head_dim": 128, "sliding_window": None}
_PHI = {**_SILU, "attention_bias": False, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "head_dim": 256, "query_pre_attn_scalar": 256,
          "attention_bias": False, "cache_implementation": "hybrid", "rms_norm_eps": 1e-6}

LLAMA_3_1_8B = _config("llama", 128256, 4096, 14336, 32, 32, 8, 131072, **_LLAMA_3)
LLAMA_3_3_70B = _config("llama", 128256, 8192, 28672, 80, 64, 8, 131072, head_dim=128, **_LLAMA_3)
MISTRAL_7B = _config("mistral", 32768, 4096, 14336, 32, 32, 8, 32768, rope_theta=1e6, **_MISTRAL)
GEMMA_3_27B = _config("gemma3_text", 262208, 5376, 21504, 62, 32, 16, 131072, rope_theta=1e6,
                      rope_local_base_freq=10000, rope_scaling={"factor": 8.0, "rope_type": "linear"},
                      sliding_window=1024, sliding_window_pattern=6,
                      **_GEMMA | {"head_dim": 128, "query_pre_attn_scalar": 168})

# Those that only the native engine serves.
RECENT = {
    "Qwen2.5-7B": _config("qwen2", 152064, 3584, 18944, 28, 28, 4, 32768, sliding_window=131072,
                          max_window_layers=28, **_QWEN),
    "Qwen3-8B": _config("qwen3", 151936, 4096, 12288, 36, 32, 8, 40960, head_dim=128, sliding_window=None,
                        max_window_layers=36, rope_scaling=None, attention_bias=False, **_QWEN),
    "Mistral-Nemo": _config("mistral", 131072, 5120, 14336, 40, 32, 8, 131072, rope_theta=1e6, **_MISTRAL),
    "Mistral-Small-24B": _config("mistral", 131072, 5120, 32768, 40, 32, 8, 32768, rope_theta=1e8,
                                 **_MISTRAL),
    "Phi-3.5-mini": _config(
        "phi3", 32064, 3072, 8192, 32, 32, 32, 131072, rope_theta=10000.0, sliding_window=262144,
        original_max_position_embeddings=4096, pad_token_id=32000,
        # The 96 factors are stand-ins of the published lengths.
        rope_scaling={"type": "longrope", "short_factor": [1.05] * 48, "long_factor": [32.0] * 48},
        auto_map={"AutoConfig": "configuration_phi3.Phi3Config",
                  "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}, **_PHI),
    "Phi-4": _config("phi3", 100352, 5120, 17920, 40, 40, 10, 16384, rope_theta=250000, sliding_window=None,
                     original_max_position_embeddings=16384, rope_scaling=None, **_PHI),
    "Gemma-2-9B": _config("gemma2", 256000, 3584, 14336, 42, 16, 8, 8192, rope_theta=10000.0,
                          hidden_act="gelu_pytorch_tanh", sliding_window=4096, sliding_window_size=4096,
                          attn_logit_softcapping=50.0, final_logit_softcapping=30.0, **_GEMMA),
    "Gemma-3-1B": _config("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 32768, rope_theta=1000000,
                          rope_local_base_freq=10000, rope_scaling=None, sliding_window=512,
                          sliding_window_pattern=6, attn_logit_softcapping=None,
                          final_logit_softcapping=None, **_GEMMA),
    "Gemma-3-4B": {
        "model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"],
        "torch_dtype": "bfloat16", "eos_token_id": [1, 106], "mm_tokens_per_image": 256,
        "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240,
                        "num_hidden_layers": 34, "sliding_window": 1024,
                        "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        "vision_config": {"model_type": "siglip_vision_model", "hidden_size": 1152},
    },
    "Granite-3.3-8B": _config("granite", 49159, 4096, 12800, 40, 32, 8, 131072, rope_theta=1e7,
                              attention_multiplier=0.0078125, embedding_multiplier=12.0, logits_scaling=16.0,
                              residual_multiplier=0.22, attention_bias=False, mlp_bias=False,
                              rope_scaling=None, **_SILU | {"tie_word_embeddings": True}),
    "SmolLM3-3B": _config("smollm3", 128256, 2048, 11008, 36, 16, 4, 65536, rope_theta=5e6,
                          no_rope_layer_interval=4, no_rope_layers=[1, 1, 1, 0] * 9, max_window_layers=28,
                          layer_types=["full_attention"] * 36, sliding_window=None, use_sliding_window=False,
                          pretraining_tp=2,
                          **_SILU | {"tie_word_embeddings": True, "rms_norm_eps": 1e-6}),
}
# fmt: on

QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def useful_bytes(context):
    """What a token of Qwen3-30B-A3B needs in 16 bits: attention, router, 8 experts, cache and head."""
    layer = 2048 * (2 * 4096 + 2 * 512 + 128 + 8 * 3 * 768) + context * 2 * 512
    return 2 * (48 * layer + 151936 * 2048)
