"""The frame around work that needs torch, which the launcher runs in a process of its own."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from loguru import logger

from shard.system.logs import configure_logging
from shard.system.progress import Progress
from shard.types import SetupError


def run_job(work: Callable[..., None]) -> NoReturn:
    """Call `work` with the command's arguments. A failure ends as one line for the launcher to quote."""
    configure_logging(os.environ.get("LOG_LEVEL", "INFO"), "tgi")
    # The libraries' own bars would reach the log as noise.
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")
    try:
        with Progress(""):
            work(*sys.argv[1:])
    except SetupError as error:
        logger.error(str(error))
        sys.exit(1)
    except Exception as error:
        logger.opt(exception=error).debug("The failure in full")
        logger.error(f"{type(error).__name__}: {' '.join(str(error).split())[:1000]}")
        sys.exit(1)
    sys.exit(0)
