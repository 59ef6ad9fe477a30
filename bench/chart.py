"""The best peer's time over ours, as a small SVG that depends on the figures alone."""

import itertools
import math
from collections.abc import Iterator
from html import escape

from .race.results import Row, by_case

PANEL, LEFT, RIGHT, TOP, BOTTOM, LINE = 300, 45, 280, 55, 235, 16  # in pixels
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def panel(title: str, rows: list[Row], ticks: list[float]) -> Iterator[str]:
    counts = sorted({row["tokens"] for row in rows})

    def x(tokens: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(tokens / counts[0]) / (math.log(counts[-1] / counts[0]) or 1)

    def y(ratio: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (ratio - ticks[0]) / (ticks[-1] - ticks[0])

    yield text((LEFT + RIGHT) / 2, TOP - 10, title)
    for tick in ticks:
        yield f'<path d="M{LEFT} {y(tick):.0f}H{RIGHT}" stroke="{"#555" if tick == 1 else "#ddd"}"/>'
        yield text(LEFT - 6, y(tick) + 4, f"{tick:g}x", "end")
    yield from (text(x(count), BOTTOM + LINE, str(count)) for count in counts)
    for index, (case, colour) in enumerate(zip(by_case(rows), itertools.cycle(COLOURS))):
        points = " ".join(f"{x(r['tokens']):.1f},{y(r['speedup']):.1f}" for r in rows if r["case"] == case)
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield text(LEFT, BOTTOM + LINE * (index + 2.5), case, "start", colour)


def chart(device: str, families: dict[str, list[Row]]) -> str:
    """A panel for each family of formats, from rows that have a `speedup`."""
    ratios = [1, *(row["speedup"] for rows in families.values() for row in rows)]
    step = 2.0 ** max(-2, math.ceil(math.log2(max(ratios) / 10)))
    ticks = [step * i for i in range(math.floor(min(ratios) / step), math.floor(max(ratios) / step) + 2)]
    width = PANEL * len(families)
    height = BOTTOM + LINE * (3 + max(len(by_case(rows)) for rows in families.values()))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        text(width / 2, 20, f"{device}: the best peer's time over ours, by token count"),
    ]
    for index, (name, rows) in enumerate(families.items()):
        parts += [f'<g transform="translate({PANEL * index})">', *panel(name, rows, ticks), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
