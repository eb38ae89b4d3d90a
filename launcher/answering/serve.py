"""`neuron-shard serve` for question answering: the encoder's process and the built-in front, supervised."""

from functools import partial
from typing import NoReturn

from loguru import logger

from launcher.address import free_address
from launcher.answering.bodies import DEFAULT_MAX_QUESTIONS, EXAMPLE
from launcher.answering.planner import AnswerPlanner
from launcher.commands.serve import Serving, front_command
from launcher.front.core.tracing import require_sdk
from launcher.http_config import HttpConfig
from launcher.plan.preparation import Plan, prepare
from launcher.process.pinned_model import PinnedModel
from launcher.process.private_folder import private_folder
from launcher.process.restarts import HttpSide
from launcher.process.signals import StopSignals
from launcher.process.socket_claim import ensure_unclaimed
from launcher.process.supervisor import Supervisor
from launcher.settings.resolve import Settings
from shard.logs import phase
from shard.types import SetupError


class _EncoderSupervisor(Supervisor):
    shard_module = "shard.answering.server"


def serve(settings: Settings, signals: StopSignals) -> NoReturn:
    """Ends only by raising: Interrupted after a signal, SetupError after a failure."""
    serving, options = settings.fill(Serving), settings.options()
    if serving.router not in ("auto", "builtin"):
        raise SetupError(
            f"{settings.spell('router')} leaves HTTP to TGI's router, whose protocol cannot carry question "
            "answering",
            "leave it out, or use --router builtin.",
        )
    free_address(serving.hostname, serving.port)
    if settings.value("otlp_endpoint"):
        require_sdk()
    ensure_unclaimed(options.socket_path)
    with phase("Preparing the model"):
        plan = prepare(options, AnswerPlanner)
    log_plan(plan)
    with (
        private_folder() as folder,
        PinnedModel(plan.config, folder, reloads=False) as pinned,
        _EncoderSupervisor(signals, serving.graceful_termination_timeout) as supervisor,
    ):
        supervisor.start_shard(plan.config)
        pinned.confirm()
        address = free_address(serving.hostname, serving.port)  # it may have been taken while loading
        http = settings.fill(
            HttpConfig,
            socket_path=plan.config.socket_path,
            model_id=plan.model_id,
            model_sha=plan.model_sha,
            tokenizer_dir=pinned.config.model_dir,
            hostname=address.host,
            port=address.port,
            drain_seconds=serving.graceful_termination_timeout,
            max_client_batch_size=settings.value("max_client_batch_size") or DEFAULT_MAX_QUESTIONS,
        )
        command = partial(front_command, http, "launcher.answering.front", pinned.config.to_json())
        side = HttpSide(supervisor, command, address)
        with phase("Starting the built-in front"):
            side.start()
        key = ' -H "Authorization: Bearer $API_KEY"' if http.api_key else ""
        logger.info(f"Ready on {address}{' (this machine only)' if address.is_loopback else ''}. Try it:")
        logger.info(
            f"curl '{address.url}/invocations' -H 'Content-Type: application/json'{key} -d '{EXAMPLE}'"
        )
        side.keep_serving()


def log_plan(plan: Plan) -> None:
    logger.info(f"Plan: question answering with {plan.model_id}, from {plan.config.model_dir}")
    for name in ("backend", "dtype", "max_batch_size", "max_input_tokens"):
        logger.info(f"Plan: {name}={getattr(plan.config, name)} ({plan.origins[name]})")
