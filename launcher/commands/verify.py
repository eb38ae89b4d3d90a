"""`neuron-shard verify`: plan as serve does, compare the engine with a reference in a child, and report."""

import json
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from loguru import logger

from launcher.commands.launcher_log import log_plan
from launcher.commands.next_step import OF_A_SERVER, SMALL_MODEL, command_line, given_settings, name_next
from launcher.commands.verify_report import report_json, report_text
from launcher.plan.memory import reference_shortfall
from launcher.plan.pool import DEFAULT_BATCH_SIZE
from launcher.plan.preparation import checked, prepared
from launcher.process.children import Child, ChildFailed, python_module
from launcher.process.supervisor import without_secrets
from launcher.settings.flags import UsageError
from launcher.settings.options import Options
from launcher.settings.resolve import Settings
from shard.artifact import cache
from shard.config import ShardConfig
from shard.types import SetupError
from shard.verify.report import Failure, Report

_SET_FOR_TINY = ("neuron_engine", "max_batch_size")


def verify(settings: Settings, as_json: bool) -> int:
    settings.serves_http = settings.value("router") != "none"
    options = settings.options()
    if options.backend == "cpu":
        raise UsageError(
            f"verify checks a Neuron engine, and {settings.spell('backend')} chooses the CPU",
            "leave that out. Without a device, add --emulate",
        )
    if options.backend == "auto":  # which would take the CPU where there is no device
        options = replace(options, backend="neuron", origins={**options.origins, "backend": "verify"})
    planner = checked(options if options.model_id else _with_tiny_model(options))
    checkpoint, config = planner.checkpoint, planner.config
    assert checkpoint and config
    if shortfall := reference_shortfall(checkpoint.spec, planner.host.memory):
        raise SetupError(
            f"{shortfall}. Nothing was verified",
            "run verify on an instance with more host memory, or on a smaller model of the same family.",
        )
    try:
        plan = prepared(planner)
        log_plan(plan)
        config = plan.config
        report = _compare(config)
    except ChildFailed as error:
        if error.child not in ("compiler", "verify"):
            raise
        logger.error(str(error))  # a graph that does not compile or load is worth a report too
        named = re.search(r"the graph ([\w-]+)", error.cause)
        report = Report(
            verdict="failure", failure=Failure(graph=named[1] if named else None, message=error.cause)
        )
    content = report_json(report, config, planner, is_tiny=not options.model_id)
    print(json.dumps(content, indent=2) if as_json else report_text(content))
    name_next(*_next_step(report, config, settings.options()))
    return report.exit_status


def _next_step(report: Report, config: ShardConfig, options: Options) -> tuple[str, str]:
    # With no device, the others would take the CPU, which is not what was verified.
    settings = given_settings(options, OF_A_SERVER) | ({} if config.emulate else {"backend": "neuron"})
    if report.verdict == "match" and options.model_id:
        return "serve it", command_line("serve", settings)
    if report.verdict == "match":
        return "check a real model, such as this small one", command_line(
            "doctor", {"model_id": SMALL_MODEL} | settings
        )
    if not options.model_id and config.engine == "native":
        library = settings | {"neuron_engine": "library"}
        return "see whether the library engine works here", command_line("verify", library)
    return "check the host and the model", command_line("doctor", settings)


def _with_tiny_model(options: Options) -> Options:
    """On the native engine by default, whose graphs are the ones that no device has run."""
    from shard.verify.tiny_model import write_tiny_model

    logger.info("No model was given, so a tiny random model is verified")
    return replace(
        options,
        model_id=str(cache.entry("tiny", "llama", write_tiny_model)),
        neuron_engine=options.neuron_engine or "native",
        max_batch_size=options.max_batch_size or DEFAULT_BATCH_SIZE,
        origins={**dict.fromkeys(_SET_FOR_TINY, "the default for the tiny model"), **options.origins},
    )


def _compare(config: ShardConfig) -> Report:
    with tempfile.TemporaryDirectory(prefix="neuron-shard-") as folder:
        out = Path(folder) / "report.json"
        argv = python_module("shard.jobs.verify", config.to_json(), str(out))
        with Child("verify", argv, without_secrets(os.environ)) as child:
            child.wait()
            if not out.exists():  # with a report, it does not matter how a failed runtime shuts down
                raise child.failure()
        return Report.model_validate_json(out.read_text())
