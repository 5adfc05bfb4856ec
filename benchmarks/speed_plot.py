"""Draws the speed page's ratios against their targets: python -m benchmarks.speed_plot > docs/speed.svg"""

import math
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/speed.md"
TITLE = "Each case, as a multiple of its target; further right is better"
LEFT_PIXELS, TOP_PIXELS, ROW_PIXELS, DOUBLING_PIXELS = 90, 56, 22, 56
SCALE = [1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 16, 32, 64, 128]  # what lies beyond is drawn at its end
HOLDS, MISSES = "#2563eb", "#ea580c"
_ORDER = "LCOSjF"  # of the rows, by their first letters
_TIMES = re.compile(r"([\d,.]+)x")


def margins(page: str) -> dict[str, list[float]]:
    """By row, how many times better than its target each case is. A target stands right after its ratio."""
    found: dict[str, list[float]] = {}
    for table in re.findall(r"^\| Row \|.*(?:\n\|.*)+", page, re.MULTILINE):
        headings, _, *lines = ([cell.strip() for cell in line.split("|")[1:]] for line in table.split("\n"))
        row = ""
        for cells in lines:
            row = cells[0].split(":")[0] or row
            for column in (number for number, heading in enumerate(headings) if heading == "Ratio"):
                [target], at_most = _numbers(cells[column + 1]), "at most" in cells[column + 1]
                ratios = _numbers(cells[column])
                found.setdefault(row, []).extend(target / r if at_most else r / target for r in ratios)
    return dict(sorted(found.items(), key=lambda item: (_ORDER.index(item[0][0]), item[0])))


def plot(rows: dict[str, list[float]]) -> str:
    bottom = TOP_PIXELS + len(rows) * ROW_PIXELS
    size = f'width="{_across(SCALE[-1]) + 30}" height="{bottom}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *_shapes(rows, bottom), "</svg>\n"])


def _shapes(rows: dict[str, list[float]], bottom: int) -> Iterator[str]:
    yield f'<text x="8" y="18" font-weight="bold">{TITLE}</text>'
    for mark in SCALE:
        x, (label, colour) = _across(mark), ("target", "black") if mark == 1 else (f"{mark:g}x", "#e5e7eb")
        yield f'<text x="{x}" y="{TOP_PIXELS - 16}" text-anchor="middle">{label}</text>'
        yield f'<path d="M{x} {TOP_PIXELS - 10}V{bottom}" stroke="{colour}"/>'
    for number, (row, cases) in enumerate(rows.items()):
        y = TOP_PIXELS + number * ROW_PIXELS + 4
        yield f'<text x="8" y="{y + 4}">{escape(row)}</text>'
        for margin in cases:
            colour = HOLDS if margin >= 1 else MISSES
            yield f'<circle cx="{_across(margin)}" cy="{y}" r="5" fill="{colour}" fill-opacity="0.6"/>'


def _numbers(cell: str) -> list[float]:
    return [float(number.replace(",", "")) for number in _TIMES.findall(cell)]


def _across(margin: float) -> int:
    return LEFT_PIXELS + round(math.log2(min(max(margin, SCALE[0]), SCALE[-1]) / SCALE[0]) * DOUBLING_PIXELS)


if __name__ == "__main__":
    print(plot(margins(PAGE.read_text())), end="")
