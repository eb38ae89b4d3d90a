"""What the library engine serves, and what that costs, from a config alone and without torch."""

import math

from shard.backends.neuron.library.layout import (
    attention_of,
    batches_continuously,
    buckets,
    flash_buckets,
    kv_heads_per_core,
)
from shard.backends.neuron.library.support import check_supported, max_slot_length
from shard.backends.profile import Features, GraphPlan, MemoryNeeds, Profile, slot_bytes
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import anatomy, parameter_count
from shard.config import DTYPE_BYTES, ShardConfig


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
        kv_heads = kv_heads_per_core(spec, config.num_cores) * config.num_cores
        return MemoryNeeds(
            # The embedding stays on the host, and the head is on the device even when it is tied to it.
            weights=known.body_size * (1 if config.quantize else DTYPE_BYTES[config.dtype]),
            slot=slot_bytes(config, spec.outline.num_layers * kv_heads * attention_of(spec).head_dim),
            scratch=_logits(spec, config) + _scores(spec, config),
            host=whole,
            trunks=sum(map(len, buckets(spec, config))),
            compiling=whole,
        )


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
    pairs = max(_prompts_at_once(spec, config) * longest**2, config.max_batch_size * config.max_total_tokens)
    heads = math.ceil(spec.outline.num_heads / config.num_cores) * config.num_cores
    return heads * pairs * DTYPE_BYTES["float32"]


PROFILE: Profile = LibraryProfile()
