"""`python -m shard.jobs.download REPOSITORY COMMIT CACHE NAME...`: fetch large files from the hub.

The hub library finishes the files that it has begun before it returns, even after a signal. As a process
of its own it can be stopped at once. The token comes in HF_TOKEN.
"""

import contextlib
import os
import threading
from pathlib import Path

from loguru import logger

from shard.checkpoint.hub import HubAccess, Snapshot
from shard.jobs.frame import run_job
from shard.system.files import size

_REPORT_SECONDS = 5.0


def download(repository: str, commit: str, cache: str, *names: str) -> None:
    access = HubAccess(os.environ.get("HF_TOKEN"))
    snapshot = Snapshot(repository, commit, commit, frozenset(names), Path(cache), access)
    done = threading.Event()
    threading.Thread(target=_report, args=(snapshot.blobs, done), daemon=True).start()
    try:
        snapshot.download(list(names))
    finally:
        done.set()


def _report(blobs: Path, done: threading.Event) -> None:
    while not done.wait(_REPORT_SECONDS):
        with contextlib.suppress(OSError):  # a file is renamed when it is whole
            logger.info(f"{size(sum(path.stat().st_size for path in blobs.iterdir()))} downloaded so far")


if __name__ == "__main__":
    run_job(download)
