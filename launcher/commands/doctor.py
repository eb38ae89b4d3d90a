"""`neuron-shard doctor`: the checks that serve would run, one line each."""

import json
from collections.abc import Mapping
from dataclasses import asdict

from launcher.plan.finding import Finding
from launcher.plan.planner import Planner
from launcher.settings.options import Options
from shard.config import GRAPH_SETTINGS

_PLANNED = ("backend", "emulate", *GRAPH_SETTINGS, "prefix_caching", "prefill_chunk_tokens")


def doctor(options: Options, as_json: bool = False) -> int:
    planner = Planner(options, "doctor")
    print(_as_json(planner) if as_json else _as_text(planner))
    return 1 if planner.failures else 0


def finding_lines(findings: Mapping[str, Finding]) -> list[str]:
    width = max(map(len, findings))
    lines = []
    for name, finding in findings.items():
        status = finding.status.upper() if finding.status == "fail" else finding.status
        lines.append(f"{status:4}  {name:{width}}  {finding.detail}")
        if finding.fix:
            lines.append(f"{'':4}  {'':{width}}  Fix: {finding.fix}")
    return lines


def _as_text(planner: Planner) -> str:
    failed = len(planner.failures)
    verdict = f"{failed} of {len(planner.findings)} checks failed." if failed else "No check failed."
    hint = "" if planner.options.model_id else " Pass --model-id to check a model too."
    return "\n".join([*finding_lines(planner.findings), "", verdict + hint])


def _as_json(planner: Planner) -> str:
    config = planner.config
    plan = None
    if config:
        values = {name: getattr(config, name) for name in _PLANNED}
        values |= {"replicas": planner.replicas, "lora_adapters": dict(config.lora_adapters)}
        plan = {
            name: {"value": value, "origin": planner.origins.get(name, "the default")}
            for name, value in values.items()
        }
    checks = [{"name": name, **asdict(finding)} for name, finding in planner.findings.items()]
    return json.dumps({"ok": not planner.failures, "checks": checks, "plan": plan}, indent=2)
