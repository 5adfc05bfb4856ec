"""The Python in the README and the client's manual runs as it stands."""

import re
from pathlib import Path

import pytest

from benchmarks import speed_plot

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/export.md", "docs/objects.md", "docs/available.md"]
)
def test_the_examples_run(page, plait_log, monkeypatch):
    monkeypatch.setenv("PLAIT_SERVER", plait_log.address)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(code.replace("127.0.0.1:9092", plait_log.address), names)
    assert plait_log.tail() or plait_log.available.list()


def test_the_speed_pages_plot_shows_its_figures_and_its_misses_are_in_bold():
    rows = speed_plot.margins(page := speed_plot.PAGE.read_text())
    assert speed_plot.plot(rows) == (ROOT / "docs/speed.svg").read_text()
    missed = [margin for margins in rows.values() for margin in margins if margin < 1]
    assert len(missed) == len(re.findall(r"\*\*[\d.]+x\*\*", page))


def test_every_link_between_pages_leads_somewhere():
    for page in [
        ROOT / "README.md",
        *ROOT.glob("docs/*.md"),
        ROOT / "benchmarks/README.md",
        ROOT / "examples/shop/README.md",
    ]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
