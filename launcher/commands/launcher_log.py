"""The launcher's own log: its set-up, the settings and plan at start-up, and the last line of a failure."""

import contextlib
import dataclasses
import io
import os
import platform
import re
import sys
import threading
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from launcher.settings.flags import HIDDEN
from launcher.settings.resolve import Settings
from launcher.settings.setting import show
from launcher.settings.table import BY_NAME
from shard import __version__
from shard.config import ShardConfig
from shard.system.log_text import as_one_entry, printable
from shard.system.logs import Style, before_last_line, configure_logging

if TYPE_CHECKING:
    from loguru import Record

    from launcher.plan.preparation import Plan

_SHORTEST_SECRET = 6  # replacing a shorter one would garble ordinary words
# A URL's credentials, and a key or a token that a lost line break or space has put into another value.
_CREDENTIALS = re.compile(
    r"(?<=s3://)\w+:\S{1,200}(?=@)"  # AWS's secrets may hold a slash
    r"|(?<=://)[^/\s]+(?=@)"
    r'|((?<=API_KEY=)|(?<=_TOKEN=))(?!\(hidden\)|"\$API_KEY" )\S+'
)
_PACKAGES = (
    "torch",
    "transformers",
    "grpcio",
    "protobuf",
    "transformers-neuronx",
    "torch-neuronx",
    "neuronx-cc",
)
_SHAPE = ("backend", "dtype", "max_batch_size", "max_input_tokens", "max_total_tokens", "lookahead")
_NEURON_SHAPE = ("emulate", "num_cores", "quantize", "enable_prefill_logprobs")


def start_logging(level: str, style: Style, secrets: Sequence[str] = ()) -> None:
    def redact(record: "Record") -> None:
        record["message"] = redacted(record["message"], secrets)
        if style == "tgi":  # TGI's launcher prints the text as it is
            record["message"] = as_one_entry(record["message"])

    sys.stderr = sys.__stderr__
    configure_logging(level, style)
    logger.configure(patcher=redact)
    if style != "text" or not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if style != "text":
        sys.stderr = _StderrToLog()


def log_notes(settings: Settings) -> None:
    for note in dict.fromkeys(settings.notes):
        logger.warning(note)
    if settings.value("env"):
        versions = ", ".join(f"{package} {_version(package)}" for package in _PACKAGES)
        logger.info(f"Python {platform.python_version()} on {platform.platform()}; {versions}")


def log_settings(settings: Settings) -> None:
    given = [
        f"{name}={HIDDEN if BY_NAME[name].secret else show(value)} ({origin})"
        for name, (value, origin) in settings.given.items()
    ]
    logger.info(f"neuron-shard {__version__}, given {', '.join(given) or 'no settings'}")


def log_plan(plan: "Plan") -> None:
    config: ShardConfig = plan.config
    fields = dataclasses.asdict(config)
    names = _SHAPE + (_NEURON_SHAPE if config.backend == "neuron" else ())
    names += ("max_batch_total_tokens", "block_size") if config.max_batch_total_tokens else ()
    if not plan.spec.task.generates:
        names = ("task", "backend", "dtype", "max_batch_size", "max_input_tokens")
    logger.info(f"Plan: model {config.model_id}, from {config.model_dir}")
    if plan.replicas > 1:
        logger.info(f"Plan: replicas={plan.replicas}, each with the following")
    for name in names:
        logger.info(f"Plan: {name}={show(fields[name]).lower()} ({plan.origins.get(name, 'default')})")


def report_failure(message: str, file: Path | None, secrets: Sequence[str] = ()) -> str:
    """The cause goes on one line, the log's last, because that is all that some consoles show."""
    lines = [line.strip() for line in redacted(message, secrets).splitlines() if line.strip()]
    text = printable(" ".join(lines))
    before_last_line()
    if file:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text + "\n", encoding="utf-8", errors="replace")
        except OSError as error:
            logger.warning(f"Cannot write the cause to {file}: {error.strerror}")
    logger.error(text)
    return text


def redacted(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return _CREDENTIALS.sub(HIDDEN, text)


def _version(package: str) -> str:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return "absent"


class _StderrToLog(io.TextIOBase):
    """Libraries print warnings. In a log of one JSON object a line, those must be objects too."""

    def __init__(self) -> None:
        self._thread = threading.local()

    def write(self, text: str) -> int:
        # loguru reports its own failures, such as a closed stdout, on stderr.
        if text.strip() and not getattr(self._thread, "is_logging", False):
            self._thread.is_logging = True
            try:
                logger.warning(text.strip())
            finally:
                self._thread.is_logging = False
        return len(text)
