"""`python -m shard.jobs.compile CONFIG_JSON OUT WORKERS`: compile a model's graphs, with no device."""

import importlib
import time
from pathlib import Path

from loguru import logger

from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.jobs.frame import run_job


def compile_model(config_json: str, out: str, workers: str) -> None:
    config = ShardConfig.from_json(config_json)
    started = time.monotonic()

    def progress(done: int, total: int) -> None:
        if done:
            logger.info(f"Compiled {done} of {total} graphs in {time.monotonic() - started:.0f} s")

    logger.info(f"Building the graphs of the {config.neuron_engine} engine")
    compiling = importlib.import_module(f"shard.backends.neuron.{config.neuron_engine}.compiling")
    compiling.compile_graphs(config, ModelSpec.read(config.model_dir), Path(out), int(workers), progress)


if __name__ == "__main__":
    run_job(compile_model)
