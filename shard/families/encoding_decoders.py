"""A decoder that reads a text in one pass and keeps no cache, as Qwen3-Embedding and its reranker do."""

from collections.abc import Iterator
from dataclasses import replace

from shard.families.catalogue import outline
from shard.families.settings import Config
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.blocks.mlp import GatedMlp, Mlp
from shard.model.weights import Norm
from shard.types import SetupError


def describe_as_encoder(config: Config, where: str, otherwise: str) -> Architecture | None:
    """None for a family that we do not know. `otherwise` is the fix for a model that we lack."""
    if (model := outline(config)) is None:
        return None
    if lacking := list(dict.fromkeys(_lacking(model))):
        raise SetupError(
            f"{where} has {' and '.join(lacking)}, which we lack for a model that generates no text",
            otherwise,
        )
    # Past such a length, RoPE would turn all of a text by other angles.
    lengths = (model.max_positions, *(rope.short_length for rope in model.ropes))
    return replace(model, max_positions=min(filter(None, lengths)), is_encoder=True)


def _lacking(model: Architecture) -> Iterator[str]:
    yield from model.unimplemented
    if model.embedding.by_layer:
        yield "an embedding for each layer"
    for block in (block for layer in dict.fromkeys(model.layers) for block in layer.blocks):
        if type(block) not in (Attention, GatedMlp, Mlp) or block.sum_scale:
            yield f"a block of the kind {type(block).__name__}"
        if any(isinstance(weight, Norm) and weight.split for weight in block.weights()):
            yield "a norm over several heads"
    for mixer in model.blocks(Attention):
        features = {"sinks": mixer.has_sinks, "shared keys": mixer.shares_keys, "growth": mixer.growth_rate}
        yield from (f"attention with {name}" for name, is_there in features.items() if is_there)
