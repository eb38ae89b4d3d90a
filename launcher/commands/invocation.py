"""What every command runs inside: signals, logging, and an ending that states its cause."""

import contextlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from pathlib import Path

from loguru import logger

from launcher.commands.launcher_log import log_notes, report_failure, start_logging
from launcher.process.signals import Interrupted, StopSignals
from launcher.settings import values
from launcher.settings.flags import Typed, UsageError
from launcher.settings.resolve import Settings, resolve
from launcher.settings.setting import Group
from launcher.settings.strays import tidy_environment
from shard.system.environment import tidy
from shard.system.logs import Style
from shard.types import SetupError


class Invocation:
    def __init__(self, argv: Sequence[str], signals: StopSignals, json_style: Style = "json") -> None:
        self.signals = signals
        self.failure_file: Path | None = None
        self._json_style = json_style
        self._secrets: list[str] = []
        # A guess that holds until the settings are read, so that a refusal of them is JSON too.
        self._style: Style = json_style if _seems_to_want_json(argv) else "text"
        start_logging("INFO", self._style)

    def read_settings(
        self, flags: Sequence[Typed], groups: Collection[Group | str], keep_stdout_clean: bool = False
    ) -> Settings:
        """JSON logs go to stdout, so a command that prints its result there logs text to stderr."""
        tidy_environment()
        settings = resolve(flags, os.environ, groups)
        self._secrets = settings.secrets
        self._style = self._json_style if settings.value("json_output") and not keep_stdout_clean else "text"
        level = str(settings.value("log_level") or "INFO")
        start_logging(level, self._style, self._secrets)
        os.environ["LOG_LEVEL"] = level  # for the children
        _drop_unusable_download_switch(settings)
        return settings

    def run(self, command: Callable[["Invocation"], int]) -> int:
        try:
            try:
                self.signals.install()
                return command(self)
            finally:
                self.signals.hold()
        except Interrupted as signal:
            logger.info(f"Stopped by {signal}")
            return self.signals.status(signal.signum)
        except SetupError as error:
            self._report(str(error))
            return 2 if isinstance(error, UsageError) else 1
        except BrokenPipeError:  # as in `neuron-shard generate ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except Exception as error:
            logger.error(f"Unexpected failure\n{traceback.format_exc()}")  # as text, so that it is redacted
            self._report(f"{type(error).__name__}: {error}")
            return 1

    def _report(self, message: str) -> None:
        line = report_failure(message, self.failure_file, self._secrets)
        if self._style == "tgi":  # TGI's launcher quotes a dead child's stderr, and may exit before its log
            with contextlib.suppress(OSError):
                print(line, file=sys.__stderr__, flush=True)


def require_model(settings: Settings) -> None:
    """Logs the notes on the settings first, as one of them may explain a missing model."""
    log_notes(settings)
    if settings.value("model_id"):
        return
    if settings.sagemaker:
        raise SetupError(
            "No model was given, and SageMaker's model folder is empty",
            "set HF_MODEL_ID in the model's Environment, or give the model its data",
        )
    raise UsageError(
        "No model was given",
        "name a hub id, a folder or an s3:// prefix, as in `neuron-shard serve MODEL`, or set MODEL_ID",
    )


def _seems_to_want_json(argv: Sequence[str]) -> bool:
    typed = os.environ.get("JSON_OUTPUT", "")
    for word, following in zip_longest(argv, argv[1:], fillvalue=""):
        flag, _, attached = word.partition("=")
        if flag == "--json-output":
            typed = attached or (following if values.is_boolean(tidy(following)) else "true")
    with contextlib.suppress(ValueError):
        return bool(values.boolean(tidy(typed)))
    return False


def _drop_unusable_download_switch(settings: Settings) -> None:
    """TGI's images set it, and older hub libraries then download nothing without the package."""
    name = "HF_HUB_ENABLE_HF_TRANSFER"
    if os.environ.get(name, "0") not in ("", "0") and not importlib.util.find_spec("hf_transfer"):
        del os.environ[name]
        settings.notes.append(f"Ignoring {name}. The hf_transfer package is not installed.")
