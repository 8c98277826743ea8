"""A benchmark run as an SVG chart of speed and memory, each relative to Inductor's."""

import math
from html import escape
from typing import Any

_ROW, _TOP, _WIDTH = 22, 62, 820
_SPEED_LEFT, _SPEED_WIDTH, _MEMORY_LEFT, _MEMORY_WIDTH = 235, 275, 580, 170
_COLOURS = {
    "contrastive": "#0072b2",
    "gated": "#e69f00",
    "boxes": "#009e73",
    "hamming": "#cc79a7",
    "conv": "#d55e00",
}


def chart(run: dict[str, Any]) -> str:
    rows = [row for row in run["workloads"] if row["inductor"] and row["fused"]]
    speeds = [row["inductor"]["us"] / row["fused"]["us"] for row in rows]
    bottom = _TOP + _ROW * len(rows)
    # Speeds run from 0.5x on a logarithmic scale.
    doubling = _SPEED_WIDTH / math.log2(2 * max([4, *speeds]))
    size = f'width="{_WIDTH}" height="{bottom + 30}"'
    title = f"fused-backend against Inductor: {run['card']}, torch {run['torch']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        _text(10, 22, title, 'font-weight="bold"'),
        _text(_SPEED_LEFT, _TOP - 10, "Speed (logarithmic; longer is better)"),
        _text(_MEMORY_LEFT, _TOP - 10, "Peak memory (shorter is better)"),
    ]
    for number, (row, speed) in enumerate(zip(rows, speeds, strict=True)):
        y, colour = _TOP + _ROW * number, _COLOURS[row["family"]]
        memory = max(row["fused"]["peak_bytes"], 1) / max(row["inductor"]["peak_bytes"], 1)
        parts.append(_text(_SPEED_LEFT - 8, y + 13, row["name"], 'text-anchor="end"'))
        doublings = max(math.log2(2 * speed), 0)
        parts += _bar(_SPEED_LEFT, y, doubling * doublings, colour, f"{speed:.1f}x")
        percent = f"{memory:.0%}" if memory >= 0.01 else "<1%"
        parts += _bar(_MEMORY_LEFT, y, _MEMORY_WIDTH * min(memory, 1.1), colour, percent)
    for x in (_SPEED_LEFT + doubling, _MEMORY_LEFT + _MEMORY_WIDTH):
        line = f"M{x:.0f} {_TOP - 3}V{bottom + 3}"
        parts.append(f'<path d="{line}" stroke="#222" stroke-dasharray="3"/>')
        parts.append(_text(x, bottom + 17, "Inductor", 'text-anchor="middle"'))
    return "\n".join([*parts, "</svg>\n"])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="#222" {style}>{escape(words)}</text>'


def _bar(x: float, y: float, length: float, colour: str, label: str) -> list[str]:
    size = f'width="{max(length, 1):.0f}" height="{_ROW - 5}"'
    return [f'<rect x="{x}" y="{y}" {size} fill="{colour}"/>', _text(x + length + 5, y + 13, label)]
