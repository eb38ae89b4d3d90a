"""`python -m shard.jobs.name_graphs CONFIG_JSON OUT_FILE`: the names of the NEFFs that a config needs."""

from dataclasses import replace
from pathlib import Path

from shard.backends.neuron.library.compiling import missing_neffs
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.jobs.frame import run_job
from shard.system.files import write_json


def name_graphs(config_json: str, out_file: str) -> None:
    config = replace(ShardConfig.from_json(config_json), compiled_dir=None)
    write_json(Path(out_file), {"names": missing_neffs(config, ModelSpec.read(config.model_dir))})


if __name__ == "__main__":
    run_job(name_graphs)
