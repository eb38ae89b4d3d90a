"""How transformers-neuronx arranges a model: its batching, its buckets, and the KV heads on a core."""

from typing import NamedTuple

from loguru import logger

from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.model.blocks.attention import Attention
from shard.types import SetupError

CONTINUOUS_FAMILIES = ("llama", "mistral", "mixtral")
FAMILIES = (*CONTINUOUS_FAMILIES, "gpt2", "opt", "bloom")
_SMALLEST_BUCKET = 128
_FLASH_FROM = 4096
_FLASH_TILE = 256  # AWS advises lengths that are multiples of 256 or 512


def builds_optimum_graphs(config: ShardConfig) -> bool:
    """optimum-neuron has no graph for prompt logits, so asking for them rules its graphs out."""
    return config.optimum_graphs and not config.enable_prefill_logprobs


def batches_continuously(spec: ModelSpec, config: ShardConfig) -> bool:
    if builds_optimum_graphs(config):
        return spec.model_type in ("llama", "mistral") and config.max_batch_size > 1
    return spec.model_type in CONTINUOUS_FAMILIES


def attention_of(spec: ModelSpec) -> Attention:
    """The library builds every layer like the first."""
    if (first := spec.outline.attentions.get(0)) is None:
        raise SetupError(
            f"The library engine has no model family {spec.model_type!r}", "use --neuron-engine native."
        )
    return first


def shortest_window(spec: ModelSpec) -> int | None:
    return min(filter(None, (mixer.window for mixer in spec.outline.attentions.values())), default=None)


def expert_count(spec: ModelSpec) -> int:
    return int(spec.raw.get("num_local_experts", 8))


def kv_heads_per_core(spec: ModelSpec, num_cores: int) -> int:
    """KV heads in each core's cache. Where they do not divide, the library pads or replicates them."""
    heads, kv_heads = attention_of(spec).num_heads, attention_of(spec).num_kv_heads
    if kv_heads % num_cores == 0:
        return kv_heads // num_cores
    heads_per_core = -(-heads // num_cores)
    padding = heads_per_core * num_cores - heads
    if kv_heads < heads and num_cores % kv_heads == 0 and padding % kv_heads == 0:
        return 1
    return 1 if heads_per_core * kv_heads == heads else heads_per_core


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


def flash_buckets(spec: ModelSpec, config: ShardConfig) -> tuple[int, ...]:
    """The prompt buckets whose attention is AWS's flash kernel, which no shorter bucket runs."""
    widths = buckets(spec, config).prompt if spec.model_type == "llama" else ()
    return tuple(width for width in widths if width >= _FLASH_FROM)


def log_flash_buckets(spec: ModelSpec, config: ShardConfig) -> None:
    widths = flash_buckets(spec, config)
    if widths:
        logger.info(f"The graphs for prompts of {list(widths)} tokens use AWS's flash attention kernel")
    for width in widths:
        if spare := width % _FLASH_TILE:
            logger.warning(
                f"AWS advises a multiple of {_FLASH_TILE} tokens for that kernel, and one graph has {width}. "
                f"If it fails to compile or fails the self-check, use --max-total-tokens {width - spare} "
                f"or {width - spare + _FLASH_TILE}."
            )


def _default_buckets(spec: ModelSpec, config: ShardConfig) -> Buckets:
    length = config.max_total_tokens
    continuous = batches_continuously(spec, config)
    if config.few_graphs:
        return Buckets((length,), (length,))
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
