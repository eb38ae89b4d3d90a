"""DistilBERT, BERT and RoBERTa with an answer head: their sizes, and the names of their tensors."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shard.checkpoint.tensors import Shapes, require_tensors
from shard.checkpoint.value_types import COUNT, NUMBER, SWITCH, TEXT, Kind, check_kinds
from shard.files import read_json
from shard.types import SetupError

# Of the tensors' names and shapes below, which compiled graphs take. A manifest has it among its parameters.
# A release that raises it must go on loading the artifacts of earlier revisions.
REVISION, REVISION_KEY = 1, "encoder_revision"

MATRICES = ("q", "k", "v", "o", "up", "down")
NORMS = ("attention_norm", "mlp_norm")


class _Family(NamedTuple):
    sizes: tuple[str, str, str, str]  # the config's keys for the width, the MLP's width, layers and heads
    activation: str  # its key
    layers: str  # what precedes a layer's number in the names of its tensors
    modules: tuple[str, ...]  # in the order of MATRICES and NORMS


_BERT = _Family(
    ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    "hidden_act",
    "encoder.layer",
    (
        *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
        *("intermediate.dense", "output.dense", "attention.output.LayerNorm", "output.LayerNorm"),
    ),
)
_DISTILBERT = _Family(
    ("dim", "hidden_dim", "n_layers", "n_heads"),
    "activation",
    "transformer.layer",
    (
        *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        *("ffn.lin1", "ffn.lin2", "sa_layer_norm", "output_layer_norm"),
    ),
)
FAMILIES = {"distilbert": _DISTILBERT, "bert": _BERT, "roberta": _BERT}

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "relu": "relu",
}
_WORDS, _HEAD = "embeddings.word_embeddings.weight", "qa_outputs.weight"
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_SAVED_CONFIG = "use the config.json that was saved with these weights."
_ANOTHER_MODEL = "choose a model such as distilbert/distilbert-base-cased-distilled-squad."


@dataclass(frozen=True)
class EncoderModel:
    family: str
    vocab_size: int
    hidden_size: int
    inner_size: int
    num_layers: int
    num_heads: int
    positions: int  # the rows of their table
    token_types: int  # likewise; DistilBERT has none
    padding_id: int | None  # for RoBERTa, whose positions count on from it
    norm_epsilon: float
    activation: str

    @classmethod
    def read(cls, folder: str | Path) -> "EncoderModel":
        return cls.from_config(read_json(Path(folder) / "config.json"), str(folder))

    @classmethod
    def from_config(cls, config: dict[str, Any], where: str) -> "EncoderModel":
        name, home = config.get("model_type", ""), f"config.json of {where}"
        if name not in FAMILIES:
            raise SetupError(
                f"Question answering serves {', '.join(FAMILIES)}, and {where} has the model_type {name}",
                _ANOTHER_MODEL,
            )
        family, given = FAMILIES[name], {key: value for key, value in config.items() if value is not None}
        required = ("vocab_size", *family.sizes, "max_position_embeddings")
        kinds = {
            "|".join((*required, "type_vocab_size")): COUNT,
            "layer_norm_eps": NUMBER,
            "is_decoder": SWITCH,
            family.activation: TEXT,
            "pad_token_id": Kind(lambda value: type(value) is int, "a whole number, without quotes or point"),
        }
        check_kinds(given, home, kinds)
        if missing := [key for key in required if key not in given]:
            raise SetupError(f"{home} does not give {', '.join(missing)}", _SAVED_CONFIG)
        served: dict[str, Collection[object]] = {
            family.activation: _ACTIVATIONS,
            "position_embedding_type": ("absolute",),
            "is_decoder": (False,),
        }
        for key, values in served.items():
            if key in given and given[key] not in values:
                raise SetupError(
                    f"{home} sets {key} to {given[key]!r}, and our encoder has {', '.join(map(str, values))}",
                    _ANOTHER_MODEL,
                )
        vocab_size, width, inner, layers, heads, positions = (given[key] for key in required)
        if width % heads:
            raise SetupError(f"In {home}, {heads} heads do not divide the width {width}", _SAVED_CONFIG)
        is_distilled = name == "distilbert"
        return cls(
            *(name, vocab_size, width, inner, layers, heads, positions),
            token_types=0 if is_distilled else given.get("type_vocab_size", 2),
            padding_id=given.get("pad_token_id", 1) if name == "roberta" else None,
            norm_epsilon=1e-12 if is_distilled else float(given.get("layer_norm_eps", 1e-12)),
            activation=_ACTIVATIONS[given.get(family.activation, "gelu")],
        )

    @property
    def max_length(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def tables(self) -> Shapes:
        """The embeddings, whose rows the host looks up and adds."""
        rows = {"word": self.vocab_size, "position": self.positions, "token_type": self.token_types}
        return {name: (count, self.hidden_size) for name, count in rows.items() if count}

    def modules(self) -> Shapes:
        """The shape of the weight of each matrix and norm. Each also has a bias."""
        width, inner = self.hidden_size, self.inner_size
        layer: Shapes = {
            **dict.fromkeys(MATRICES, (width, width)),
            "up": (inner, width),
            "down": (width, inner),
            **dict.fromkeys(NORMS, (width,)),
        }
        layers = {f"{at}.{role}": shape for at in range(self.num_layers) for role, shape in layer.items()}
        return {"norm": (width,), **layers, "head": (2, width)}

    def shapes(self) -> Shapes:
        """Every tensor, by our name for it."""
        shapes = self.tables()
        for name, shape in self.modules().items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes

    def stored_names(self, stored: Collection[str], where: object) -> dict[str, str]:
        """What a checkpoint with these tensors calls each of ours. One that lacks any is refused."""
        head = next((name for name in stored if name.endswith(_HEAD)), None)
        if head is None:
            raise SetupError(
                f"{where} has no trained answer head: its weights lack {_HEAD}",
                f"fine-tune it as AutoModelForQuestionAnswering, or {_ANOTHER_MODEL}",
            )
        # Wrappers such as torch.compile put more in front of each name than the family's own prefix.
        prefix = next((name.removesuffix(_WORDS) for name in stored if name.endswith(_WORDS)), "")
        family = FAMILIES[self.family]
        if any(name.startswith(f"{prefix}{family.layers}.{self.num_layers}.") for name in stored):
            raise SetupError(
                f"config.json of {where} has {self.num_layers} layers, and the weights have more",
                _SAVED_CONFIG,
            )
        modules = {"norm": f"{prefix}embeddings.LayerNorm", "head": head.removesuffix(".weight")}
        for at in range(self.num_layers):
            for role, module in zip((*MATRICES, *NORMS), family.modules, strict=True):
                modules[f"{at}.{role}"] = f"{prefix}{family.layers}.{at}.{module}"
        names = {name: f"{prefix}embeddings.{name}_embeddings.weight" for name in self.tables()}
        for name, module in modules.items():
            names |= {f"{name}.{part}": _spelling(f"{module}.{part}", stored) for part in ("weight", "bias")}
        require_tensors([name for name in names.values() if name not in stored], where)
        return names


def _spelling(name: str, stored: Collection[str]) -> str:
    """Checkpoints that came from TensorFlow name a norm's tensors in its way."""
    for new, old in _OLD_NAMES.items():
        if name.endswith(new) and name.replace(new, old) in stored:
            return name.replace(new, old)
    return name
