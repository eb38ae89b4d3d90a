"""`text-generation-server`: the command that TGI's own launcher runs to fetch a model and start a shard."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from loguru import logger

from launcher.router.binary import NAMES, find_router
from launcher.session import Session, require_model
from launcher.settings.flags import CommandLine, Typed
from launcher.settings.resolve import Settings
from launcher.settings.setting import Group
from launcher.signals import StopSignals
from launcher.supervisor import Supervisor
from shard.config import ShardConfig
from shard.types import SetupError
from shard.wire.sockets import ensure_unused

if TYPE_CHECKING:
    from launcher.options import Options

_RENAMED = {"--uds-path": "--shard-uds-path", "--logger-level": "--log-level"}
# TGI's launcher passes these to every shard. Tracing is its router's, and the rest always happens.
_ROUTINE_VALUES = ("--extension", "--otlp-service-name", "--otlp-endpoint")
_ROUTINE_SWITCHES = ("--merge-lora", "--auto-convert")
_GROUPS = (Group.MODEL, Group.SHAPE, Group.SHARD, Group.LOGS, Group.REFUSED)
_TGI_DEFAULT_PREFILL_TOKENS = 4096


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    signals = StopSignals(is_clean_exit=words[:1] == ["serve"])
    return Session(words, signals, json_style="tgi").run(lambda session: _run(words, session))


def _run(argv: list[str], session: Session) -> int:
    args = _read(argv)
    flags = [Typed("--model-id", args.model), *args.typed]
    settings = session.read_settings(flags, _GROUPS)
    if args.command == "download-weights":
        settings.notes.clear()  # `serve` follows, and says the same
    require_model(settings)

    from launcher.plan import download

    if args.command == "download-weights":
        download(settings.options())
        return 0
    return _serve(settings, session)


def _read(argv: list[str]) -> argparse.Namespace:
    line = CommandLine(
        "text-generation-server",
        "The shard, as TGI's own launcher expects to find it.",
        "{serve,download-weights} MODEL",
    )
    line.add_argument("command", choices=["serve", "download-weights"])
    line.add_argument("model", help="A hub id, a checkpoint folder or an exported artifact.")
    for flag in _ROUTINE_VALUES:
        line.add_argument(flag, dest="routine", help=argparse.SUPPRESS)
    for flag in _ROUTINE_SWITCHES:
        line.add_argument(flag, dest="routine", action="store_true", help=argparse.SUPPRESS)
    line.add_settings((Group.MODEL, Group.SHAPE, Group.SHARD, Group.LOGS), without=[*_ROUTINE_VALUES])
    renamed = []
    for word in argv:
        flag, equals, value = word.partition("=")
        renamed.append(_RENAMED.get(flag, flag) + equals + value)
    return line.read(renamed)


def _serve(settings: Settings, session: Session) -> int:
    from launcher.plan import prepare
    from launcher.reporting import log_plan
    from launcher.serve import router_flags

    options = settings.options()
    is_under_tgi = "WORLD_SIZE" in os.environ  # its launcher sets this, even for one shard
    router_knows_slots = bool(os.environ.get("MAX_BATCH_SIZE"))
    if is_under_tgi and not router_knows_slots:
        _require_block_router()
    ensure_unused(options.socket_path)
    plan = prepare(options)
    log_plan(plan)
    config = plan.config
    if is_under_tgi:
        config = dataclasses.replace(config, slots_as_blocks=not router_knows_slots)
        _check_router_limits(config, options)
    with Supervisor(session.signals) as supervisor:
        supervisor.start_shard(config)
        if not is_under_tgi:
            logger.info(f"Ready on {config.socket_path}, for a router with {router_flags(config)}")
        supervisor.wait_until(lambda: False)
    return 0


def _require_block_router() -> None:
    """Without --max-batch-size, only a router that counts the shard's blocks keeps to its slots."""
    router = find_router(NAMES[0], os.environ)
    if router and not router.learns_blocks_from_shard:
        raise SetupError(
            f"MAX_BATCH_SIZE is not set, and without it {router.version} would overfill the slots",
            "give text-generation-launcher --max-batch-size, or set MAX_BATCH_SIZE",
        )


def _check_router_limits(config: ShardConfig, options: "Options") -> None:
    asked = options.max_batch_size
    if not config.slots_as_blocks and asked and asked > config.max_batch_size:
        raise SetupError(
            f"The router has MAX_BATCH_SIZE={asked}, but the shard has {config.max_batch_size} slots",
            f"give text-generation-launcher --max-batch-size {config.max_batch_size}",
        )
    # TGI's launcher does not tell a shard its prefill budget, so this can only be advice.
    budget = options.max_batch_prefill_tokens or _TGI_DEFAULT_PREFILL_TOKENS
    if not config.max_input_tokens <= budget <= config.max_batch_size * config.max_total_tokens:
        logger.warning(
            "If the router refuses its prefill budget, give text-generation-launcher "
            f"--max-batch-prefill-tokens {config.max_batch_size * config.max_input_tokens}"
        )


if __name__ == "__main__":
    sys.exit(main())
