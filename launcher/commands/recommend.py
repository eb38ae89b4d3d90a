"""`neuron-shard doctor --recommend`: the instances and layouts that fit a model, with their settings."""

import json
import textwrap
from dataclasses import asdict, replace

from launcher.commands.doctor import finding_lines
from launcher.commands.next_step import (
    OF_A_SERVER,
    OF_A_SHARD,
    command_line,
    doctor_line,
    export_line,
    given_settings,
    name_next,
)
from launcher.plan.finding import Finding
from launcher.plan.hardware import INSTANCES, instance_named
from launcher.plan.layouts import READING_SPEED, Layout, layouts, pick
from launcher.plan.planner import Planner
from launcher.plan.speed import METHOD, rough
from launcher.settings.flags import UsageError
from launcher.settings.options import Options
from launcher.settings.setting import show
from launcher.settings.table import BY_NAME
from shard.types import SetupError

_LARGEST = "inf2.48xlarge"
_DISTINCT = [
    each for each in INSTANCES if not each.name.startswith("trn1n")
]  # it differs only in its network
_DECIDED_FOR_EACH = ("device memory", "host memory", "cores", "family")
_WARNED_FOR_ALL = ("model", "family", "adapters", "graphs", "tokenizer", "pool", "migration")
_HEADINGS = ("", "instance", "replicas", "cores each", "requests each", "pool each", "weights", "engine")
_SPEED_HEADINGS = ("est. tokens/s a request", "in all", "est. $ a million")
_METHOD = f"{METHOD} Prices are EC2's of 2025, on demand in us-east-1, for generated tokens."
_PICKING = (
    f"The pick is the cheapest for a token, with unquantised weights and {READING_SPEED} tokens/s for a "
    "request where any layout has those."
)
_UNTRIED = (
    "The native engine's graphs have not been tried on a device, which `neuron-shard verify` does. "
    "--neuron-engine library lists the layouts of graphs that devices have run."
)


def recommend(options: Options, as_json: bool = False) -> int:
    if not options.model_id:
        raise UsageError(
            "--recommend needs a model",
            "name it, as in `neuron-shard doctor MODEL --recommend --max-total-tokens 8192`",
        )
    if options.backend == "cpu" or options.emulate:
        raise SetupError("--recommend sizes Neuron instances", "leave out --backend cpu and --emulate.")
    instances = [instance_named(options.instance_type)] if options.instance_type else _DISTINCT
    # The checks that no layout can change are made once.
    planner = Planner(replace(options, instance_type=options.instance_type or _LARGEST), "doctor")
    if not planner.task.generates:
        raise UsageError(
            f"--recommend sizes models that generate text, and one for {planner.task.title} takes one core",
            "check it with --instance-type inf2.xlarge",
        )
    failures = {name: each for name, each in planner.findings.items() if each.status == "fail"}
    found = []
    if planner.checkpoint and failures.keys() <= set(_DECIDED_FOR_EACH):
        found = layouts(planner.options, planner.checkpoint, instances)
    of_every_row = [each for name, each in planner.findings.items() if name in _WARNED_FOR_ALL]
    warnings = tuple(str(each) for each in of_every_row if each.status == "warn")
    found = [replace(layout, warnings=layout.warnings + warnings) for layout in found]
    failures = {} if found else failures or _why_nothing_fits(planner)
    print((_as_json if as_json else _as_text)(options, found, failures))
    name_next(*_next_step(planner, options, found))
    return 0 if found else 1


def _next_step(planner: Planner, options: Options, found: list[Layout]) -> tuple[str, str]:
    if not (found and planner.checkpoint):
        again = doctor_line(given_settings(options, OF_A_SERVER), options.instance_type, "--recommend")
        return "make those fixes and ask again", again
    best = pick(found)
    first = "add the weights and the tokenizer to that folder, and " * planner.checkpoint.is_config_only
    command = export_line(_settings(options, best), best.instance.name)
    return f"{first}compile the pick, which needs no device", command


def _why_nothing_fits(planner: Planner) -> dict[str, Finding]:
    memory = planner.findings["device memory"]
    fix = memory.fix or "choose a smaller model or context, or one of a family whose size is known."
    return {"layouts": Finding("fail", f"No layout fits with headroom: {memory.detail}", fix)}


def _settings(options: Options, layout: Layout) -> dict[str, str]:
    """What was given for the model and its shape, and then what the layout decides."""
    given = given_settings(options, OF_A_SHARD)
    config = layout.config
    decided = {
        "neuron_engine": config.neuron_engine,
        "replicas": layout.replicas,
        "num_cores": config.num_cores,
        "max_batch_size": config.max_batch_size,
        "max_total_tokens": config.max_total_tokens,
        "max_batch_total_tokens": options.max_batch_total_tokens or config.max_batch_total_tokens or None,
        "dtype": config.dtype,
        "quantize": config.quantize,
    }
    everything = {"model_id": options.model_id, **given, **decided}
    return {name: show(value) for name, value in everything.items() if value is not None}


def _flags(settings: dict[str, str]) -> list[str]:
    return [word for name, value in settings.items() for word in (BY_NAME[name].flags[0], value)]


def _as_json(options: Options, found: list[Layout], failures: dict[str, Finding]) -> str:
    rows = [
        {
            "instance_type": layout.instance.name,
            "replicas": layout.replicas,
            **{
                name: getattr(layout.config, name)
                for name in ("num_cores", "max_batch_size", "max_total_tokens")
            },
            **{name: getattr(layout.config, name) for name in ("dtype", "quantize", "neuron_engine")},
            "max_batch_total_tokens": _pool(layout),
            "most_slots": layout.most_slots,
            "estimated_tokens_per_second": {name: rough(n) for name, n in layout.speed._asdict().items()},
            "estimated_dollars_per_million_tokens": rough(layout.price),
            "flags": _flags(settings := _settings(options, layout)),
            "variables": {BY_NAME[name].variables[0]: value for name, value in settings.items()},
            "warnings": layout.warnings,
        }
        for layout in found
    ]
    checks = [{"name": name, **asdict(finding)} for name, finding in failures.items()]
    picked = rows[found.index(pick(found))] if found else None
    return json.dumps(
        {"ok": bool(rows), "pick": picked, "layouts": rows, "speed_method": _METHOD, "checks": checks},
        indent=2,
    )


def _as_text(options: Options, found: list[Layout], failures: dict[str, Finding]) -> str:
    if not found:
        return "\n".join([*finding_lines(failures), "", "There is no layout to recommend."])
    table = [(*_HEADINGS, *_SPEED_HEADINGS), *(_cells(number, each) for number, each in enumerate(found, 1))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [f"{options.model_id} with a context of {found[0].config.max_total_tokens} tokens:", ""]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines += ["", textwrap.fill(_METHOD, 100), ""]
    for number, layout in enumerate(found, 1):
        command = command_line("serve", _settings(options, layout))
        lines.append(f"{number:<{widths[0]}}  {command}")
        lines += [f"{'':{widths[0]}}  Warning: {warning}" for warning in layout.warnings]
    return "\n".join([*lines, "", textwrap.fill(_verdict(found), 100, break_on_hyphens=False)])


def _verdict(found: list[Layout]) -> str:
    best = pick(found)
    verdict = (
        f"Pick {found.index(best) + 1}: {best.instance.name} with {best.replicas} replica(s) of "
        f"{best.config.num_cores} core(s), each with room for {_pool(best)} tokens. It gives an estimated "
        f"{rough(best.speed.instance)} tokens/s, at an estimated ${rough(best.price)} for a million. "
        f"{_PICKING}"
    )
    if best.speed.request < READING_SPEED:
        verdict += " A lower --max-batch-size makes each request quicker."
    return f"{verdict} {_UNTRIED}" if best.config.engine == "native" else verdict


def _cells(number: int, layout: Layout) -> tuple[str, ...]:
    config = layout.config
    shape = (layout.replicas, config.num_cores, config.max_batch_size, _pool(layout))
    kind = (config.quantize or config.dtype, config.neuron_engine)
    estimates = map(rough, (*layout.speed, layout.price))
    return tuple(map(str, (number, layout.instance.name, *shape, *kind, *estimates)))


def _pool(layout: Layout) -> int:
    config = layout.config
    return config.max_batch_total_tokens or config.full_batch_tokens
