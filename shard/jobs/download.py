"""`python -m shard.jobs.download REPOSITORY COMMIT CACHE NAME...`: fetch large files from the hub.

The hub library finishes the files that it has begun before it returns, even after a signal. As a process
of its own it can be stopped at once. The token comes in HF_TOKEN.
"""

import os
from pathlib import Path

from shard.checkpoint.hub import HubAccess, Snapshot
from shard.jobs.frame import run_job


def download(repository: str, commit: str, cache: str, *names: str) -> None:
    access = HubAccess(os.environ.get("HF_TOKEN"))
    Snapshot(repository, commit, commit, frozenset(names), Path(cache), access).download(list(names))


if __name__ == "__main__":
    run_job(download)
