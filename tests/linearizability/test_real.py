"""A short run on real processes. `python -m tests.linearizability.real` makes longer ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.nemesis.network import obstacle

RUN_SECONDS = 300


@pytest.mark.timeout(RUN_SECONDS + 10)
def test_the_promises_hold_under_faults(tmp_path):
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    command = [sys.executable, "-m", "tests.linearizability.real", "--seconds=4", "--scratch", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], timeout=RUN_SECONDS, check=True)
