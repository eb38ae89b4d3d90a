"""`python -m shard.models.name_graphs CONFIG_JSON OUT_FILE`: the names of the NEFFs that a config needs."""

from dataclasses import replace
from pathlib import Path

from shard.backends.neuron import missing_neffs
from shard.config import ShardConfig
from shard.models.files import write_json
from shard.models.job import run_job
from shard.models.spec import ModelSpec


def name_graphs(config_json: str, out_file: str) -> None:
    config = replace(ShardConfig.from_json(config_json), compiled_dir=None)
    write_json(Path(out_file), {"names": missing_neffs(config, ModelSpec.read(config.model_dir))})


if __name__ == "__main__":
    run_job(name_graphs)
