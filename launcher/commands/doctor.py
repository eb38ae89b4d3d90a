"""`neuron-shard doctor`: the checks that serve would run, one line each."""

import json
from collections.abc import Mapping
from dataclasses import asdict

from launcher.commands.next_step import (
    OF_A_SERVER,
    SMALL_MODEL,
    command_line,
    doctor_line,
    export_line,
    given_settings,
    name_next,
)
from launcher.plan.finding import Finding
from launcher.plan.planner import Planner
from launcher.settings.options import Options
from shard.config import GRAPH_SETTINGS

_PLANNED = ("backend", "emulate", *GRAPH_SETTINGS, "prefix_caching", "prefill_chunk_tokens")
_OF_THE_LAYOUT = ("num_cores", "replicas", "max_batch_size", "max_batch_total_tokens", "emulate", "backend")


def doctor(options: Options, as_json: bool = False) -> int:
    planner = Planner(options, "doctor")
    print(_as_json(planner) if as_json else _as_text(planner))
    name_next(*(_after_failure if planner.failures else _after_success)(planner, options))
    return 1 if planner.failures else 0


def _after_failure(planner: Planner, options: Options) -> tuple[str, str]:
    settings, memory = given_settings(options, OF_A_SERVER), planner.findings.get("device memory")
    if memory and memory.status == "fail" and planner.task.generates:
        free = {name: value for name, value in settings.items() if name not in _OF_THE_LAYOUT}
        return "list the instances and layouts that fit", command_line("doctor", free, "--recommend")
    return "make those fixes and check again", doctor_line(settings, options.instance_type)


def _after_success(planner: Planner, options: Options) -> tuple[str, str]:
    settings, checkpoint, config = given_settings(options, OF_A_SERVER), planner.checkpoint, planner.config
    if not (checkpoint and config):
        if options.emulate or (planner.host.devices and options.backend != "cpu"):
            return "try the engine with a tiny model", command_line("verify", settings)
        small = doctor_line({"model_id": SMALL_MODEL} | settings, options.instance_type)
        return "check a model, such as this small one", small
    first = "add the weights and the tokenizer to that folder, and " if checkpoint.is_config_only else ""
    if config.backend == "cpu":
        return f"{first}serve it", command_line("serve", settings)
    if checkpoint.manifest:
        return "check its answers where it will serve", command_line("verify", settings)
    if planner.task.generates and config.engine == "native":  # export may not read the setting that chose it
        settings["neuron_engine"] = "native"
    return f"{first}compile it, which needs no device", export_line(settings, options.instance_type)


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
    hint = "" if planner.options.model_id else " `neuron-shard doctor MODEL` checks a model too."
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
