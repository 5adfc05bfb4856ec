"""Asks Porcupine whether histories are linearizable. The models are in `checker/main.go`."""

import atexit
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from msgspec import json

from tests.linearizability.history import Call

SOURCE = Path(__file__).with_name("checker")


def fetch() -> None:
    """Porcupine, into Go's cache, for a process that is about to leave the network."""
    subprocess.run(["go", "mod", "download"], cwd=SOURCE, check=True)


@cache
def build() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="plait-checker-"))
    atexit.register(shutil.rmtree, folder)
    command = ["go", "build", "-buildvcs=false", "-o", folder / "checker", "."]
    subprocess.run(command, cwd=SOURCE, check=True)
    return folder / "checker"


def verdicts(histories: Sequence[Sequence[Call]]) -> list[str]:
    """For each object's calls: "Ok", "Illegal", or "Unknown" if the search took too long."""
    request = json.encode([{"model": calls[0].model, "calls": calls} for calls in histories])
    return json.decode(subprocess.run(build(), input=request, stdout=subprocess.PIPE, check=True).stdout)
