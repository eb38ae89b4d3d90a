"""Draws the figures of race.py: python -m tests.benchmarks.race_chart docs/race.json docs/race.svg"""

import json
import sys
from html import escape
from pathlib import Path

WIDTH, LABELS, PANEL, LONGEST_BAR = 860, 150, 355, 240
TOP, BAR, GROUP = 148, 16, 106
COLOURS = "#c8cfd6", "#8c959f", "#57606a", "#0969da", "#80b9f2"
LEGEND = {  # by its place
    (16, 78): "TGI, exported for 4,096 tokens",
    (246, 78): "for 2,048",
    (356, 78): "for the workload's longest request",
    (16, 98): "neuron-shard",
    (246, 98): "with its prompts 1.8 times as dear",
}
BASELINE, FIRST_OF_OURS = 1, 3  # among the bars of a group
PANELS = {
    "tokens_per_second": "Tokens a second (more is better)",
    "inter_token_p99_ms": "p99 gap between tokens, ms (less is better)",
}


def text(x, y, words, size=13, weight="normal", colour="#1f2328"):
    style = f'font-size="{size}" font-weight="{weight}" fill="{colour}"'
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def box(x, y, width, height, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def heading(report):
    device = report["device"]
    yield text(16, 28, "neuron-shard against TGI's Neuron shard, on a simulated device", 17, "bold")
    terms = f"Llama 3.1 8B on {device['cores']} cores, {device['slots']} requests at once, the same router"
    note = "Ratios are to TGI at 2,048. Nothing ran on Inferentia2."
    yield text(16, 50, f"{terms}. {note}", colour="#59636e")
    for colour, ((left, line), name) in zip(COLOURS, LEGEND.items(), strict=True):
        yield box(left, line - 11, 12, 12, colour) + text(left + 18, line, name)


def panel(rows, key, left):
    yield text(left, TOP - 12, PANELS[key], weight="bold")
    most = max(result[key] for row in rows for result in row["results"].values())
    for group, row in enumerate(rows):
        figures = [result[key] for result in row["results"].values()]
        for side, (figure, colour) in enumerate(zip(figures, COLOURS, strict=True)):
            top, length = TOP + group * GROUP + side * (BAR + 2), LONGEST_BAR * figure / most
            ratio = f" ({figure / figures[BASELINE]:.2f}\N{MULTIPLICATION SIGN})" * (side >= FIRST_OF_OURS)
            yield box(left, top, length, BAR, colour) + text(
                left + length + 6, top + 13, f"{figure:,.0f}{ratio}"
            )


def draw(report):
    rows = report["rows"]
    height = TOP + GROUP * len(rows)
    parts = [box(0, 0, WIDTH, height, "#fff"), *heading(report)]
    parts += [text(16, TOP + group * GROUP + 49, row["title"].capitalize()) for group, row in enumerate(rows)]
    for column, key in enumerate(PANELS):
        parts += panel(rows, key, LABELS + column * PANEL)
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Helvetica, Arial, sans-serif">'
    return "\n".join([start, *parts, "</svg>\n"])


if __name__ == "__main__":
    figures, chart = map(Path, sys.argv[1:])
    chart.write_text(draw(json.loads(figures.read_text())), encoding="utf-8")
