"""`python -m shard.models.compile CONFIG_JSON OUT WORKERS`: compile a model's graphs, with no device."""

import time
from pathlib import Path

from loguru import logger

from shard.backends.neuron import compile_graphs
from shard.config import ShardConfig
from shard.models.job import run_job
from shard.models.spec import ModelSpec


def compile_model(config_json: str, out: str, workers: str) -> None:
    config = ShardConfig.from_json(config_json)
    started = time.monotonic()

    def progress(done: int, total: int) -> None:
        if done:
            logger.info(f"Compiled {done} of {total} graphs in {time.monotonic() - started:.0f} s")

    logger.info("Reading the weights and building the graphs")
    compile_graphs(config, ModelSpec.read(config.model_dir), Path(out), int(workers), progress)


if __name__ == "__main__":
    run_job(compile_model)
