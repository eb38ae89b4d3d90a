"""What the place that the server runs in, SageMaker or another container host, changes in its settings."""

import contextlib
import ipaddress
import os
from collections.abc import Mapping
from pathlib import Path

from launcher.settings import values
from launcher.settings.resolve import Given, Settings
from shard.system.environment import tidy
from shard.types import SetupError

SAGEMAKER_PORT = 8080
SAGEMAKER_MODEL_DIR = "/opt/ml/model"
SAGEMAKER_FAILURE_FILE = Path("/opt/ml/output/failure")
TERMINATION_LOG = Path("/dev/termination-log")
# SageMaker and ECS send SIGKILL 30 s after SIGTERM. The rest of that time goes to stopping the shard.
DRAIN_SECONDS = 24.0
ALL_INTERFACES = "0.0.0.0"

_SAGEMAKER_VARIABLES = ("SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_SAFE_PORT_RANGE", "SM_MODEL_DIR", "SM_NUM_GPUS")
_WEIGHTS = (".safetensors", ".bin", ".gguf")


def is_sagemaker_host(environ: Mapping[str, str]) -> bool:
    """Whether a bare `serve` is SageMaker's doing. SageMaker sets no variable that says so."""
    with contextlib.suppress(ValueError):
        if values.boolean(_read(environ, "NEURON_SHARD_CONTAINER")):
            return True
    return any(_read(environ, name) for name in _SAGEMAKER_VARIABLES) or os.path.isdir(SAGEMAKER_MODEL_DIR)


def adapt_to_host(settings: Settings, environ: Mapping[str, str], is_bare_serve: bool) -> None:
    on_sagemaker = is_bare_serve and is_sagemaker_host(environ)
    # HF_MODEL_ID alone is enough to try SageMaker's map on a laptop.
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
        return
    _drop_stray_address(settings)
    if on_sagemaker and "hostname" not in settings.given:
        settings.notes.append(
            "This looks like SageMaker, which cannot reach a server on loopback. If it is, set "
            "NEURON_SHARD_CONTAINER=1, as our images do."
        )


def _drop_stray_address(settings: Settings) -> None:
    """Shells and schedulers put the machine's name in HOSTNAME. That may be its address, never a wildcard."""
    given = settings.given.get("hostname")
    if not given or given.origin != "HOSTNAME":
        return
    address = ipaddress.ip_address(str(given.value))
    if not (address.is_loopback or address.is_unspecified):
        settings.notes.append(
            f"Ignoring {settings.spell('hostname')}, which other programs set too. To listen there, use "
            "--hostname or NEURON_SHARD_HOSTNAME."
        )
        del settings.given["hostname"]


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
    options = settings.options()
    adapters = [each.location for each in options.lora_adapters]
    served = [str(chosen.value), *adapters, *filter(None, [options.adapter_root])]
    if any(Path(each).resolve().is_relative_to(Path(folder).resolve()) for each in served):
        return
    if settings.value("container") and any(path.suffix in _WEIGHTS for path in Path(folder).rglob("*")):
        raise SetupError(
            f"{settings.spell('model_id')} names one model, and the model data in {folder} holds another",
            f"remove {chosen.origin} to serve the model data, or remove the model data",
        )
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
    return tidy(environ.get(name, ""))
