"""`neuron-shard verify` for question answering. The report has the form that it has for generation."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from launcher.answering.planner import AnswerPlanner
from launcher.answering.serve import log_plan
from launcher.commands.verify import report_json, report_text
from launcher.plan.preparation import prepare
from launcher.preflight.host import Host
from launcher.process.children import Child, python_module
from launcher.process.supervisor import without_secrets
from launcher.settings.flags import UsageError
from launcher.settings.resolve import Settings
from shard.answering.model import EncoderModel
from shard.verify.report import Report


def verify(settings: Settings, as_json: bool) -> int:
    options = settings.options()

    if options.backend == "cpu":
        raise UsageError(
            f"verify checks the encoder's Neuron graphs, and {settings.spell('backend')} chooses the CPU",
            "leave that out. Without a device, add --emulate",
        )
    plan = prepare(
        replace(options, backend="neuron", origins={"backend": "verify", **options.origins}), AnswerPlanner
    )
    log_plan(plan)
    with tempfile.TemporaryDirectory(prefix="neuron-shard-") as folder:
        out = Path(folder) / "report.json"
        argv = python_module("shard.answering.verify", plan.config.to_json(), str(out))
        with Child("verify", argv, without_secrets(os.environ)) as child:
            child.wait()
            if not out.exists():
                raise child.failure()
        report = Report.model_validate_json(out.read_text())
    if as_json:
        content = report_json(report, plan, Host.read())
        content["model"]["parameters"] = EncoderModel.read(plan.config.model_dir).parameter_count
        print(json.dumps(content, indent=2))
    else:
        print(report_text(report, plan.config))
    return 1 if report.verdict in ("mismatch", "failure") else 0
