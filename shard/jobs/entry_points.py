"""`python -m shard.jobs.entry_points CONFIG_JSON`: fail if the SDK lacks what the native engine calls."""

from shard.backends.neuron.native.sdk.opening import find_runtime
from shard.config import ShardConfig
from shard.jobs.frame import run_job


def entry_points(config_json: str) -> None:
    find_runtime(ShardConfig.from_json(config_json))


if __name__ == "__main__":
    run_job(entry_points)
