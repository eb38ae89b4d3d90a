"""`python -m shard.answering.compile CONFIG_JSON OUT WORKERS`: compile an encoder, with no device."""

from pathlib import Path

from loguru import logger

from shard.answering.graphs import compile_encoder
from shard.config import ShardConfig
from shard.jobs.frame import run_job


def compile_model(config_json: str, out: str, workers: str) -> None:
    def progress(done: int, total: int) -> None:
        if done:
            logger.info(f"Compiled {done} of {total} graphs")

    compile_encoder(ShardConfig.from_json(config_json), Path(out), int(workers), progress)


if __name__ == "__main__":
    run_job(compile_model)
