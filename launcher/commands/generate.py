"""`neuron-shard generate`: one request, to a running shard or to one started for the purpose."""

import argparse
import secrets
import tempfile
from pathlib import Path

from launcher.commands.invocation import Invocation
from launcher.commands.launcher_log import log_notes
from launcher.commands.next_step import after_generate
from launcher.process.supervisor import Supervisor
from launcher.settings import values
from launcher.settings.flags import CommandLine, UsageError
from launcher.settings.resolve import Settings
from launcher.settings.setting import Group
from launcher.settings.table import BY_NAME
from shard.system.sockets import is_listening
from shard.types import GrammarType, Request, Sampling, SetupError

_OWN_SHARD = (Group.MODEL, Group.SHAPE, Group.SHARD)
_share = values.number("a number above 0, up to 1", lambda n: 0 < n <= 1)
_positive = values.number("a number above 0", lambda n: n > 0)


def command_line() -> CommandLine:
    line = CommandLine(
        "neuron-shard generate",
        "Stream text over gRPC from the running shard or, given --model-id, from one of its own.",
        "PROMPT",
    )
    line.add_argument("prompt", help="The text to continue.")
    line.add_value("--max-new-tokens", values.integer(1), "Default: 64.", 64)
    line.add_argument("--do-sample", action="store_true", help="Sample even if no flag below implies it.")
    line.add_value(
        "--temperature", values.number("a number from 0 up", lambda n: n >= 0), "0 is greedy.", 1.0
    )
    line.add_value("--top-k", values.integer(0), "Sample among this many tokens.", 0)
    line.add_value("--top-p", _share, "Sample within this much probability.", 1.0)
    line.add_value("--typical-p", _share, "Sample within this much typical probability.", 1.0)
    line.add_value("--seed", values.integer(0, 2**64 - 1), "Default: random.")
    line.add_value("--repetition-penalty", _positive, "1 is none.", 1.0)
    penalty = values.number("a number from -2 to 2", lambda n: abs(n) <= 2)
    line.add_value("--frequency-penalty", penalty, "0 is none.", 0.0)
    line.add_value("--truncate", values.integer(0), "Keep this many of the prompt's last tokens.", 0)
    line.add_argument("--stop", action="append", default=[], metavar="TEXT", help="May be repeated.")
    line.add_argument("--ignore-eos-token", action="store_true", help="Go on after the end of the text.")
    line.add_value(
        "--adapter-id", values.text, "One of the shard's --lora-adapters. Default: the base model."
    )
    line.add_argument("--watermark", action="store_true", help="Watermark the output.")
    grammar = line.add_mutually_exclusive_group()
    grammar.add_argument("--regex", help="A regular expression that the output must match.")
    grammar.add_argument("--json-schema", metavar="JSON", help="A schema that the output must satisfy.")
    line.add_settings(_OWN_SHARD)
    return line


def build_request(args: argparse.Namespace) -> Request:
    grammar_type = (
        GrammarType.REGEX if args.regex else GrammarType.JSON if args.json_schema else GrammarType.NONE
    )
    randomness = {
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p,
        "typical_p": args.typical_p,
        "do_sample": args.do_sample,
    }
    sampling = Sampling(
        **(randomness if args.temperature else {}),
        seed=secrets.randbits(63) if args.seed is None else args.seed,
        repetition_penalty=args.repetition_penalty,
        frequency_penalty=args.frequency_penalty,
        watermark=args.watermark,
        grammar=args.regex or args.json_schema or "",
        grammar_type=grammar_type,
    )
    return Request(
        id=0,
        inputs=args.prompt,
        max_new_tokens=args.max_new_tokens,
        sampling=sampling,
        truncate=args.truncate,
        stop_sequences=tuple(args.stop),
        ignore_eos_token=args.ignore_eos_token,
        adapter_id=args.adapter_id,
    )


def run(argv: list[str], session: Invocation) -> int:
    args = command_line().read(argv)
    settings = session.read_settings(
        args.typed, (*_OWN_SHARD, Group.LOGS, Group.REFUSED), keep_stdout_clean=True
    )
    log_notes(settings)
    request = build_request(args)
    # Inside a server's container MODEL_ID is set, and the running shard is the one that is meant.
    has_model_flag = any(flag.origin == "--model-id" for flag in args.typed)
    socket_path = settings.options().socket_path
    if not has_model_flag and is_listening(socket_path):
        _refuse_shard_flags(settings)
        return _generate(socket_path, request) or after_generate(settings.options(), has_own_shard=False)
    if not settings.value("model_id"):
        raise SetupError(
            f"No shard is listening on {socket_path}",
            "start `neuron-shard serve`, name its --shard-uds-path, or pass --model-id to start one",
        )
    status = _generate_on_own_shard(settings, request, session)
    return status or after_generate(settings.options(), has_own_shard=True)


def _refuse_shard_flags(settings: Settings) -> None:
    for name in settings.named_in(*_OWN_SHARD):
        if (
            name != "shard_uds_path"
            and settings.given[name].origin in BY_NAME[name].flags + BY_NAME[name].negations
        ):
            raise UsageError(
                f"{settings.spell(name)} cannot change a shard that is already running",
                "remove it, or pass --model-id to start a shard for this request",
            )


def _generate_on_own_shard(settings: Settings, request: Request, session: Invocation) -> int:
    from launcher.plan.preparation import prepare

    # Not under TMPDIR, which may be too long for a socket's path.
    with (
        tempfile.TemporaryDirectory(prefix="neuron-shard-", dir="/tmp") as folder,
        Supervisor(session.signals) as supervisor,
    ):
        is_chosen = "shard_uds_path" in settings.given and settings.given["shard_uds_path"].origin[0] == "-"
        private = {} if is_chosen else {"shard_uds_path": str(Path(folder, "shard"))}
        config = prepare(settings.options(**private)).config
        supervisor.start_shard(config)
        try:
            return _generate(config.socket_path, request)
        finally:
            supervisor.check()  # a dead shard is the better explanation of a failed call


def _generate(socket_path: str, request: Request) -> int:
    from launcher.commands.generate_stream import generate

    return generate(socket_path, request)
