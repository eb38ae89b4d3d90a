"""Refuses what transformers-neuronx cannot serve. Known from a config alone, without torch."""

import os

from shard.backends.neuron.library.layout import (
    CONTINUOUS_FAMILIES,
    FAMILIES,
    attention_of,
    expert_count,
    shortest_window,
)
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import SetupError

_MISQUANTIZED = {"mixtral": "experts", "bloom": "attention output"}
_USE_CPU = "serve this model with --backend cpu."

# The library's graphs hard-code these options, whatever config.json says. A key left out is fine.
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_LLAMA_SHAPED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
}
_FIXED_OPTIONS: dict[str, dict[str, tuple[object, ...]]] = {
    **dict.fromkeys(CONTINUOUS_FAMILIES, _LLAMA_SHAPED),
    "gpt2": {
        "activation_function": _TANH_GELU,
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    "opt": {
        "activation_function": ("relu", "gelu_new", "silu"),
        "do_layer_norm_before": (True,),
        "enable_bias": (True,),
        "layer_norm_elementwise_affine": (True,),
        "_remove_final_layer_norm": (False,),
    },
    "bloom": {"layer_norm_epsilon": (1e-5,), "apply_residual_connection_post_layernorm": (False,)},
}

# The reverse: keys that transformers ignores and the library obeys, each with its harmless value.
_PRIVATE_OPTIONS = {
    "rotary_percentage": 1,
    "position_interpolation_factor": 1,
    "is_eagle": False,
    "is_presharded_checkpoint": False,
    "n_kv_head": None,
}

_SPLITS_PROCESSES = "splits the model between processes, whereas one shard drives all its cores"
_CHANGES_GRAPHS = "changes the graphs in a way that an artifact cannot record"
_VARIABLES = {  # name -> (harmless value, effect)
    "NEURON_RANK_ID": ("0", _SPLITS_PROCESSES),
    "NEURON_LOCAL_TP": (None, _SPLITS_PROCESSES),
    "NEURON_PP_STAGES": ("1", _SPLITS_PROCESSES),
    "NEURON_VOCAB_PAD_DIVISOR": (None, _CHANGES_GRAPHS),
    "NEURON_INTERNAL_TRANSFORM_WEIGHT_LAYOUT": ("", _CHANGES_GRAPHS),
    "NEURON_INTERNAL_THOMAS_PREFETCH": ("0", _CHANGES_GRAPHS),
    "NEURONX_DUMP_TO": (None, _CHANGES_GRAPHS),
    "ENABLE_PYHLO_FILE_METADATA": (None, _CHANGES_GRAPHS),
    "NEURON_EXTRACT_GRAPHS_ONLY": ("0", "makes the SDK skip compiling"),
    "HLO_SNAPSHOT_PATH": (None, "writes every prompt and all weights to disk at each step"),
}


def check_supported(spec: ModelSpec, config: ShardConfig) -> None:
    """Refuse whatever the library would get silently wrong, or fail on with an obscure error."""
    if spec.model_type not in FAMILIES:
        raise SetupError(
            f"The Neuron back end has no model family {spec.model_type!r}; it has {', '.join(FAMILIES)}",
            f"choose a model of one of those families, or {_USE_CPU}",
        )
    if spec.is_quantised:
        raise SetupError(
            "transformers-neuronx cannot read a quantised checkpoint",
            "use the 16-bit checkpoint, or an engine that expands this one: --neuron-engine native or "
            "--backend cpu.",
        )
    _check_options(spec)
    _check_widths(spec)
    _check_rope(spec)
    _check_length(spec, config.max_total_tokens)
    if config.quantize and spec.model_type in _MISQUANTIZED:
        raise SetupError(
            f"transformers-neuronx quantizes {spec.model_type}'s {_MISQUANTIZED[spec.model_type]} "
            "along the wrong axis",
            "leave --quantize out, and use more cores if the model does not fit.",
        )
    if spec.model_type == "mixtral":
        _check_experts(spec, config)
    _check_environment()


def max_slot_length(spec: ModelSpec) -> int | None:
    """The most positions that a slot can have, or None where the model sets no limit."""
    return min(filter(None, (spec.max_positions, shortest_window(spec))), default=None)


def _check_options(spec: ModelSpec) -> None:
    options = {**spec.raw, **(spec.raw.get("rope_parameters") or {})}
    for key, allowed in _FIXED_OPTIONS[spec.model_type].items():
        if options.get(key) not in (None, *allowed):
            raise SetupError(
                f"config.json has {key}={options[key]!r}, and transformers-neuronx builds "
                f"{spec.model_type} only with {' or '.join(map(repr, allowed))}",
                _USE_CPU,
            )
    for key, harmless in _PRIVATE_OPTIONS.items():
        if options.get(key) not in (None, harmless):
            raise SetupError(
                f"config.json has {key}={options[key]!r}, which transformers ignores "
                "and transformers-neuronx obeys, so their outputs would differ",
                f"use the original checkpoint, or remove {key} from config.json.",
            )


def _check_widths(spec: ModelSpec) -> None:
    mixer, hidden = attention_of(spec), spec.outline.hidden_size
    if mixer.head_dim * mixer.num_heads != hidden:
        raise SetupError(
            f"head_dim is {mixer.head_dim}, and transformers-neuronx needs it to be "
            f"hidden_size / num_attention_heads ({hidden} / {mixer.num_heads})",
            _USE_CPU,
        )
    embedding = spec.raw.get("word_embed_proj_dim") or hidden
    if embedding != hidden:
        raise SetupError(
            f"word_embed_proj_dim ({embedding}) differs from hidden_size ({hidden}), "
            "and transformers-neuronx has no projection between them",
            _USE_CPU,
        )


def _check_rope(spec: ModelSpec) -> None:
    kind = spec.rope_scaling and spec.rope_scaling["rope_type"]
    if kind and (spec.model_type, kind) != ("llama", "llama3"):
        raise SetupError(
            f"config.json has rope_scaling of type {kind!r}, which transformers-neuronx cannot apply to "
            f"{spec.model_type}: it has only 'llama3' scaling, and only for llama",
            _USE_CPU,
        )


def _check_length(spec: ModelSpec, length: int) -> None:
    limit = max_slot_length(spec)
    if limit is None or length <= limit:
        return
    if limit == shortest_window(spec):
        reason = f"sliding_window ({limit}), beyond which transformers-neuronx attends to the wrong tokens"
    else:
        reason = f"max_position_embeddings ({limit})"
    raise SetupError(
        f"--max-total-tokens {length} exceeds the model's {reason}",
        f"set --max-total-tokens to {limit} or less.",
    )


def _check_experts(spec: ModelSpec, config: ShardConfig) -> None:
    experts = expert_count(spec)

    def splits(cores: int) -> bool:
        return experts % cores == 0 or cores % experts == 0

    if not splits(config.num_cores):
        raise SetupError(
            f"{experts} experts cannot be split evenly over --num-cores {config.num_cores}",
            f"use one of {', '.join(str(cores) for cores in range(1, 33) if splits(cores))}.",
        )


def _check_environment() -> None:
    for name, (harmless, effect) in _VARIABLES.items():
        if os.environ.get(name, harmless) != harmless:
            raise SetupError(f"{name} is set, which {effect}", f"unset {name}.")
    if os.environ.get(name := "NEURON_INTERNAL_ASSUME_ALL_PROMPT_LENGTHS_ARE_EQUAL") == "1":
        raise SetupError(f"{name} is set, and the prompts of a batch differ in length", f"unset {name}.")
