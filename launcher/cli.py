"""The `neuron-shard` command. Each subcommand imports its code only once its settings are accepted."""

import difflib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from launcher.commands.invocation import Invocation, require_model
from launcher.commands.launcher_log import log_notes, log_settings
from launcher.process.signals import StopSignals
from launcher.settings import values
from launcher.settings.flags import CommandLine, UsageError
from launcher.settings.front import settle_front
from launcher.settings.hosting import adapt_to_host, failure_file
from launcher.settings.setting import Group
from shard import __version__

OTHER_COMMANDS = """Other commands, each with its own --help: generate streams text from a shard,
batch answers a file of requests, export compiles a model into a folder,
doctor checks a set-up before it is deployed,
verify compares a Neuron engine with a reference, and bench measures speed."""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = _commands().get(words[0]) if words else None
    signals = StopSignals(is_clean_exit=command is None)
    return Invocation(words, signals).run(lambda it: command(words[1:], it) if command else _serve(words, it))


def _commands() -> dict[str, Callable[[list[str], Invocation], int]]:
    """All but `serve`, which also runs when no command is named."""
    return {
        "generate": _generate,
        "batch": _batch,
        "export": _export,
        "doctor": _doctor,
        "bench": _bench,
        "verify": _verify,
    }


def _unknown_command(word: str) -> UsageError:
    if " " in word:  # not repeated, as it may hold a secret
        return UsageError("The command came as one argument", "give each word as an argument of its own")
    names = ["serve", *_commands()]
    close = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.7)
    fix = f"put a command before the model, as in `neuron-shard serve MODEL`. They are {', '.join(names)}"
    return UsageError(f"Unknown command {word}", f"use {close[0]}" if close else fix)


def _serve(argv: list[str], invocation: Invocation) -> int:
    # SageMaker appends `serve` to the entrypoint, which may have flags of its own.
    is_bare_serve = argv[-1:] == ["serve"]
    invocation.failure_file = failure_file(os.environ, is_bare_serve)
    line = CommandLine(
        "neuron-shard", "Serve a model over TGI's and OpenAI's HTTP APIs.", "serve [MODEL]", OTHER_COMMANDS
    )
    line.add_argument("-V", "--version", action="version", version=f"neuron-shard {__version__}")
    line.add_settings([group for group in Group if group not in (Group.NOTED, Group.REFUSED)])
    if argv and argv[0] != "serve" and not argv[0].startswith("-"):
        raise _unknown_command(argv[0])
    # With no `serve` before it, a loose word is as likely a misspelt command as a model.
    if "serve" in argv[:-1] or {"-h", "--help"} & set(argv):
        line.add_model()
    args = line.read(argv, spare=["serve", *_commands()])
    if misplaced := [word for word in args.spare if word != "serve"]:
        raise UsageError(
            f"The command {misplaced[0]} is not the first argument",
            f"start with `neuron-shard {misplaced[0]}`, or write ./{misplaced[0]} for a folder of that name",
        )
    settings = invocation.read_settings(args.typed, tuple(Group))
    adapt_to_host(settings, os.environ, is_bare_serve and bool(args.spare))
    settle_front(settings)
    log_settings(settings)
    require_model(settings)
    from launcher.commands.serve import serve

    serve(settings, invocation.signals)


def _generate(argv: list[str], invocation: Invocation) -> int:
    from launcher.commands.generate import run

    return run(argv, invocation)


def _batch(argv: list[str], invocation: Invocation) -> int:
    from launcher.commands.batch import run

    return run(argv, invocation)


def _export(argv: list[str], invocation: Invocation) -> int:
    line = CommandLine(
        "neuron-shard export",
        "Compile a model for Neuron into a self-contained folder.",
        "[MODEL] --output DIR",
    )
    line.add_model()
    line.add_argument("--output", required=True, metavar="DIR", help="The folder to create.")
    line.add_argument(
        "--update",
        action="store_true",
        help="Keep --output as a link to the artifact of these weights, settings and code, made if need be.",
    )
    line.add_value(
        "--compile-workers", values.integer(1), "Graphs compiled at once. Default: what memory allows."
    )
    line.add_value("--instance-type", values.text, "The instance that will serve it, such as inf2.xlarge.")
    groups = (Group.MODEL, Group.SHAPE, Group.LOGS)
    line.add_settings(groups)
    args = line.read(argv)
    if "://" in args.output:
        raise UsageError(
            "--output is a URL, and export writes only to a folder",
            "export to a folder, and then upload that, as with `aws s3 sync FOLDER s3://BUCKET/PREFIX`",
        )
    settings = invocation.read_settings(args.typed, (*groups, Group.REFUSED))
    require_model(settings)

    from launcher.commands.export import export

    options = settings.options(instance_type=args.instance_type)
    return export(options, Path(args.output), args.compile_workers, args.update)


def _doctor(argv: list[str], invocation: Invocation) -> int:
    line = CommandLine(
        "neuron-shard doctor",
        "Check packages, device, memory and model. It takes serve's flags and variables.",
        "[MODEL]",
    )
    line.add_model()
    line.add_value(
        "--instance-type", values.text, "Check for this instance, such as inf2.xlarge, not for this host."
    )
    line.add_argument(
        "--recommend",
        action="store_true",
        help="List the instances and layouts that fit the model at --max-total-tokens.",
    )
    line.add_argument("--json", action="store_true", help="Print the result as JSON.")
    line.add_settings((Group.MODEL, Group.SHAPE))
    args = line.read(argv)
    settings = invocation.read_settings(args.typed, tuple(Group), keep_stdout_clean=True)
    settings.sagemaker = (args.instance_type or "").startswith("ml.")
    settle_front(settings)
    log_notes(settings)

    from launcher.commands.doctor import doctor
    from launcher.commands.recommend import recommend

    options = settings.options(instance_type=args.instance_type)
    return (recommend if args.recommend else doctor)(options, args.json)


def _verify(argv: list[str], invocation: Invocation) -> int:
    line = CommandLine(
        "neuron-shard verify",
        "Run every graph of a Neuron engine, and compare its logits with a float32 reference. "
        "It takes serve's flags and variables, and with no model it tries a tiny one of its own.",
        "[MODEL]",
    )
    line.add_model()
    line.add_argument("--json", action="store_true", help="Print the report as JSON.")
    line.add_settings((Group.MODEL, Group.SHAPE))
    args = line.read(argv)
    settings = invocation.read_settings(args.typed, tuple(Group), keep_stdout_clean=True)
    (require_model if settings.sagemaker else log_notes)(settings)
    from launcher.commands.verify import verify

    return verify(settings, args.json)


def _bench(argv: list[str], invocation: Invocation) -> int:
    from launcher.commands.bench import run

    return run(argv, invocation)
