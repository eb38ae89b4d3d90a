"""The tensors that a family's checkpoint must hold, worked out from its config."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from shard.checkpoint.headers import FLOATS
from shard.checkpoint.spec import ModelSpec
from shard.families.tensors import EMBEDDING, HEAD, TensorMap
from shard.model.architecture import Architecture
from shard.system.files import some
from shard.types import SetupError

Shapes = dict[str, tuple[int, ...]]
SAVE_AGAIN = "download the checkpoint again, or save the whole model with save_pretrained()."


@dataclass(frozen=True)
class Anatomy:
    prefix: str  # of every name but the head's; a checkpoint of the bare model leaves it out
    embedding: str
    body: Shapes  # without the prefix and the head
    head: str = HEAD

    @property
    def embedding_size(self) -> int:
        return math.prod(self.body[self.embedding])

    @property
    def body_size(self) -> int:
        return sum(math.prod(shape) for shape in self.body.values())


def anatomy(spec: ModelSpec, stored: Shapes | None = None) -> Anatomy | None:
    """None for a family that we do not know. The `stored` tensors settle which form is meant."""
    if model := spec.architecture:
        tensors, embedding = TensorMap(model, stored or (), stored), f"{model.embedding.module}.weight"
        shapes = tensors.shapes()
        body = {
            name.removeprefix(tensors.prefix): shapes[name] for name in shapes if name != tensors.head_name
        }
        table: Shapes = {embedding: tensors.ends["embedding"].shape}
        return Anatomy(tensors.prefix, embedding, table | body, tensors.head_name)
    if spec.model_type == "gpt2":
        return Anatomy("transformer.", "wte.weight", _gpt2(spec))
    if spec.model_type == "opt":
        return Anatomy("model.", "decoder.embed_tokens.weight", _opt(spec))
    if spec.model_type == "bloom":
        return Anatomy("transformer.", "word_embeddings.weight", _bloom(spec))
    return None


def parameter_count(spec: ModelSpec) -> int:
    """Of the text model, as transformers counts. 0 for a family that we do not know."""
    if spec.architecture:
        return _counted(spec.architecture)
    known = anatomy(spec)
    return known.body_size + known.embedding_size * (not spec.outline.tied_embeddings) if known else 0


@lru_cache(8)
def _counted(model: Architecture) -> int:
    """Layers that are alike are listed once, since each may have thousands of weights."""
    tensors, total = TensorMap(model), 0
    outside = {piece.name: piece.stored_shape for piece in tensors.ends.values()}
    for layer, times in Counter(model.layers).items():
        own = {piece.name: piece.stored_shape for piece in tensors.layer(model.layers.index(layer)).values()}
        outside |= {name: own.pop(name) for name in [*own] if not name.startswith(tensors.before_layers)}
        total += times * sum(map(math.prod, own.values()))
    return total + sum(map(math.prod, outside.values()))


def require_tensors(missing: Sequence[str], where: object) -> None:
    """Refuse a checkpoint that lacks these tensors, if there are any."""
    if len(missing) == 1 and missing[0].endswith(HEAD):
        raise SetupError(
            f"The weights of {where} lack {missing[0]}, and config.json does not tie it to the embedding",
            "save the model as AutoModelForCausalLM; set tie_word_embeddings only if it was trained so.",
        )
    if missing:
        raise SetupError(
            f"The weights of {where} lack {len(missing)} tensor(s): {some([*missing])}", SAVE_AGAIN
        )


def require_shape(name: str, stored: Sequence[int], expected: Sequence[int], where: object) -> None:
    if tuple(stored) != tuple(expected):
        is_table = name.endswith((EMBEDDING, HEAD, "wte.weight", "word_embeddings.weight"))
        hint = "vocab_size must count the added tokens" if is_table else "one is stale"
        raise SetupError(
            f"In {where}, {name} has the shape {list(stored)} and config.json implies {list(expected)}",
            f"use the config.json that was saved with these weights ({hint}).",
        )


def require_floats(name: str, dtype: str, where: object) -> None:
    if dtype not in FLOATS:
        raise SetupError(
            f"In {where}, {name} holds {dtype} values, and no quantization_config says how to expand them",
            "use the config.json that was saved with these weights, or the 16-bit checkpoint.",
        )


def mlp_width(spec: ModelSpec) -> int:
    """Of the first layer's, or of each of its experts."""
    return spec.outline.layers[0].blocks[-1].projections()[-1].matrices[0].split.features


def _linear(name: str, outputs: int, inputs: int, bias: object = True) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _layer_norms(width: int, *names: str) -> Shapes:
    return {f"{name}.{part}": (width,) for name in names for part in ("weight", "bias")}


def _stack(prefix: str, layer: Shapes, spec: ModelSpec) -> Shapes:
    return {
        f"{prefix}.{i}.{name}": shape for i in range(spec.outline.num_layers) for name, shape in layer.items()
    }


def _gpt2(spec: ModelSpec) -> Shapes:
    hidden, inner = spec.outline.hidden_size, mlp_width(spec)
    layer = _layer_norms(hidden, "ln_1", "ln_2")
    for name, inputs, outputs in (
        ("attn.c_attn", hidden, 3 * hidden),
        ("attn.c_proj", hidden, hidden),
        ("mlp.c_fc", hidden, inner),
        ("mlp.c_proj", inner, hidden),
    ):
        layer |= {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}  # stored transposed
    ends: Shapes = {
        "wte.weight": (spec.outline.vocab_size, hidden),
        "wpe.weight": (spec.max_positions or 1024, hidden),
    }
    return ends | _layer_norms(hidden, "ln_f") | _stack("h", layer, spec)


def _opt(spec: ModelSpec) -> Shapes:
    hidden, inner, raw = spec.outline.hidden_size, mlp_width(spec), spec.raw
    embedded, bias = raw.get("word_embed_proj_dim") or hidden, raw.get("enable_bias", True)
    layer = _linear("fc1", inner, hidden, bias) | _linear("fc2", hidden, inner, bias)
    for name in ("q", "k", "v", "out"):
        layer |= _linear(f"self_attn.{name}_proj", hidden, hidden, bias)
    ends: Shapes = {
        "decoder.embed_tokens.weight": (spec.outline.vocab_size, embedded),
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
    hidden = spec.outline.hidden_size
    layer = (
        _layer_norms(hidden, "input_layernorm", "post_attention_layernorm")
        | _linear("self_attention.query_key_value", 3 * hidden, hidden)
        | _linear("self_attention.dense", hidden, hidden)
        | _linear("mlp.dense_h_to_4h", 4 * hidden, hidden)
        | _linear("mlp.dense_4h_to_h", hidden, 4 * hidden)
    )
    ends: Shapes = {"word_embeddings.weight": (spec.outline.vocab_size, hidden)}
    return ends | _layer_norms(hidden, "word_embeddings_layernorm", "ln_f") | _stack("h", layer, spec)
