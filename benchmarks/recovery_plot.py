"""Draws the row job-recovery: python -m benchmarks.recovery_plot results.json > docs/recovery.svg"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

ROW_PIXELS, BAR_PIXELS, TOP_PIXELS, LONGEST_BAR_PIXELS = 40, 14, 44, 220
# Each panel's left edge, title and bars.
PANELS = [
    (
        140,
        "Seconds to recover: real, and predicted (grey)",
        {"recovery_seconds": "#2563eb", "predicted_seconds": "#9ca3af"},
    ),
    (460, "Cores in use", {"job_cores": "#ea580c"}),
]


def shapes(results: list[dict]) -> Iterator[str]:
    for row, result in enumerate(results):
        yield f'<text x="8" y="{TOP_PIXELS + row * ROW_PIXELS + BAR_PIXELS}">{result["side"]}</text>'
    for left, title, bars in PANELS:
        yield f'<text x="{left}" y="24" font-weight="bold">{title}</text>'
        scale = LONGEST_BAR_PIXELS / max(result["median"][figure] for result in results for figure in bars)
        for row, result in enumerate(results):
            for place, (figure, colour) in enumerate(bars.items()):
                value, top = result["median"][figure], TOP_PIXELS + row * ROW_PIXELS + place * BAR_PIXELS
                width = round(value * scale)
                yield f'<rect x="{left}" y="{top}" width="{width}" height="{BAR_PIXELS}" fill="{colour}"/>'
                yield f'<text x="{left + width + 4}" y="{top + BAR_PIXELS - 3}">{value:.2f}</text>'


if __name__ == "__main__":
    measured = json.loads(Path(sys.argv[1]).read_text())["rows"]["job-recovery"]["results"]
    size = f'width="730" height="{TOP_PIXELS + len(measured) * ROW_PIXELS}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">')
    print(f'<rect {size} fill="white"/>', *shapes(measured), "</svg>", sep="\n")
