"""A model's config.json beside what we make of it, whichever family or transformers version wrote it."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shard.config import ShardConfig
from shard.families.catalogue import outline, text_config
from shard.families.decoder import vocabulary_projection
from shard.families.settings import Config
from shard.model.architecture import Architecture, Head, Layer
from shard.model.blocks.attention import Attention
from shard.model.blocks.mlp import Mlp
from shard.system.files import read_json
from shard.tasks import GENERATE, TASKS, Task
from shard.types import SetupError

_POSITIONS_FOLLOW_PADDING_ID = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"),
    *("camembert", "data2vec-text", "xmod"),
}
_MOST_SKETCHED_LAYERS = 4096


@dataclass(frozen=True)
class ModelSpec:
    raw: Config
    # Whence every size is read. For a multimodal checkpoint, it is the text model.
    outline: Architecture = field(repr=False)
    is_sketch: bool = False  # the family is not ours, or the config is malformed: only the sizes hold
    task: Task = GENERATE

    @classmethod
    def of(cls, config: ShardConfig) -> "ModelSpec":
        return cls.read(config.model_dir, TASKS[config.task])

    @classmethod
    def read(cls, folder: str | Path, task: Task = GENERATE) -> "ModelSpec":
        return cls.from_config(read_json(Path(folder) / "config.json"), task, str(folder))

    @classmethod
    def from_config(cls, config: Config, task: Task = GENERATE, where: str = "the model") -> "ModelSpec":
        if not task.generates:
            return cls(config, task.encoder(config, where), task=task)
        with suppress(SetupError):  # read_spec reports it, unless the model's own code reads the config
            if model := outline(config):
                return cls(config, model)
        return cls(config, sketch(config), is_sketch=True)

    @property
    def model_type(self) -> str:
        return str(self.raw.get("model_type", ""))

    @property
    def is_quantised(self) -> bool:
        return bool(self.raw.get("quantization_config"))

    @property
    def architecture(self) -> Architecture | None:
        """For a family of ours. It may list entries as unimplemented."""
        return None if self.is_sketch else self.outline

    @property
    def streamed_architecture(self) -> Architecture | None:
        """For the reference of `verify`. None where that is transformers, which holds the whole model."""
        is_causal = all(mixer.is_causal for mixer in self.outline.attentions.values())
        return self.architecture if is_causal and not self.outline.unimplemented else None

    @property
    def max_positions(self) -> int | None:
        # The first Llama configs state no length, and transformers' default of 2,048 is no limit of theirs.
        is_unlimited = self.model_type == "llama" and not self.raw.get("max_position_embeddings")
        return None if is_unlimited else self.outline.max_positions or None

    @property
    def rope_theta(self) -> float:
        """With `rope_scaling`, as transformers 4 takes it. Both are those of the layers with no window."""
        mixers = sorted(self.outline.attentions.values(), key=lambda mixer: bool(mixer.window))
        thetas = (self.outline.ropes[mixer.rope].theta for mixer in mixers if mixer.rope is not None)
        return next(thetas, None) or float(_rope(self.raw)[0] or 1e4)

    @property
    def rope_scaling(self) -> dict[str, Any] | None:
        """It has "rope_type". None for plain RoPE."""
        return _rope(self.raw if self.is_sketch else text_config(self.raw))[1]


def sketch(config: Config) -> Architecture:
    """The sizes under the keys that most families use, with 0 for those that the config does not give."""

    def size(*names: str) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

    family, vocab_size = str(config.get("model_type", "")), size("vocab_size")
    hidden = size("hidden_size", "n_embd", "n_embed", "d_model")
    heads = size("num_attention_heads", "n_head", "num_heads")
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    positions = size("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
    if positions and family in _POSITIONS_FOLLOW_PADDING_ID:
        positions -= 1 + (size("pad_token_id") if "pad_token_id" in config else 1)
    mixer = Attention(
        hidden_size=hidden,
        num_heads=heads,
        num_kv_heads=size("num_key_value_heads") or heads,
        head_dim=size("head_dim") or (hidden // heads if heads else 0),
        query_scale=1.0,
        window=window if isinstance(window, int) else None,
    )
    inner = size("intermediate_size", "ffn_dim", "n_inner") or 4 * hidden
    layer = Layer(mixer, Mlp(hidden_size=hidden, intermediate_size=inner, activation="relu"))
    return Architecture(
        family=family,
        vocab_size=vocab_size,
        hidden_size=hidden,
        max_positions=positions,
        layers=(layer,)
        * max(0, min(size("num_hidden_layers", "n_layer", "num_layers"), _MOST_SKETCHED_LAYERS)),
        head=Head(vocabulary_projection(vocab_size, hidden)),
        tied_embeddings=bool(config.get("tie_word_embeddings", True)),
    )


def _rope(config: Config) -> tuple[float | None, dict[str, Any] | None]:
    """transformers 4 writes rope_theta and rope_scaling; 5 folds both into rope_parameters."""
    parameters = config.get("rope_parameters") or {}
    parameters = parameters.get("full_attention") or parameters
    rope = dict(config.get("rope_scaling") or parameters)
    theta = rope.pop("rope_theta", None) or config.get("rope_theta") or parameters.get("rope_theta")
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return theta, None if rope["rope_type"] == "default" else rope
