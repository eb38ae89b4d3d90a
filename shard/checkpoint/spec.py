"""A model's config.json in one vocabulary, whichever family or transformers version wrote it."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shard.families import Architecture, outline, text_config
from shard.files import read_json
from shard.types import SetupError

_POSITIONS_FOLLOW_PADDING_ID = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"),
    *("camembert", "data2vec-text", "xmod"),
}


@dataclass(frozen=True)
class ModelSpec:
    """Sizes are 0 where the config of an unfamiliar family does not give them.

    For a multimodal checkpoint, all but `model_type` and `raw` describe its text model. Where layers differ,
    `sliding_window` is the shortest and the RoPE is that of the layers with no window.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int | None
    sliding_window: int | None
    rope_theta: float
    rope_scaling: dict[str, Any] | None  # has "rope_type"; None for plain RoPE
    tied_embeddings: bool
    raw: dict[str, Any]
    # For a family of shard.families, unless the config is malformed. It may list entries as unimplemented.
    architecture: Architecture | None = field(default=None, repr=False)

    @classmethod
    def read(cls, folder: str | Path) -> "ModelSpec":
        return cls.from_config(read_json(Path(folder) / "config.json"))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelSpec":
        model = None
        with suppress(SetupError):  # read_spec reports it, unless the model's own code reads the config
            model = outline(config)
        if model is None:
            return cls._from_common_keys(config)
        # The first Llama configs state no length, and transformers' default of 2,048 is no limit of theirs.
        unlimited = config["model_type"] == "llama" and not config.get("max_position_embeddings")
        return cls(
            model_type=config["model_type"],
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            intermediate_size=model.intermediate_size,
            num_layers=model.num_layers,
            num_heads=model.num_heads,
            num_kv_heads=model.num_kv_heads,
            head_dim=model.head_dim,
            max_positions=None if unlimited else model.max_positions,
            sliding_window=min((layer.window for layer in model.layers if layer.window), default=None),
            rope_theta=model.ropes[0].theta,
            rope_scaling=_rope(text_config(config))[1],
            tied_embeddings=model.tied_embeddings,
            raw=config,
            architecture=model,
        )

    @classmethod
    def _from_common_keys(cls, config: dict[str, Any]) -> "ModelSpec":
        def size(*names: str) -> int:
            return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

        model_type = str(config.get("model_type", ""))
        hidden = size("hidden_size", "n_embd", "n_embed", "d_model")
        heads = size("num_attention_heads", "n_head", "num_heads")
        theta, scaling = _rope(config)
        window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        positions = size("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
        if positions and model_type in _POSITIONS_FOLLOW_PADDING_ID:
            positions -= 1 + (size("pad_token_id") if "pad_token_id" in config else 1)
        return cls(
            model_type=model_type,
            vocab_size=size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=size("intermediate_size", "ffn_dim", "n_inner") or 4 * hidden,
            num_layers=size("num_hidden_layers", "n_layer", "num_layers"),
            num_heads=heads,
            num_kv_heads=size("num_key_value_heads") or heads,
            head_dim=size("head_dim") or (hidden // heads if heads else 0),
            max_positions=positions or None,
            sliding_window=window if isinstance(window, int) else None,
            rope_theta=float(theta or 1e4),
            rope_scaling=scaling,
            tied_embeddings=bool(config.get("tie_word_embeddings", True)),
            raw=config,
        )


def _rope(config: dict[str, Any]) -> tuple[float | None, dict[str, Any] | None]:
    """transformers 4 writes rope_theta and rope_scaling; 5 folds both into rope_parameters."""
    parameters = config.get("rope_parameters") or {}
    parameters = parameters.get("full_attention") or parameters
    rope = dict(config.get("rope_scaling") or parameters)
    theta = rope.pop("rope_theta", None) or config.get("rope_theta") or parameters.get("rope_theta")
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return theta, None if rope["rope_type"] == "default" else rope
