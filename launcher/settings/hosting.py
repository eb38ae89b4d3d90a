"""What the place that the server runs in, SageMaker or another container host, changes in its settings."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from launcher.settings import values
from launcher.settings.resolve import Given, Settings

SAGEMAKER_PORT = 8080
SAGEMAKER_MODEL_DIR = "/opt/ml/model"
SAGEMAKER_FAILURE_FILE = Path("/opt/ml/output/failure")
TERMINATION_LOG = Path("/dev/termination-log")
# SageMaker and ECS send SIGKILL 30 s after SIGTERM. The rest of that time goes to stopping the shard.
DRAIN_SECONDS = 24.0
ALL_INTERFACES = "0.0.0.0"

_SAGEMAKER_VARIABLES = ("SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_SAFE_PORT_RANGE", "SM_MODEL_DIR", "SM_NUM_GPUS")


def is_sagemaker_host(environ: Mapping[str, str]) -> bool:
    """Whether a bare `serve` is SageMaker's doing. SageMaker sets no variable that says so."""
    with contextlib.suppress(ValueError):
        if values.boolean(_read(environ, "NEURON_SHARD_CONTAINER")):
            return True
    return any(_read(environ, name) for name in _SAGEMAKER_VARIABLES) or os.path.isdir(SAGEMAKER_MODEL_DIR)


def adapt_to_host(settings: Settings, environ: Mapping[str, str], is_bare_serve: bool) -> None:
    on_sagemaker = is_bare_serve and is_sagemaker_host(environ)
    # HF_MODEL_ID alone is enough to try SageMaker's map on a laptop, but not to open it to the network.
    if on_sagemaker or (is_bare_serve and _read(environ, "HF_MODEL_ID")):
        settings.sagemaker = True
        _use_sagemaker_model(settings)
        _use_sagemaker_port(settings)
        _fit_sagemaker_stop(settings)
    if on_sagemaker and settings.value("api_key"):
        settings.notes.append(
            f"{settings.spell('api_key')} will refuse every request that comes through SageMaker, "
            "which passes no Authorization header on."
        )
    if settings.value("container"):
        settings.given.setdefault("hostname", Given(ALL_INTERFACES, settings.given["container"].origin))
    elif on_sagemaker:
        settings.given.setdefault("hostname", Given(ALL_INTERFACES, "SageMaker"))


def failure_file(environ: Mapping[str, str], is_bare_serve: bool) -> Path | None:
    """Found without resolving the settings, since that may be what failed."""
    with contextlib.suppress(ValueError):
        if chosen := values.path(_read(environ, "NEURON_SHARD_FAILURE_FILE")):
            return Path(chosen)
    if is_bare_serve and is_sagemaker_host(environ) and os.path.isdir(SAGEMAKER_FAILURE_FILE.parents[1]):
        return SAGEMAKER_FAILURE_FILE
    return TERMINATION_LOG if os.path.isfile(TERMINATION_LOG) else None


def _use_sagemaker_model(settings: Settings) -> None:
    folder = str(settings.value("sm_model_dir") or SAGEMAKER_MODEL_DIR)
    if not (os.path.isdir(folder) and os.listdir(folder)):
        return
    chosen = settings.given.setdefault("model_id", Given(folder, "SageMaker"))
    if not Path(str(chosen.value)).resolve().is_relative_to(Path(folder).resolve()):
        settings.notes.append(f"{settings.spell('model_id')} is served, not the model data in {folder}.")


def _use_sagemaker_port(settings: Settings) -> None:
    given = settings.given.get("port")
    if given and given.origin != "PORT":
        return
    if given and given.value != SAGEMAKER_PORT:
        settings.notes.append(f"Ignoring {settings.spell('port')}. SageMaker calls port {SAGEMAKER_PORT}.")
    settings.given["port"] = Given(SAGEMAKER_PORT, "SageMaker")


def _fit_sagemaker_stop(settings: Settings) -> None:
    name = "graceful_termination_timeout"
    seconds = settings.value(name)
    if isinstance(seconds, float) and seconds > DRAIN_SECONDS:
        settings.notes.append(f"Ignoring {settings.spell(name)}. SageMaker kills a container after 30 s.")
        settings.given[name] = Given(DRAIN_SECONDS, "SageMaker")


def _read(environ: Mapping[str, str], name: str) -> str:
    return values.tidy(environ.get(name, ""))
