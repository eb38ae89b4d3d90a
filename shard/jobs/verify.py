"""`python -m shard.jobs.verify CONFIG_JSON OUT`: compare an engine with the reference, and write a report."""

from dataclasses import replace
from pathlib import Path

from shard.backends.load import load_backend, load_encoder
from shard.config import ShardConfig
from shard.jobs.frame import run_job
from shard.system.logs import phase
from shard.tasks import TASKS
from shard.verify.comparison import verify


def verify_model(config_json: str, out: str) -> None:
    config = ShardConfig.from_json(config_json)
    if config.neuron_engine == "native":  # its graphs take any prompt, and only long ones reach them all
        config = replace(config, max_input_tokens=config.max_total_tokens)
    with phase("Loading the model"):
        backend = load_backend(config) if TASKS[config.task].generates else load_encoder(config)
    Path(out).write_text(verify(config, backend).model_dump_json())


if __name__ == "__main__":
    run_job(verify_model)
