"""`neuron-shard verify` for question answering. The report has the form that it has for generation."""

import json
from dataclasses import replace

from launcher.answering.planner import AnswerPlanner
from launcher.answering.serve import log_plan
from launcher.commands.verify import compare, report_json, report_text
from launcher.plan.preparation import prepare
from launcher.preflight.host import Host
from launcher.settings.flags import UsageError
from launcher.settings.resolve import Settings
from shard.answering.model import EncoderModel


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
    report = compare("shard.answering.verify", plan.config)
    if as_json:
        content = report_json(report, plan, Host.read())
        content["model"]["parameters"] = EncoderModel.read(plan.config.model_dir).parameter_count
        print(json.dumps(content, indent=2))
    else:
        print(report_text(report, plan.config))
    return report.exit_status
