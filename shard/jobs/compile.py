"""`python -m shard.jobs.compile CONFIG_JSON OUT WORKERS`: compile a model's graphs, with no device."""

import time
from collections.abc import Callable
from pathlib import Path

from loguru import logger

from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.jobs.frame import run_job
from shard.system.progress import report


def compile_model(config_json: str, out: str, workers: str) -> None:
    config = ShardConfig.from_json(config_json)
    started = time.monotonic()

    def progress(done: int, total: int) -> None:
        report(done, total, "graphs")
        if done:
            logger.info(f"Compiled {done} of {total} graphs in {time.monotonic() - started:.0f} s")

    report(note="building the graphs")
    logger.info(f"Building the graphs of the {config.neuron_engine} engine")
    if config.neuron_engine == "native":
        from shard.backends.neuron.native import compiling as native

        compile_graphs: Callable[..., object] = native.compile_graphs
    else:
        from shard.backends.neuron.library import compiling as library

        compile_graphs = library.compile_graphs
    compile_graphs(config, ModelSpec.of(config), Path(out), int(workers), progress)


if __name__ == "__main__":
    run_job(compile_model)
