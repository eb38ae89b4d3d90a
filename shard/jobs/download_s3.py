"""`python -m shard.jobs.download_s3 BUCKET PREFIX FOLDER OBJECT...`: fetch large files from S3.

Each OBJECT is the JSON of the version that the launcher's listing showed.
"""

import json
from pathlib import Path

from shard.checkpoint.s3 import Prefix
from shard.checkpoint.s3_client import Bucket, S3Object
from shard.jobs.frame import run_job
from shard.system.progress import Progress
from shard.system.progress_text import BYTES


def download_s3(bucket: str, prefix: str, folder: str, *objects: str) -> None:
    wanted = [S3Object(*json.loads(each)) for each in objects]
    files = {each.key.removeprefix(prefix): each for each in wanted}
    with Progress("", sum(each.size for each in wanted), BYTES) as progress:
        Prefix(Bucket(bucket), prefix, files, Path(folder)).download(list(files), progress.advance)


if __name__ == "__main__":
    run_job(download_s3)
