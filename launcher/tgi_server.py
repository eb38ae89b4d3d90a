"""`text-generation-server`: the command that TGI's own launcher runs to fetch a model and start a shard."""

import argparse
import dataclasses
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from loguru import logger

from launcher.commands.invocation import Invocation, require_model
from launcher.process.shard_process import ensure_unclaimed
from launcher.process.signals import StopSignals
from launcher.process.supervisor import Supervisor
from launcher.router.binary import RouterBinary, router_on_path
from launcher.router.command import check_router_takes_adapters
from launcher.settings.flags import CommandLine, Typed
from launcher.settings.front import leave_http_to_tgi, refuse_unchecked_key
from launcher.settings.resolve import Settings
from launcher.settings.setting import Group
from shard.config import ShardConfig
from shard.system.logs import phase
from shard.types import SetupError

if TYPE_CHECKING:
    from launcher.settings.options import Options

_RENAMED = {"--uds-path": "--shard-uds-path", "--logger-level": "--log-level"}
# TGI's launcher passes these to every shard. Tracing is its router's, and the rest always happens.
_ROUTINE_VALUES = ("--extension", "--otlp-service-name", "--otlp-endpoint")
_ROUTINE_SWITCHES = ("--merge-lora", "--auto-convert")
_GROUPS = (Group.MODEL, Group.SHAPE, Group.SHARD, Group.LOGS, Group.REFUSED)
_PROTECTIONS = ("api_key", "prefix_scope")  # of the HTTP side, which are read so that none is lost unseen
_TGI_DEFAULT_PREFILL_TOKENS = 4096
_TGIS_DEFAULTS = (
    "TGI's launcher starts the router with TGI's own defaults: it listens on every interface, lets any web "
    "page call it, leaves /info open to callers without the key, and logs parts of requests. "
    "`neuron-shard serve --router tgi` starts the same router with ours."
)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    signals = StopSignals(is_clean_exit=words[:1] == ["serve"])
    return Invocation(words, signals, json_style="tgi").run(lambda invocation: _run(words, invocation))


def _run(argv: list[str], invocation: Invocation) -> int:
    args = _read(argv)
    flags = [Typed("--model-id", args.model), *args.typed]
    if args.command == "download-weights":
        settings = invocation.read_settings(flags, _GROUPS)
        settings.notes.clear()  # `serve` follows, and says the same
        require_model(settings)
        return _download(settings, args)
    settings = invocation.read_settings(flags, (*_GROUPS, *_PROTECTIONS))
    require_model(settings)
    return _serve(settings, invocation)


def _download(settings: Settings, args: argparse.Namespace) -> int:
    from launcher.plan.preparation import download, download_if_adapter

    options = settings.options()
    # TGI's launcher asks for each of its --lora-adapters like this, and leaves the model's REVISION set.
    if args.extension and not args.merge_lora:
        revision = options.revision if options.origins.get("revision") == "--revision" else None
        if download_if_adapter(dataclasses.replace(options, revision=revision)):
            return 0
    download(options)
    return 0


def _read(argv: list[str]) -> argparse.Namespace:
    line = CommandLine(
        "text-generation-server",
        "The shard, as TGI's own launcher expects to find it.",
        "{serve,download-weights} MODEL",
    )
    line.add_argument("command", choices=["serve", "download-weights"])
    line.add_argument("model", help="A hub id, a checkpoint folder or an exported artifact.")
    for flag in _ROUTINE_VALUES:
        line.add_argument(flag, help=argparse.SUPPRESS)
    for flag in _ROUTINE_SWITCHES:
        line.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    line.add_settings((Group.MODEL, Group.SHAPE, Group.SHARD, Group.LOGS), without=[*_ROUTINE_VALUES])
    renamed = []
    for word in argv:
        flag, equals, value = word.partition("=")
        renamed.append(_RENAMED.get(flag, flag) + equals + value)
    return line.read(renamed)


def _serve(settings: Settings, invocation: Invocation) -> int:
    from launcher.commands.launcher_log import log_plan
    from launcher.commands.serve import note_completions, router_flags
    from launcher.plan.preparation import prepare

    is_under_tgi = "WORLD_SIZE" in os.environ  # its launcher sets this, even for one shard
    key = settings.given.get("api_key")
    if not (is_under_tgi and key and key.origin == "API_KEY"):  # which that launcher gives to its router
        refuse_unchecked_key(settings)
    leave_http_to_tgi(settings)
    options = settings.options()
    if is_under_tgi:
        _stop_with_parent()
        logger.info(_TGIS_DEFAULTS)
    router = router_on_path(os.environ) if is_under_tgi else None  # its launcher says if there is none
    if router:
        check_router_takes_adapters(router, settings)
    slots_as_blocks = router is not None and _counts_blocks(router)
    ensure_unclaimed(options.socket_path)
    with phase("Preparing the model"):
        plan = prepare(options)
    log_plan(plan)
    config = dataclasses.replace(plan.config, slots_as_blocks=slots_as_blocks)
    note_completions(config)
    if is_under_tgi:
        _check_router_limits(config, options)
    with Supervisor(invocation.signals) as supervisor:
        supervisor.start_shard(config)
        if not is_under_tgi:
            logger.info(f"Ready on {config.socket_path}, for a router with {router_flags(config)}")
        supervisor.wait_for_ever()


def _stop_with_parent() -> None:
    """TGI's launcher gives its shard a process group of its own, which would outlive a SIGKILL to it."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _counts_blocks(router: RouterBinary) -> bool:
    """A router that does not keeps to the slots only if it has --max-batch-size."""
    if not router.learns_blocks_from_shard and not os.environ.get("MAX_BATCH_SIZE"):
        raise SetupError(
            f"MAX_BATCH_SIZE is not set, and without it {router.version} would overfill the slots",
            "give text-generation-launcher --max-batch-size, or set MAX_BATCH_SIZE",
        )
    return router.learns_blocks_from_shard


def _check_router_limits(config: ShardConfig, options: "Options") -> None:
    asked = options.max_batch_size
    if not config.slots_as_blocks and asked and asked > config.max_batch_size:
        raise SetupError(
            f"The router has MAX_BATCH_SIZE={asked}, but the shard runs {config.max_batch_size} at once",
            f"give text-generation-launcher --max-batch-size {config.max_batch_size}",
        )
    # TGI's launcher tells a shard neither of its budgets, so these can only be advice.
    if config.max_batch_total_tokens and not options.max_batch_total_tokens:
        logger.info(
            f"The pool holds {config.max_batch_total_tokens} tokens. To size it, set MAX_BATCH_TOTAL_TOKENS, "
            "since text-generation-launcher's flag does not reach the shard"
        )
    if (options.max_input_tokens or 0) > (options.max_batch_prefill_tokens or _TGI_DEFAULT_PREFILL_TOKENS):
        logger.warning(
            "If the router refuses its prefill budget, give text-generation-launcher "
            f"--max-batch-prefill-tokens {config.max_input_tokens} or more"
        )


if __name__ == "__main__":
    sys.exit(main())
