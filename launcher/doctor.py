"""`neuron-shard doctor`: the checks that serve would run, one line each."""

import json
from dataclasses import asdict

from launcher.options import Options
from launcher.preflight.survey import Survey

_PLANNED = (
    *("backend", "emulate", "num_cores", "dtype", "quantize", "enable_prefill_logprobs"),
    *("max_batch_size", "max_input_tokens", "max_total_tokens"),
)


def doctor(options: Options, as_json: bool = False) -> int:
    survey = Survey(options, "doctor")
    print(_as_json(survey) if as_json else _as_text(survey))
    return 1 if survey.failures else 0


def _as_text(survey: Survey) -> str:
    width = max(map(len, survey.findings))
    lines = []
    for name, finding in survey.findings.items():
        status = finding.status.upper() if finding.status == "fail" else finding.status
        lines.append(f"{status:4}  {name:{width}}  {finding.detail}")
        if finding.fix:
            lines.append(f"{'':4}  {'':{width}}  Fix: {finding.fix}")
    failed = len(survey.failures)
    verdict = f"{failed} of {len(survey.findings)} checks failed." if failed else "No check failed."
    hint = "" if survey.options.model_id else " Pass --model-id to check a model too."
    return "\n".join([*lines, "", verdict + hint])


def _as_json(survey: Survey) -> str:
    config = survey.config
    plan = config and {
        name: {"value": getattr(config, name), "origin": survey.origins.get(name, "the default")}
        for name in _PLANNED
    }
    checks = [{"name": name, **asdict(finding)} for name, finding in survey.findings.items()]
    return json.dumps({"ok": not survey.failures, "checks": checks, "plan": plan}, indent=2)
