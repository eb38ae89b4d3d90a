"""A benchmark's figures with all that is needed to compare them, as a table or as JSON."""

import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from shard import __version__

# Field -> heading and format.
_COLUMNS = {
    "concurrency": ("clients", "{}"),
    "tokens": ("tokens", "{}"),
    "first_token_median_ms": ("first token\nmedian ms", "{:.1f}"),
    "first_token_p99_ms": ("first token\np99 ms", "{:.1f}"),
    "inter_token_median_ms": ("inter-token\nmedian ms", "{:.2f}"),
    "inter_token_p99_ms": ("inter-token\np99 ms", "{:.2f}"),
    "tokens_per_second": ("tokens/s", "{:.1f}"),
    "batch_size": ("batch", "{}"),
    "sampling": ("sampling", "{}"),
    "lookahead": ("lookahead", "{}"),
    "step_ms": ("step ms", "{:.2f}"),
    "host_ms": ("host ms", "{:.2f}"),
    "engine_ms": ("engine ms", "{:.2f}"),
    "device_busy": ("device busy", "{:.1%}"),
}
_WIDTH = 120  # wider than any table, which a narrow terminal would otherwise cut


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.machine()),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "neuron_shard": __version__,
    }


def print_report(
    sections: dict[str, dict[str, Any]], rows: Sequence[dict[str, Any]], note: str, as_json: bool
) -> None:
    sections = {**sections, "machine": machine()}
    if as_json:
        print(json.dumps({"note": note, **sections, "results": rows}, indent=2))
        return
    for name, facts in sections.items():
        print(f"{name}: " + ", ".join(f"{key} {_cell(value)}" for key, value in facts.items()))
    table = Table(box=box.SIMPLE_HEAD)
    fields = [field for field in _COLUMNS if field in rows[0]]
    for field in fields:
        table.add_column(_COLUMNS[field][0], justify="right")
    for row in rows:
        table.add_row(*(_cell(row[field], _COLUMNS[field][1]) for field in fields))
    Console(width=_WIDTH).print(table)
    print(note)


def _cell(value: object, form: str = "{}") -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else form.format(value)
