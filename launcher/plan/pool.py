"""How many requests run at once, and the KV cache that they get: a pool of blocks, or a slot for each."""

from dataclasses import replace
from functools import cache

from launcher.plan.choices import POOL, Choices
from launcher.plan.memory import MOST_POOL_TOKENS, has_headroom, largest_pool
from launcher.plan.speed import estimate, usual_context
from shard.backends.pool import Pool, block_size
from shard.backends.profiles import profile_of
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import SetupError

DEFAULT_BATCH_SIZE = 4

_BATCH_SIZES = (128, 64, 32, 16, 8, 4, 2)  # that the cost model chooses from
_SHORT_LIMIT = 4096
_WORTHWHILE = 4 / 3  # what twice the requests must gain, since each of them then gets its tokens more slowly
_LEAST_POOL = 0.7  # of that for a single request
_MOST_FULL_BATCHES = 128  # in a pool. A small model would have room for far more than is ever reused


def is_paged(spec: ModelSpec, config: ShardConfig) -> bool:
    return profile_of(config).capabilities(spec, config).appends


def choose_before_cores(chosen: Choices, spec: ModelSpec, bare: ShardConfig) -> None:
    """All that does not depend on the device's memory."""
    config = chosen.applied_to(bare)
    pool, length, has_pool = config.max_batch_total_tokens, config.max_total_tokens, is_paged(spec, config)
    if POOL in chosen.values and pool < length:
        raise SetupError(
            f"{chosen.quote(POOL)} and {chosen.quote('max_total_tokens')}",
            f"the longest request must fit, so raise the first to {length} or more, or leave it unset.",
        )
    if not _fills_device(spec, config):
        if pool // length > (DEFAULT_BATCH_SIZE if has_pool else 0):
            chosen.offer("max_batch_size", pool // length, f"{chosen.origins[POOL]} / max_total_tokens")
        chosen.offer("max_batch_size", DEFAULT_BATCH_SIZE, "the default")
    if has_pool:
        chosen.offer("block_size", block_size(config), f"the default for {config.engine}")
    else:
        for name in (POOL, "block_size"):
            chosen.overrule(name, 0, "the engine, which has slots and no pool")


def choose_after_cores(chosen: Choices, spec: ModelSpec, bare: ShardConfig) -> None:
    """A pool is left with its true size, which an artifact records."""
    if _fills_device(spec, bare):
        if "max_batch_size" not in chosen.values:
            chosen.offer("max_batch_size", _best_batch(spec, chosen.applied_to(bare)), "the cost model")
        if POOL not in chosen.values:
            chosen.offer(POOL, *_filling(spec, chosen.applied_to(bare)))
    config = chosen.applied_to(bare)
    if is_paged(spec, config):
        chosen.offer(POOL, config.full_batch_tokens, "max_batch_size x max_total_tokens")
        if (tokens := Pool.of(spec.outline, config).tokens) != chosen.values[POOL]:
            chosen.overrule(POOL, tokens, f"{chosen.origins[POOL]}, rounded up to whole blocks")


def least(config: ShardConfig) -> ShardConfig:
    """With the smallest default pool that is worth serving: one that holds its requests as short chats."""
    if config.engine != "native" or config.max_batch_total_tokens:
        return config
    chats = config.max_batch_size * usual_context(_short(config))
    return replace(config, max_batch_total_tokens=max(chats, config.max_total_tokens))


def _short(config: ShardConfig) -> ShardConfig:
    return replace(
        config, max_total_tokens=min(config.max_total_tokens, _SHORT_LIMIT), max_batch_total_tokens=0
    )


def _fills_device(spec: ModelSpec, config: ShardConfig) -> bool:
    return config.engine == "native" and not config.emulate and spec.architecture is not None


def _filling(spec: ModelSpec, config: ShardConfig) -> tuple[int, str]:
    largest = largest_pool(spec, config)
    most = min(_MOST_FULL_BATCHES * config.full_batch_tokens, MOST_POOL_TOKENS)
    if not largest:
        return config.max_total_tokens, "max_total_tokens, as no pool leaves headroom"
    if largest >= most:
        return most, "the most that is worth keeping"
    return largest, "the device memory that is left"


def _best_batch(spec: ModelSpec, config: ShardConfig) -> int:
    """The most requests that are worthwhile. They are judged on short chats, which any limit also gets."""
    length, given = config.max_total_tokens, config.max_batch_total_tokens
    short = _short(config)
    # Each request takes memory from the pool: for wider graphs, and in the layers with a window.
    least_pool = max(length, int(_LEAST_POOL * largest_pool(spec, replace(config, max_batch_size=1))))

    def has_room(requests: int) -> bool:
        used = requests * usual_context(short)
        pool = min(max(used, least_pool), given or MOST_POOL_TOKENS)
        sized = replace(config, max_batch_size=requests, max_batch_total_tokens=pool)
        return used <= pool and has_headroom(spec, sized)

    @cache
    def rate(requests: int) -> float:
        speed = estimate(spec, replace(short, max_batch_size=requests))
        return speed.instance if speed else 0.0

    return next((n for n in _BATCH_SIZES if has_room(n) and rate(n) >= _WORTHWHILE * rate(n // 2)), 1)
