"""The lengths for which the library engine compiles a graph."""

from typing import NamedTuple

from shard.backends.neuron.library.layout import batches_continuously, builds_optimum_graphs
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig

_SMALLEST_BUCKET = 128


class Buckets(NamedTuple):
    """The lengths that get a graph each, ascending."""

    prompt: tuple[int, ...]
    decode: tuple[int, ...]


def buckets(spec: ModelSpec, config: ShardConfig) -> Buckets:
    """Those that the config brings from an artifact, since its NEFFs fit no others, or else the default."""
    default = _default_buckets(spec, config)
    return Buckets(
        default.prompt if config.prompt_buckets is None else tuple(config.prompt_buckets),
        default.decode if config.decode_buckets is None else tuple(config.decode_buckets),
    )


def _default_buckets(spec: ModelSpec, config: ShardConfig) -> Buckets:
    length = config.max_total_tokens
    continuous = batches_continuously(spec, config)
    if builds_optimum_graphs(config):
        if continuous:
            return Buckets((length,), (length,))
        decode = _ladder(length, 2)
        return Buckets(() if spec.model_type == "gpt2" else tuple(size // 2 for size in decode), decode)
    # A static batch is prefilled again with all its history, so its prompts are as long as its slots.
    longest = config.max_input_tokens if continuous else length
    needed = [size for size in _ladder(length, 2) if size == _SMALLEST_BUCKET or size < 2 * longest]
    # The graph of a whole slot is always there: it is the one that can overwrite all of a slot's cache.
    # Decoding is bound by the weights more than by the length, so it gets fewer graphs.
    return Buckets(tuple(sorted({*needed, length})), _ladder(length, 4))


def _ladder(length: int, factor: int) -> tuple[int, ...]:
    sizes = [_SMALLEST_BUCKET]
    while sizes[-1] < length:
        sizes.append(sizes[-1] * factor)
    return (*sizes[:-1], length)
