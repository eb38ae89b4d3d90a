"""`neuron-shard serve`: check, plan, start the shards, start the HTTP side, and watch them."""

import json
import os
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from loguru import logger

from launcher.adapters.opening import open_store
from launcher.address import Address, free_address
from launcher.commands.launcher_log import log_plan
from launcher.commands.next_step import generate_line, log_command, name_next
from launcher.front.core.tracing import require_sdk
from launcher.http_config import CONFIG_VARIABLE, HttpConfig
from launcher.plan.preparation import Plan, prepare
from launcher.process.children import python_module
from launcher.process.pinned_model import PinnedModel
from launcher.process.private_folder import private_folder
from launcher.process.restarts import HttpCommand, HttpSide
from launcher.process.shard_process import ensure_unclaimed
from launcher.process.signals import StopSignals
from launcher.process.supervisor import Supervisor, without_secrets
from launcher.router.binary import RouterBinary
from launcher.router.command import DEFAULT_ROUTER, RouterTuning, choose_router, router_command
from launcher.settings.hosting import DRAIN_SECONDS
from launcher.settings.resolve import Settings
from shard.config import ShardConfig
from shard.replicas.identity import socket_paths
from shard.system.logs import phase
from shard.tasks import TASKS

_EXAMPLE_PROMPT = "The capital of France is"


@dataclass(frozen=True)
class Serving:
    router: str = DEFAULT_ROUTER
    hostname: str = HttpConfig.hostname
    port: int = HttpConfig.port
    graceful_termination_timeout: float = DRAIN_SECONDS


class Audience:
    """Whom a server is for: by default, whoever reaches its port."""

    def address(self, serving: Serving) -> Address:
        return free_address(serving.hostname, serving.port)

    def suit(self, http: HttpConfig) -> HttpConfig:
        return http

    def announce(self, address: Address, http: HttpConfig, plan: Plan) -> None:
        reach = " (this machine only; --hostname 0.0.0.0 opens it to others)" if address.is_loopback else ""
        logger.info(f"Ready on {address}{reach}. Try it:")
        log_command(curl_line(address, bool(http.api_key), plan.config))


def serve(settings: Settings, signals: StopSignals, audience: Audience | None = None) -> NoReturn:
    """Ends only by raising: Interrupted after a signal, SetupError after a failure."""
    serving, options, audience = settings.fill(Serving), settings.options(), audience or Audience()
    # Whatever can be checked at once comes before the minutes that a model may take.
    router = choose_router(serving.router, settings)
    address = None if serving.router == "none" else audience.address(serving)
    if address and not router and settings.value("otlp_endpoint"):
        require_sdk()
    ensure_unclaimed(options.socket_path)
    with phase("Preparing the model"):
        plan = prepare(options)
    log_plan(plan)
    if router:
        note_completions(plan.config)

    reloads = plan.replicas > 1 and address is not None
    with (
        private_folder() as folder,
        PinnedModel(plan.config, folder, reloads) as pinned,
        Supervisor(signals, serving.graceful_termination_timeout) as supervisor,
    ):
        adapter_store = open_store(folder, options, plan, pinned.config)
        start_shards(supervisor, plan)
        pinned.confirm()
        if not address:
            logger.info(
                f"Ready on {plan.config.socket_path}, for a router with {router_flags(as_one_shard(plan))}"
            )
            name_next("start that router, or try the shard alone", generate_line(options, _EXAMPLE_PROMPT))
            supervisor.wait_for_ever()
        address = audience.address(serving)  # it may have been taken while loading
        http = _http_config(settings, plan, pinned.config, address, serving.graceful_termination_timeout)
        http = audience.suit(http)
        if router:
            command = partial(_router_command, router, settings, plan, http, folder / "router")
        else:
            command = partial(_front_command, replace(http, adapter_store=adapter_store))
        side = HttpSide(supervisor, command, address)
        with phase("Starting TGI's router" if router else "Starting the built-in front"):
            side.start()
        if reloads:
            supervisor.outlive_replicas(pinned, plan.load_one_at_a_time, needs_all=router is not None)
        audience.announce(address, http, plan)
        side.keep_serving()


def _front_command(http: HttpConfig) -> HttpCommand:
    env = {**without_secrets(os.environ), CONFIG_VARIABLE: http.to_json()}
    return HttpCommand("front", python_module("launcher.front"), env)


def _router_command(
    router: RouterBinary, settings: Settings, plan: Plan, http: HttpConfig, folder: Path
) -> HttpCommand:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)
    tgi = router_command(router, as_one_shard(plan), http, settings.fill(RouterTuning), folder, os.environ)
    return HttpCommand("router", tgi.argv, tgi.env, tgi.cwd)


def start_shards(supervisor: Supervisor, plan: Plan) -> None:
    if plan.replicas > 1:
        supervisor.start_replicas(plan.config, plan.replicas, plan.load_one_at_a_time)
    else:
        supervisor.start_shard(plan.config)


def as_one_shard(plan: Plan) -> ShardConfig:
    """To TGI's router, the replicas are one model with all their slots."""
    return replace(plan.config, max_batch_size=plan.config.max_batch_size * plan.replicas)


def router_flags(config: ShardConfig) -> str:
    """What a router that someone else starts must be told."""
    return (
        f"--master-shard-uds-path {config.socket_path} --max-batch-size {config.max_batch_size} "
        f"--max-input-tokens {config.max_input_tokens} --max-total-tokens {config.max_total_tokens} "
        f"--max-batch-prefill-tokens {config.max_batch_size * config.max_input_tokens}"
    )


def note_completions(config: ShardConfig) -> None:
    if (
        config.backend == "neuron"
        and config.neuron_engine == "library"
        and not config.enable_prefill_logprobs
    ):
        logger.info(
            "Prompt logprobs are off, so behind TGI's router `decoder_input_details` lists the prompt's "
            "tokens with null logprobs. --enable-prefill-logprobs turns them on."
        )


def curl_line(address: Address, needs_key: bool, config: ShardConfig) -> str:
    if scoring := TASKS[config.task].scoring:
        url, body = f"{address.url}/invocations", scoring.example_body
    else:
        longest = len(_EXAMPLE_PROMPT) + 2  # at worst a token a character, and specials
        parameters = {
            "max_new_tokens": min(20, config.max_total_tokens - min(longest, config.max_input_tokens))
        }
        if config.max_input_tokens < longest:
            parameters["truncate"] = config.max_input_tokens
        url, body = (
            f"{address.url}/generate",
            json.dumps({"inputs": _EXAMPLE_PROMPT, "parameters": parameters}),
        )
    key = ' -H "Authorization: Bearer $API_KEY"' if needs_key else ""
    return f"curl {repr(url) if '[' in url else url} -H 'Content-Type: application/json'{key} -d '{body}'"


def _http_config(
    settings: Settings, plan: Plan, pinned: ShardConfig, address: Address, drain_seconds: float
) -> HttpConfig:
    scoring = plan.spec.task.scoring
    # Room for a queue behind the slots, which absorbs bursts and is what an autoscaler watches.
    queued = max(HttpConfig.max_concurrent_requests, 2 * as_one_shard(plan).max_batch_size)
    concurrent = scoring.concurrent_requests if scoring else queued
    client_batch_size = scoring.client_batch_size if scoring else HttpConfig.max_client_batch_size
    return settings.fill(
        HttpConfig,
        task=plan.config.task,
        socket_path=plan.config.socket_path,
        replica_sockets=socket_paths(plan.config.socket_path, plan.replicas) if plan.replicas > 1 else (),
        model_id=plan.config.model_id,
        model_sha=plan.model_sha,
        tokenizer_dir=pinned.model_dir,
        adapter_tokenizers=pinned.adapter_tokenizers,
        hostname=address.host,
        port=address.port,
        drain_seconds=drain_seconds,
        max_client_batch_size=settings.value("max_client_batch_size") or client_batch_size,
        max_concurrent_requests=settings.value("max_concurrent_requests") or concurrent,
    )
