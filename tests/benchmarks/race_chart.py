"""Draws the figures of race.py: python -m tests.benchmarks.race_chart docs/race.json docs/race.svg"""

import json
import sys
from html import escape
from pathlib import Path

WIDTH, LABELS, PANEL, LONGEST_BAR = 860, 150, 355, 240
TOP, BAR, GROUP = 128, 18, 76
COLOURS = "#8c959f", "#0969da", "#80b9f2"
LEGEND = "TGI's Neuron shard", "neuron-shard", "neuron-shard, with its estimated device costs tripled"
LEGEND_LEFT = 16, 176, 304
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
    step, token = (1000 * device["costs"][name] for name in ("step", "prompt_token"))
    yield text(16, 28, "neuron-shard against TGI's Neuron shard, on a simulated device", 17, "bold")
    terms = f"{device['slots']} slots, {step:g} ms a decode step, {token:g} ms a prompt token"
    yield text(16, 50, f"{terms}, the same router. Nothing here ran on Inferentia2.", colour="#59636e")
    for left, colour, name in zip(LEGEND_LEFT, COLOURS, LEGEND, strict=True):
        yield box(left, 67, 12, 12, colour) + text(left + 18, 78, name)


def panel(rows, key, left):
    yield text(left, TOP - 12, PANELS[key], weight="bold")
    most = max(result[key] for row in rows for result in row["results"].values())
    for group, row in enumerate(rows):
        figures = [result[key] for result in row["results"].values()]
        for side, (figure, colour) in enumerate(zip(figures, COLOURS, strict=True)):
            top, length = TOP + group * GROUP + side * (BAR + 2), LONGEST_BAR * figure / most
            ratio = f" ({figure / figures[0]:.2f}\N{MULTIPLICATION SIGN})" if side else ""
            yield box(left, top, length, BAR, colour) + text(
                left + length + 6, top + 14, f"{figure:,.0f}{ratio}"
            )


def draw(report):
    rows = report["rows"]
    height = TOP + GROUP * len(rows)
    parts = [box(0, 0, WIDTH, height, "#fff"), *heading(report)]
    parts += [text(16, TOP + group * GROUP + 34, row["title"].capitalize()) for group, row in enumerate(rows)]
    for column, key in enumerate(PANELS):
        parts += panel(rows, key, LABELS + column * PANEL)
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Helvetica, Arial, sans-serif">'
    return "\n".join([start, *parts, "</svg>\n"])


if __name__ == "__main__":
    figures, chart = map(Path, sys.argv[1:])
    chart.write_text(draw(json.loads(figures.read_text())), encoding="utf-8")
