"""What the cost model expects of a config, and the sizes of a paged cache that follow from it."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from launcher.plan.memory import has_headroom, largest_pool
from shard.backends.pool import USUAL_SHARE
from shard.backends.profile import Chats
from shard.backends.profiles import profile_of
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig

METHOD = (
    "Speeds and costs are estimates from a model of the device: none was measured. They are for chats that "
    "average a quarter of the limit and keep the server full, with turns that add 256 tokens and answer with "
    "as many. The host's work is left out, and so is speculation."
)

_TURN_TOKENS = 256
_MOST_REQUESTS, _SHORT_LIMIT = 128, 4096
_LEAST_POOL = 0.7  # of that for a single request
_WORTHWHILE = 4 / 3  # what twice the requests must gain, since each of them then gets its tokens more slowly
_MOST_FULL_BATCHES = 128  # in a pool. A small model would have room for far more than is ever reused


class Speed(NamedTuple):
    """Estimated tokens a second."""

    request: float
    instance: float


def usual_requests(config: ShardConfig) -> int:
    """Those that run at once, where they have the usual length."""
    room = config.max_batch_total_tokens // _context(config)
    return min(room, config.max_batch_size) or config.max_batch_size


def estimate(spec: ModelSpec, config: ShardConfig, replicas: int = 1) -> Speed | None:
    context, requests = _context(config), usual_requests(config)
    chats = Chats(requests, context, min(_TURN_TOKENS, -(-context // 2)))
    seconds = profile_of(config).token_seconds(spec, config, chats)
    return Speed(1 / seconds, replicas * requests / seconds) if seconds else None


def filled(spec: ModelSpec, config: ShardConfig) -> ShardConfig:
    """With the pool that the device's memory holds, unless it has one. At the least, one request fits."""
    if config.max_batch_total_tokens:
        return config
    most = _MOST_FULL_BATCHES * config.max_batch_size * config.max_total_tokens
    return replace(
        config, max_batch_total_tokens=max(largest_pool(spec, config, most), config.max_total_tokens)
    )


def best_batch(spec: ModelSpec, config: ShardConfig) -> int:
    """The most requests that are worthwhile. They are judged on short chats, which any limit also gets."""
    short = replace(
        config, max_total_tokens=min(config.max_total_tokens, _SHORT_LIMIT), max_batch_total_tokens=0
    )

    @cache
    def rate(requests: int) -> float:
        speed = estimate(spec, replace(short, max_batch_size=requests))
        return speed.instance if speed else 0.0

    @cache
    def pool(requests: int) -> int:
        sized = replace(config, max_batch_size=requests)
        if config.max_batch_total_tokens:
            return config.max_batch_total_tokens * (requests == 1 or has_headroom(spec, sized))
        return largest_pool(spec, sized)

    for requests in (_MOST_REQUESTS >> halved for halved in range(_MOST_REQUESTS.bit_length() - 1)):
        # Each request has room set aside in the layers with a window, which the pool loses.
        is_roomy = rate(requests) >= _WORTHWHILE * rate(requests // 2) and pool(requests) >= max(
            requests * _context(short), _LEAST_POOL * pool(1)
        )
        if is_roomy:
            return requests
    return 1


def rough(number: float) -> float:
    """Two significant digits, as an estimate has no more."""
    rounded = float(f"{number:.2g}")
    return round(rounded) if rounded >= 10 else rounded


def _context(config: ShardConfig) -> int:
    return -(-config.max_total_tokens // USUAL_SHARE)
