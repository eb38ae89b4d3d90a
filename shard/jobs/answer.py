"""`python -m shard.jobs.answer CONFIG_JSON OUT_FILE`: compute a model's reference answers, with no device."""

from pathlib import Path

from shard.config import ShardConfig
from shard.jobs.frame import run_job
from shard.verify.answers import compute_answers


def answer(config_json: str, out_file: str) -> None:
    compute_answers(ShardConfig.from_json(config_json), Path(out_file))


if __name__ == "__main__":
    run_job(answer)
