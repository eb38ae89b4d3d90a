"""The tensors that a family's checkpoint must hold, worked out from its config."""

import math
from dataclasses import dataclass

from shard.checkpoint.spec import ModelSpec

Shapes = dict[str, tuple[int, ...]]
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Anatomy:
    prefix: str  # of every name but the head's; a checkpoint of the bare model leaves it out
    embedding: str
    body: Shapes  # without the prefix and the head

    @property
    def embedding_size(self) -> int:
        return math.prod(self.body[self.embedding])

    @property
    def body_size(self) -> int:
        return sum(math.prod(shape) for shape in self.body.values())


def anatomy(spec: ModelSpec) -> Anatomy | None:
    """None for a family that we do not know by heart."""
    if spec.model_type in ("llama", "mistral", "mixtral", "qwen2"):
        return Anatomy("model.", "embed_tokens.weight", _llama(spec))
    if spec.model_type == "gpt2":
        return Anatomy("transformer.", "wte.weight", _gpt2(spec))
    if spec.model_type == "opt":
        return Anatomy("model.", "decoder.embed_tokens.weight", _opt(spec))
    if spec.model_type == "bloom":
        return Anatomy("transformer.", "word_embeddings.weight", _bloom(spec))
    return None


def parameter_count(spec: ModelSpec) -> int:
    """Exact for the families above; for others, a lower estimate that assumes two feed-forward matrices."""
    if known := anatomy(spec):
        return known.body_size + (0 if spec.tied_embeddings else known.embedding_size)
    attention = 2 * spec.head_dim * (spec.num_heads + spec.num_kv_heads)
    return spec.hidden_size * (spec.vocab_size + spec.num_layers * (attention + 2 * spec.intermediate_size))


def _linear(name: str, outputs: int, inputs: int, bias: object = True) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _layer_norms(width: int, *names: str) -> Shapes:
    return {f"{name}.{part}": (width,) for name in names for part in ("weight", "bias")}


def _stack(prefix: str, layer: Shapes, spec: ModelSpec) -> Shapes:
    return {f"{prefix}.{i}.{name}": shape for i in range(spec.num_layers) for name, shape in layer.items()}


def _llama(spec: ModelSpec) -> Shapes:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    is_llama = spec.model_type == "llama"
    output_bias = is_llama and spec.raw.get("attention_bias")
    layer: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, width in (("q", queries), ("k", keys), ("v", keys)):
        layer |= _linear(f"self_attn.{name}_proj", width, hidden, output_bias or spec.model_type == "qwen2")
    layer |= _linear("self_attn.o_proj", hidden, queries, output_bias)
    if spec.model_type == "mixtral":
        experts = spec.raw.get("num_local_experts", 8)
        layer["block_sparse_moe.gate.weight"] = (experts, hidden)
        for expert in range(experts):
            for name, shape in (("w1", (inner, hidden)), ("w2", (hidden, inner)), ("w3", (inner, hidden))):
                layer[f"block_sparse_moe.experts.{expert}.{name}.weight"] = shape
    else:
        for name, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            layer |= _linear(f"mlp.{name}_proj", *shape, bias=is_llama and spec.raw.get("mlp_bias"))
    ends: Shapes = {"embed_tokens.weight": (spec.vocab_size, hidden), "norm.weight": (hidden,)}
    return ends | _stack("layers", layer, spec)


def _gpt2(spec: ModelSpec) -> Shapes:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    layer = _layer_norms(hidden, "ln_1", "ln_2")
    for name, inputs, outputs in (
        ("attn.c_attn", hidden, 3 * hidden),
        ("attn.c_proj", hidden, hidden),
        ("mlp.c_fc", hidden, inner),
        ("mlp.c_proj", inner, hidden),
    ):
        layer |= {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}  # stored transposed
    ends: Shapes = {
        "wte.weight": (spec.vocab_size, hidden),
        "wpe.weight": (spec.max_positions or 1024, hidden),
    }
    return ends | _layer_norms(hidden, "ln_f") | _stack("h", layer, spec)


def _opt(spec: ModelSpec) -> Shapes:
    hidden, inner, raw = spec.hidden_size, spec.intermediate_size, spec.raw
    embedded, bias = raw.get("word_embed_proj_dim") or hidden, raw.get("enable_bias", True)
    layer = _linear("fc1", inner, hidden, bias) | _linear("fc2", hidden, inner, bias)
    for name in ("q", "k", "v", "out"):
        layer |= _linear(f"self_attn.{name}_proj", hidden, hidden, bias)
    ends: Shapes = {
        "decoder.embed_tokens.weight": (spec.vocab_size, embedded),
        "decoder.embed_positions.weight": ((spec.max_positions or 2048) + 2, hidden),
    }
    if embedded != hidden:
        ends |= {
            "decoder.project_in.weight": (hidden, embedded),
            "decoder.project_out.weight": (embedded, hidden),
        }
    if raw.get("layer_norm_elementwise_affine", True):
        layer |= _layer_norms(hidden, "self_attn_layer_norm", "final_layer_norm")
        if raw.get("do_layer_norm_before", True) and not raw.get("_remove_final_layer_norm"):
            ends |= _layer_norms(hidden, "decoder.final_layer_norm")
    return ends | _stack("decoder.layers", layer, spec)


def _bloom(spec: ModelSpec) -> Shapes:
    hidden = spec.hidden_size
    layer = (
        _layer_norms(hidden, "input_layernorm", "post_attention_layernorm")
        | _linear("self_attention.query_key_value", 3 * hidden, hidden)
        | _linear("self_attention.dense", hidden, hidden)
        | _linear("mlp.dense_h_to_4h", 4 * hidden, hidden)
        | _linear("mlp.dense_4h_to_h", hidden, 4 * hidden)
    )
    ends: Shapes = {"word_embeddings.weight": (spec.vocab_size, hidden)}
    return ends | _layer_norms(hidden, "word_embeddings_layernorm", "ln_f") | _stack("h", layer, spec)
