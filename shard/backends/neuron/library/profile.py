"""What the library engine serves, and what that costs, from a config alone and without torch."""

import math

from shard.backends.neuron.costs import Work, exchange, product
from shard.backends.neuron.library.layout import (
    attention_of,
    batches_continuously,
    buckets,
    flash_buckets,
    kv_heads_per_core,
)
from shard.backends.neuron.library.support import check_supported, max_slot_length
from shard.backends.profile import Chats, Features, GraphPlan, MemoryNeeds, Profile
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import anatomy, parameter_count
from shard.config import DTYPE_BYTES, ShardConfig

_SOFTMAX_PASSES = 5  # over each score: to mask it, find the best, subtract that, raise it and sum


class LibraryProfile:
    def check(self, spec: ModelSpec, config: ShardConfig) -> None:
        check_supported(spec, config)

    def capabilities(self, spec: ModelSpec, config: ShardConfig) -> Features:
        return Features(
            appends=False, prompt_logits=config.enable_prefill_logprobs, max_slot_length=max_slot_length(spec)
        )

    def graphs(self, spec: ModelSpec, config: ShardConfig) -> GraphPlan:
        return GraphPlan(*buckets(spec, config))

    def memory(self, spec: ModelSpec, config: ShardConfig) -> MemoryNeeds | None:
        known = anatomy(spec)
        if known is None:
            return None
        whole = parameter_count(spec) * DTYPE_BYTES[config.dtype]
        tokens = config.full_batch_tokens
        return MemoryNeeds(
            # The embedding stays on the host, and the head is on the device even when it is tied to it.
            weights=known.body_size * (1 if config.quantize else DTYPE_BYTES[config.dtype]),
            cache=config.num_cores * tokens * _token_bytes(spec, config),
            scratch=_logits(spec, config) + _scores(spec, config),
            host=whole,
            trunks=sum(map(len, buckets(spec, config))),
            compiling=whole,
        )

    def token_seconds(self, spec: ModelSpec, config: ShardConfig, chats: Chats) -> float | None:
        """Each turn computes its whole history, and a step reads every slot as far as the longest."""
        if anatomy(spec) is None:
            return None
        sizes, slots = buckets(spec, config), config.max_batch_size
        extent = next(size for size in sizes.decode if size >= min(2 * chats.context, sizes.decode[-1]))
        width = next((size for size in sizes.prompt if size >= chats.context), chats.context)
        prompt = call_work(spec, config, _prompts_at_once(spec, config), width, width).seconds()
        return call_work(spec, config, slots, 1, extent).seconds() + prompt * chats.requests / chats.turn


def call_work(spec: ModelSpec, config: ShardConfig, rows: int, width: int, extent: int) -> Work:
    """From the model's sizes, as only the library can build its graphs. A step has a width of 1."""
    known, model, block, cores = anatomy(spec), spec.outline, attention_of(spec), config.num_cores
    assert known is not None
    itemsize, tokens, layers = DTYPE_BYTES[config.dtype], rows * width, model.num_layers
    heads, in_layers = math.ceil(model.num_heads / cores), (known.body_size - known.embedding_size) // cores
    work = Work(
        read=known.body_size / cores * (1 if config.quantize else itemsize)
        + (width == 1) * rows * extent * _token_bytes(spec, config),
        elements=_SOFTMAX_PASSES * layers * heads * tokens * extent,
        returned=rows * model.vocab_size * itemsize,
    )
    matrix = product(1, tokens, model.hidden_size, model.hidden_size, itemsize)
    work = work.plus(matrix._replace(spilled=0), in_layers / model.hidden_size**2)
    work = work.plus(product(rows * heads, width, block.head_dim, extent, itemsize), 2 * layers)
    return work.plus(exchange(tokens * model.hidden_size * itemsize, cores), 2 * layers)


def _token_bytes(spec: ModelSpec, config: ShardConfig) -> int:
    """Of the cache, on one core."""
    features = kv_heads_per_core(spec, config.num_cores) * attention_of(spec).head_dim
    return 2 * spec.outline.num_layers * features * DTYPE_BYTES[config.dtype]


def _prompts_at_once(spec: ModelSpec, config: ShardConfig) -> int:
    return 1 if batches_continuously(spec, config) else config.max_batch_size


def _logits(spec: ModelSpec, config: ShardConfig) -> int:
    """A row for each slot, and for prompt logprobs one for each position of the longest bucket."""
    longest = max(buckets(spec, config).prompt, default=0) if config.enable_prefill_logprobs else 0
    rows = config.max_batch_size + longest * _prompts_at_once(spec, config)
    return rows * spec.outline.vocab_size * DTYPE_BYTES[config.dtype]


def _scores(spec: ModelSpec, config: ShardConfig) -> int:
    """One layer's, in float32. They grow with the square of a prompt's length, except in the flash kernel."""
    longest = max(set(buckets(spec, config).prompt) - set(flash_buckets(spec, config)), default=0)
    pairs = max(_prompts_at_once(spec, config) * longest**2, config.full_batch_tokens)
    heads = math.ceil(spec.outline.num_heads / config.num_cores) * config.num_cores
    return heads * pairs * DTYPE_BYTES["float32"]


PROFILE: Profile = LibraryProfile()
