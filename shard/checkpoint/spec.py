"""A model's config.json in one vocabulary, whichever family or transformers version wrote it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shard.files import read_json

# What transformers assumes where config.json is silent.
_DEFAULT_THETA = {"mixtral": 1e6}
_DEFAULT_WINDOW = {"mistral": 4096}
_OBEYS_WINDOW = {"llama": False, "mistral": True, "mixtral": True}  # whatever use_sliding_window says
_UNTIED_BY_DEFAULT = {"llama", "mistral", "mixtral", "qwen2"}
_POSITIONS_FOLLOW_PADDING_ID = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"),
    *("camembert", "data2vec-text", "xmod"),
}


@dataclass(frozen=True)
class ModelSpec:
    """Sizes are 0 where the config of an unfamiliar family does not give them."""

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

    @classmethod
    def read(cls, folder: str | Path) -> "ModelSpec":
        return cls.from_config(read_json(Path(folder) / "config.json"))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelSpec":
        def size(*names: str) -> int:
            return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

        model_type = str(config.get("model_type", ""))
        hidden = size("hidden_size", "n_embd", "n_embed", "d_model")
        heads = size("num_attention_heads", "n_head", "num_heads")
        # transformers 4 writes rope_theta and rope_scaling; 5 folds both into rope_parameters.
        rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
        theta = rope.pop("rope_theta", None) or config.get("rope_theta")
        theta = theta or (config.get("rope_parameters") or {}).get("rope_theta")
        rope.setdefault("rope_type", rope.pop("type", "default"))
        window = config.get("sliding_window", _DEFAULT_WINDOW.get(model_type))
        windowed = _OBEYS_WINDOW.get(model_type, config.get("use_sliding_window", model_type != "qwen2"))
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
            sliding_window=window if windowed and isinstance(window, int) else None,
            rope_theta=float(theta or _DEFAULT_THETA.get(model_type, 1e4)),
            rope_scaling=None if rope["rope_type"] == "default" else rope,
            tied_embeddings=bool(config.get("tie_word_embeddings", model_type not in _UNTIED_BY_DEFAULT)),
            raw=config,
        )
