"""`neuron-shard verify`: plan as serve does, compare the engine with a reference in a child, and report."""

import json
import os
import platform
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from launcher.commands.launcher_log import log_plan
from launcher.plan.host import Host
from launcher.plan.preparation import Plan, prepare
from launcher.process.children import Child, python_module
from launcher.process.supervisor import without_secrets
from launcher.settings.flags import UsageError
from launcher.settings.resolve import Settings
from shard import __version__
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import parameter_count
from shard.config import DTYPE_BYTES, GRAPH_SETTINGS, ShardConfig
from shard.system.files import size
from shard.types import SetupError
from shard.verify.report import Difference, GraphResult, Report, streamed_architecture

_PACKAGES = [
    "torch",
    "transformers",
    "numpy",
    "torch-neuronx",
    "libneuronxla",
    "neuronx-cc",
    "transformers-neuronx",
]
_LOADING_MARGIN = 1.5  # transformers also holds stored tensors while it converts them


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
    plan = prepare(options)
    log_plan(plan)
    _check_reference_fits(plan.spec, plan.host)
    report = _compare(plan.config)
    print(json.dumps(report_json(report, plan), indent=2) if as_json else report_text(report, plan.config))
    return report.exit_status


def _check_reference_fits(spec: ModelSpec, host: Host) -> None:
    needed = _LOADING_MARGIN * parameter_count(spec) * DTYPE_BYTES["float32"]
    if streamed_architecture(spec) is None and host.memory and needed > host.memory.available:
        raise SetupError(
            f"The reference for this {spec.model_type} model is transformers in float32, which needs about "
            f"{size(needed)}, and {size(host.memory.available)} is available. Nothing was verified",
            "run verify on an instance with more host memory, or on a smaller model of the same family.",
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


def report_json(report: Report, plan: Plan) -> dict[str, Any]:
    """Only what is named here, so that no token, key or local path can slip in."""
    config, spec, host = plan.config, plan.spec, plan.host
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions() if each.name}
    is_local = Path(config.model_id).expanduser().exists() or Path(config.model_id).is_absolute()
    return {
        **report.model_dump(),
        "model": {
            "id": Path(config.model_id).name if is_local else config.model_id,
            "sha": plan.model_sha,
            "type": spec.model_type,
            "parameters": parameter_count(spec),
        },
        "settings": {name: getattr(config, name) for name in ("emulate", *GRAPH_SETTINGS, "optimum_graphs")},
        "host": {"instance": host.product or None, "neuron_cores": host.cores},
        "versions": {
            "neuron-shard": __version__,
            "python": platform.python_version(),
            "driver": host.driver,
            "runtime": host.runtime,
            **{name: installed.get(name) for name in _PACKAGES},
        },
    }


def report_text(report: Report, config: ShardConfig) -> str:
    width = max(len(graph.name) for graph in report.graphs)
    lines = [f"{'graph':{width}}  {'result':8}  {'calls':>6}  {'median ms':>10}  {'error':>8}"]
    lines += [_row(graph, width) for graph in report.graphs]
    place = "the emulator, which says nothing about a device" if config.emulate else "the device"
    lines += [
        "",
        f"The {config.neuron_engine} engine ran on {place}.",
        f"{report.rows_compared} rows of logits were compared with the {report.reference} reference. "
        f"Rounding explains errors up to {report.tolerance:.3g}.",
    ]
    if report.first_difference:
        lines.append(_describe(report.first_difference))
    if failure := report.failure:
        lines.append(f"The engine failed in {failure.graph or 'the host code'}: {failure.message!r}")
    if unrun := [graph.name for graph in report.graphs if graph.status == "not run"]:
        lines.append(f"Not run, and so not verified: {', '.join(unrun)}.")
    advice = "" if report.verdict == "match" else " Please report this, with the output of --json."
    return "\n".join([*lines, f"Verdict: {report.verdict}.{advice}"])


def _row(graph: GraphResult, width: int) -> str:
    time = "-" if graph.median_ms is None else f"{graph.median_ms:.2f}"
    error = "-" if graph.error is None else f"{graph.error:.2g}"
    return f"{graph.name:{width}}  {graph.status:8}  {graph.calls:6}  {time:>10}  {error:>8}"


def _describe(first: Difference) -> str:
    others = f" (or {', '.join(first.other_suspects)}, in the same call)" if first.other_suspects else ""
    found = "logits that are not finite" if first.error is None else f"an error of {first.error:.3g}"
    place = "" if first.slot is None else f" in slot {first.slot} at position {first.position}"
    return f"The first graph that differs is {first.graph}{others}: {found}{place}, after {first.action}."
