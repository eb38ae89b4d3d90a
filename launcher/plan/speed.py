"""What the cost model expects of a config."""

from typing import NamedTuple

from shard.backends.pool import USUAL_SHARE
from shard.backends.profile import Chats
from shard.backends.profiles import profile_of
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig

METHOD = (
    "Speeds and costs are estimates from a model of the device: none was measured. They are for chats that "
    "average a quarter of the limit, as many at once as the requests and the pool allow, with turns that add "
    "256 tokens and answer with as many. The host's work is left out, and so is speculation."
)

_TURN_TOKENS = 256


class Speed(NamedTuple):
    """Estimated tokens a second."""

    request: float
    instance: float


def usual_context(config: ShardConfig) -> int:
    return -(-config.max_total_tokens // USUAL_SHARE)


def usual_requests(config: ShardConfig) -> int:
    """Those that run at once, where they have the usual length."""
    if not config.max_batch_total_tokens:
        return config.max_batch_size
    return min(config.max_batch_total_tokens // usual_context(config), config.max_batch_size)


def estimate(spec: ModelSpec, config: ShardConfig, replicas: int = 1) -> Speed | None:
    context, requests = usual_context(config), usual_requests(config)
    chats = Chats(requests, context, min(_TURN_TOKENS, -(-context // 2)))
    seconds = profile_of(config).token_seconds(spec, config, chats)
    return Speed(1 / seconds, replicas * requests / seconds) if seconds else None


def rough(number: float) -> float:
    """Two significant digits, as an estimate has no more."""
    rounded = float(f"{number:.2g}")
    return round(rounded) if rounded >= 10 else rounded
