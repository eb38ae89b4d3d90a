"""What `verify` prints, made to be pasted into a public bug report: it holds no prompt, path or secret."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from launcher.plan.planner import Planner
from launcher.plan.preparation import model_sha
from launcher.process.supervisor import without_secrets
from shard import __version__
from shard.artifact.cache import cache_root
from shard.artifact.integrity import COMPILE_SECONDS
from shard.backends.neuron.runtime import COMPILER_FLAGS
from shard.checkpoint.s3 import is_s3
from shard.checkpoint.tensors import parameter_count
from shard.config import GRAPH_SETTINGS, ShardConfig
from shard.system.files import read_json, size
from shard.verify.report import Difference, Report

Content = dict[str, Any]

_PACKAGES = (
    *("torch", "transformers", "numpy"),
    *("torch-neuronx", "libneuronxla", "neuronx-cc", "transformers-neuronx"),
)
# Whatever has a slash: all of a quoted text or of a flag's value, and otherwise the word.
_PATH = re.compile(
    r"""(?<!\w)'[^']*/[^']*'|"[^"]*/[^"]*"|(?<==)[^\s=]*/[^\[\]]*?(?= -|[\[\]]|$)|[^\s=\[(]*/[^\s,;)\]]*"""
)
# The heading, key and format of each column after the graph's name and result.
_COLUMNS = (
    ("calls", "calls", str),
    ("median ms", "median_ms", "{:.2f}".format),
    ("est. ms", "estimated_ms", "{:.2f}".format),
    ("error", "error", "{:.2g}".format),
    ("compile s", "compile_seconds", "{:.0f}".format),
    ("memory", "memory_bytes", size),
)


def report_json(report: Report, config: ShardConfig, planner: Planner, is_tiny: bool) -> Content:
    """Only what is named here, so that nothing private can slip in."""
    checkpoint, host = planner.checkpoint, planner.host
    assert checkpoint is not None
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions() if each.name}
    is_local = Path(config.model_id).expanduser().exists() or Path(config.model_id).is_absolute()
    name = Path(config.model_id).name if is_local or is_s3(config.model_id) else config.model_id
    timed = Path(config.compiled_dir, COMPILE_SECONDS) if config.compiled_dir else None
    seconds = read_json(timed) if timed and timed.exists() else {}
    content = report.model_dump()
    for graph in content["graphs"]:
        graph["compile_seconds"] = seconds.get(graph["name"])
        graph["why"] = graph["why"] and _public(graph["why"], config, planner)
    if failure := content["failure"]:
        failure["message"] = _public(failure["message"], config, planner)
    return {
        **content,
        "compile_seconds": round(sum(seconds.values()), 1) if seconds else None,
        "model": {
            "id": "the tiny model" if is_tiny else name,
            "sha": model_sha(checkpoint),
            "type": checkpoint.spec.model_type,
            "parameters": parameter_count(checkpoint.spec),
        },
        "settings": {
            **{name: getattr(config, name) for name in ("emulate", *GRAPH_SETTINGS, "optimum_graphs")},
            "compiler_flags": _public(os.environ.get(COMPILER_FLAGS, ""), config, planner),
        },
        "host": {"instance": host.product or None, "neuron_cores": host.cores},
        "versions": {
            "neuron-shard": __version__,
            "python": platform.python_version(),
            "driver": host.driver,
            "runtime": host.runtime,
            **{name: installed.get(name) for name in _PACKAGES},
        },
    }


def _public(text: str, config: ShardConfig, planner: Planner) -> str:
    """Another program's words may quote anything. Folders that we know go first, as they may hold spaces."""
    harmless = without_secrets(os.environ)
    secrets = [planner.options.token, *(value for name, value in os.environ.items() if name not in harmless)]
    for secret in filter(None, secrets):
        text = text.replace(secret, "<secret>")
    known = [config.model_dir, config.compiled_dir, cache_root(), Path.home(), os.environ.get("TMPDIR")]
    known += [folder for _, folder in config.lora_adapters]
    for folder in sorted({str(each) for each in known if each} - {"/", "."}, key=len, reverse=True):
        text = text.replace(folder, "/")
    return _PATH.sub("<path>", text)


def report_text(report: Content) -> str:
    settings, graphs = report["settings"], report["graphs"]
    lines = ["--- The report of neuron-shard verify. Unlike the log above, it holds no path or secret. ---"]
    lines += [f"{part}: {_listing(report[part])}" for part in ("versions", "host", "model", "settings")]
    if graphs:
        place = "the emulator, which says nothing about a device" if settings["emulate"] else "the device"
        through = "" if settings["emulate"] else f", through {report['route']}"
        lines += [
            "",
            *_table(graphs),
            "",
            f"The {settings['neuron_engine']} engine ran on {place}{through}.",
            *_costs(report),
            f"{report['rows_compared']} rows of logits were compared with the {report['reference']} "
            f"reference. Rounding explains errors up to {report['tolerance']:.3g}.",
        ]
    if report["first_difference"]:
        lines.append(_describe(Difference(**report["first_difference"])))
    if failure := report["failure"]:
        where = f"in {failure['graph']}" if failure["graph"] else "outside any graph"
        lines.append(f"The engine failed {where}: {failure['message']!r}")
    if unrun := [graph["name"] for graph in graphs if graph["status"] == "not run"]:
        lines.append(f"Not run, and so not verified: {', '.join(unrun)}.")
    for why in dict.fromkeys(graph["why"] for graph in graphs if graph["why"]):
        lines.append(
            f"Absent: {', '.join(graph['name'] for graph in graphs if graph['why'] == why)}: {why!r}"
        )
    advice = (
        "" if report["verdict"] == "match" else " Unless the log has a fix, please file this report as a bug."
    )
    return "\n".join([*lines, f"Verdict: {report['verdict']}.{advice}"])


def _listing(values: Content) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items() if value not in (None, ""))


def _table(graphs: list[Content]) -> list[str]:
    rows = [["graph", "result", *(heading for heading, _, _ in _COLUMNS)]]
    for graph in graphs:
        figures = ("-" if graph[key] is None else show(graph[key]) for _, key, show in _COLUMNS)
        rows.append([graph["name"], graph["status"], *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if at < 2 else '>'}{widths[at]}}" for at, cell in enumerate(row))
        for row in rows
    ]


def _costs(report: Content) -> list[str]:
    sentences = {
        "compile_seconds": lambda seconds: f"Compiling took {seconds:.0f} s, summed over the graphs.",
        "memory_bytes": lambda used: f"The fullest core holds {size(used)}.",
        "step_ms": lambda ms: (
            f"A step of every slot takes {ms:.2f} ms, with short texts and whole rows of logits."
        ),
    }
    return [say(report[key]) for key, say in sentences.items() if report[key] is not None]


def _describe(first: Difference) -> str:
    found = "logits that are not finite" if first.error is None else f"an error of {first.error:.3g}"
    place = "" if first.slot is None else f" in slot {first.slot} at position {first.position}"
    return f"The first graph that differs is {first.suspects}: {found}{place}, after {first.action}."
