"""`plait demo`: a tour of the four parts, each under a fault."""

import os
import signal
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from plait.cli.tour.trial import Trial


class Part(NamedTuple):
    title: str
    module: str
    extra: str | None = None
    library: str = "plait"  # what the extra brings


PARTS = [
    Part("The log", "log"),
    Part("Shared objects", "objects"),
    Part("Stream jobs", "jobs", "streams", "polars"),
    Part("The file cache", "cache", "cache", "fsspec"),
]


def demo() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that these clean up too
    for name in [name for name in os.environ if name.startswith("PLAIT_")]:
        del os.environ[name]  # they are meant for another server
    console = Console(markup=False, highlight=False, soft_wrap=True)
    with tempfile.TemporaryDirectory(prefix="plait-demo-") as folder, Trial(Path(folder)) as trial:
        trial.start_server()
        console.print(f"A server runs on {trial.address}, with temporary data.")
        passed = [_show(number, part, trial, console) for number, part in enumerate(PARTS, 1)]
    if not all(passed):
        return 1
    console.print("\nThe order is intact. Next: plait serve, then plait append and plait read.")
    return 0


def _show(number: int, part: Part, trial: Trial, console: Console) -> bool:
    console.print(f"\n{number}. {part.title}", style="bold")
    if find_spec(part.library) is None:
        console.print(f"   Left out. To see this part: pip install 'plait[{part.extra}]'")
        return True
    claims = import_module(f"plait.cli.tour.{part.module}").show(trial, console)
    for claim, holds in claims.items():
        console.print(Text.assemble(("   ok      ", "green") if holds else ("   FAILED  ", "red"), claim))
    return all(claims.values())
