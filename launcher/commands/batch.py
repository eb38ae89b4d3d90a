"""`neuron-shard batch`: answer a file of requests, with a model of its own or through a running service."""

import argparse
import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from launcher.client.pacing import DEFAULT_RETRIES
from launcher.commands.invocation import Invocation
from launcher.commands.launcher_log import log_notes
from launcher.commands.next_step import name_next
from launcher.process.signals import Interrupted
from launcher.settings import private, values
from launcher.settings.flags import CommandLine, UsageError
from launcher.settings.resolve import Settings
from launcher.settings.setting import Group
from launcher.settings.table import BY_NAME, TABLE
from shard.system.environment import tidy
from shard.types import SetupError

if TYPE_CHECKING:
    from launcher.batch.input_file import InputFile
    from launcher.batch.output_file import OutputFile
    from launcher.client.dispatch import Dispatcher

SOME_LINES_FAILED = 3  # the exit status
REMOTE_CONCURRENCY = 64

_NAMES = tuple(name for name in private.NAMES if name != "adapter_root")  # no line can load an adapter
# A job may go on with others changed, such as a smaller batch or more replicas. The model is known by its
# weights once it is loaded, so it may also move.
_CHANGE_ANSWERS = (
    *("task", "tokenizer_config_path", "quantize", "max_input_tokens", "max_total_tokens"),
    *("reasoning", "tool_call_format", "generation_defaults", "watermark_gamma", "watermark_delta"),
)


def command_line() -> CommandLine:
    line = CommandLine(
        "neuron-shard batch",
        "Answer a file of requests in OpenAI's batch format. The same command continues a job that stopped.",
        "[MODEL] --input FILE --output FILE",
    )
    line.add_model()
    line.add_argument("-i", "--input", type=_path, required=True, metavar="FILE", help="One request a line.")
    line.add_argument("-o", "--output", type=_path, required=True, metavar="FILE", help="One answer a line.")
    line.add_argument(
        "--url", help="A running service, or sagemaker://ENDPOINT, in place of MODEL. Its key is API_KEY."
    )
    line.add_value(
        "--concurrency",
        values.integer(1, 4096),
        f"Requests open at once. Default: {REMOTE_CONCURRENCY} with --url, or else what fills the device.",
    )
    line.add_value(
        "--retries",
        values.integer(0, 10_000),
        f"Further tries of a line while the service is down. Default: {DEFAULT_RETRIES}, about two minutes.",
        DEFAULT_RETRIES,
    )
    line.add_settings(private.GROUPS, only={*_NAMES, "api_key"})
    return line


def run(argv: list[str], invocation: Invocation) -> int:
    args = command_line().read(argv)
    settings = _read_settings(args, invocation)
    from launcher.batch.input_file import InputFile
    from launcher.batch.job import run_job
    from launcher.batch.output_file import OutputFile

    with InputFile(args.input) as source, OutputFile(args.output, source, _essence(settings)) as output:
        _report_start(source, output)
        try:  # also where nothing is left, since two models may have one name
            with (_remote if args.url else _local)(args, settings) as dispatcher:
                tally = run_job(source, output, dispatcher)
        except (Interrupted, SetupError):
            if 0 < output.count < source.count:
                logger.info(f"{_progress(source, output)}. The same command goes on from there")
            raise
        logger.info(str(tally))
        return _report_end(source, output)


def _read_settings(args: argparse.Namespace, invocation: Invocation) -> Settings:
    if args.url is None:
        settings = invocation.read_settings(args.typed, _NAMES)
        log_notes(settings)
        if not settings.value("model_id"):
            raise UsageError(
                "No model was given", "name one, as in `neuron-shard batch MODEL`, or pass --url"
            )
        return settings
    args.url = tidy(args.url)
    if not args.url:
        raise UsageError("--url is empty", "give it the service's address, or name a MODEL in its place")
    own = {flag for row in TABLE if row.group is Group.LOGS for flag in row.flags} | {
        *BY_NAME["api_key"].flags
    }
    if others := [typed.origin for typed in args.typed if typed.origin not in own]:
        subject = "MODEL" if others[0] == "--model-id" else others[0]
        raise UsageError(f"{subject} cannot change the service that --url names", "give only one of them")
    settings = invocation.read_settings(args.typed, ("api_key", Group.LOGS))
    log_notes(settings)
    return settings


@contextmanager
def _local(args: argparse.Namespace, settings: Settings) -> Iterator["Dispatcher"]:
    from launcher.process.private_server import PrivateServer

    taken = {flag for name in _NAMES for flag in BY_NAME[name].flags + BY_NAME[name].negations}
    with PrivateServer([typed for typed in args.typed if typed.origin in taken]) as server:
        from launcher.client.dispatch import Dispatcher  # while the model loads
        from launcher.client.http import PrivateService

        served = server.wait_until_ready()
        service = PrivateService(server, served)
        with Dispatcher(service, args.concurrency or served.width, args.retries) as dispatcher:
            yield dispatcher


def _remote(args: argparse.Namespace, settings: Settings) -> "Dispatcher":
    from launcher.client.dispatch import Dispatcher
    from launcher.client.http import HttpService
    from launcher.client.sagemaker import SageMakerService, is_sagemaker

    width, key = args.concurrency or REMOTE_CONCURRENCY, settings.value("api_key")
    if not is_sagemaker(args.url):
        return Dispatcher(HttpService(args.url, str(key) if key else None), width, args.retries)
    if key:
        logger.warning(f"Ignoring {settings.spell('api_key')}. SageMaker goes by AWS credentials.")
    return Dispatcher(SageMakerService(args.url, width), width, args.retries)


def _essence(settings: Settings) -> str:
    """What must stay the same from one run to the next, as far as is known before a model loads."""
    model = str(settings.value("model_id") or "")
    given = {name: settings.value(name) for name in _CHANGE_ANSWERS if name in settings.given}
    return json.dumps([os.path.basename(os.path.abspath(model)) if model else "", given], default=str)


def _path(text: str) -> Path:
    try:
        return Path(values.path(tidy(text)) or "")
    except ValueError as expected:
        raise UsageError(f"{text} is not a valid path", f"give {expected}") from None


def _progress(source: "InputFile", output: "OutputFile") -> str:
    return f"{output.path} has {output.count:,} of {source.count:,} lines"


def _report_start(source: "InputFile", output: "OutputFile") -> None:
    if output.count == source.count:
        logger.info("An earlier run has answered every line. Checking that it had this model")
        return
    logger.info(f"{_progress(source, output)}{' from an earlier run' if output.count else ' so far'}")
    for fault in source.first_faults:
        logger.warning(str(fault))
    if more := source.bad_count - len(source.first_faults):
        logger.warning(f"{more:,} more lines are not requests. Each gets an error in the output")


def _report_end(source: "InputFile", output: "OutputFile") -> int:
    if output.count < source.count:
        raise SetupError(
            f"{_progress(source, output)}, as the service failed on the others",
            "look in the service's log for the cause, and run the same command again to send only those",
        )
    if output.first_failure:
        number, code = output.first_failure
        logger.warning(f"{output.failed:,} of {source.count:,} lines failed, first line {number} ({code})")
        name_next(
            "read their errors, and send the mended lines as a new job",
            shlex.join(["grep", "-v", '"error":null}$', str(output.path.absolute())]),
        )
        return SOME_LINES_FAILED
    logger.info(f"All {source.count:,} lines are answered")
    name_next(
        "read the answers, which are in no order but have their `custom_id`",
        shlex.join(["head", "-n", "3", str(output.path.absolute())]),
    )
    return 0
