"""BERT and its kin: every token sees the whole text, and a layer norm follows each block."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from shard.families.settings import SAVED_CONFIG, Config
from shard.families.value_types import COUNT, NUMBER, SWITCH, TEXT, Kind, check_kinds
from shard.model.architecture import Architecture, Embedding, Head, Layer
from shard.model.blocks.attention import Attention
from shard.model.blocks.mlp import Mlp
from shard.model.ops import Activation
from shard.model.readout import Curve
from shard.model.weights import Norm
from shard.types import SetupError


class _Names(NamedTuple):
    sizes: tuple[str, str, str, str]  # the config's keys for the width, the MLP's width, layers and heads
    activation: str  # its key
    layers: str
    attention: tuple[str, ...]  # the modules of the block's matrices, and then that of its norm
    mlp: tuple[str, ...]
    classifier: tuple[str, Curve, str]  # two dense layers, and what lies between them
    counts_from_padding: bool = False  # whether positions begin after the padding token's id


_BERT = _Names(
    ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    "hidden_act",
    "encoder.layer",
    tuple(
        f"attention.{name}"
        for name in ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
    ),
    ("intermediate.dense", "output.dense", "output.LayerNorm"),
    ("pooler.dense", "tanh", "classifier"),
)
_ROBERTA = _BERT._replace(
    classifier=("classifier.dense", "tanh", "classifier.out_proj"), counts_from_padding=True
)
_DISTILBERT = _Names(
    ("dim", "hidden_dim", "n_layers", "n_heads"),
    "activation",
    "transformer.layer",
    ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"),
    ("ffn.lin1", "ffn.lin2", "output_layer_norm"),
    ("pre_classifier", "relu", "classifier"),
)
ENCODERS = {"distilbert": _DISTILBERT, "bert": _BERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_MOST_LAYERS = 1024


def describe_encoder(config: Config, where: str, head: Callable[[int], Head], otherwise: str) -> Architecture:
    """`head` makes the task's head for a hidden size. `otherwise` is the fix for a model that we lack."""
    family, home = config["model_type"], f"config.json of {where}"
    names, given = ENCODERS[family], {key: value for key, value in config.items() if value is not None}
    required = ("vocab_size", *names.sizes, "max_position_embeddings")
    _check(given, home, names, required, otherwise)
    vocab_size, width, inner, layers, heads, positions = (given[key] for key in required)
    if width % heads:
        raise SetupError(f"In {home}, {heads} heads do not divide the width {width}", SAVED_CONFIG)
    if layers > _MOST_LAYERS:
        raise SetupError(f"{home} has {layers} layers, and the limit is {_MOST_LAYERS}", SAVED_CONFIG)

    is_distilled = family == "distilbert"
    epsilon = 1e-12 if is_distilled else float(given.get("layer_norm_eps", 1e-12))
    norm = Norm("norm", "embeddings.LayerNorm", width, epsilon, is_centred=True)
    padding_id = given.get("pad_token_id", 1) if names.counts_from_padding else None
    token_types = 0 if is_distilled else given.get("type_vocab_size", 2)
    mixer = Attention(
        hidden_size=width,
        sum_norm=norm.like("attention_norm", names.attention[-1]),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=width // heads,
        query_scale=(width // heads) ** -0.5,
        is_causal=False,
        qkv_bias=True,
        output_bias=True,
        modules=names.attention[:-1],
    )
    mlp = Mlp(
        hidden_size=width,
        sum_norm=norm.like("mlp_norm", names.mlp[-1]),
        intermediate_size=inner,
        activation=_ACTIVATIONS[given.get(names.activation, "gelu")],
        mlp_bias=True,
        modules=names.mlp[:-1],
    )
    return Architecture(
        family=family,
        vocab_size=vocab_size,
        hidden_size=width,
        max_positions=positions - (0 if padding_id is None else padding_id + 1),
        layers=(Layer(mixer, mlp),) * layers,
        head=head(width),
        embedding=Embedding("embeddings.word_embeddings", 1.0, positions, token_types, padding_id, norm),
        layers_module=names.layers,
        is_encoder=True,
    )


def _check(given: Config, home: str, names: _Names, required: tuple[str, ...], otherwise: str) -> None:
    kinds = {
        "|".join((*required, "type_vocab_size")): COUNT,
        "layer_norm_eps": NUMBER,
        "is_decoder": SWITCH,
        names.activation: TEXT,
        "pad_token_id": Kind(lambda value: type(value) is int, "a whole number, without quotes or point"),
    }
    check_kinds(given, home, kinds)
    if missing := [key for key in required if key not in given]:
        raise SetupError(f"{home} does not give {', '.join(missing)}", SAVED_CONFIG)
    served: dict[str, Collection[object]] = {
        names.activation: _ACTIVATIONS,
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    }
    for key, values in served.items():
        if key in given and given[key] not in values:
            raise SetupError(
                f"{home} sets {key} to {given[key]!r}, and our encoder has {', '.join(map(str, values))}",
                otherwise,
            )
