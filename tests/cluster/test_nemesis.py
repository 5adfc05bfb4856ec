"""Short runs of real servers under faults. `python -m tests.cluster.nemesis` runs longer ones."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.nemesis.network import obstacle

RUN_SECONDS = 240

pytestmark = pytest.mark.timeout(RUN_SECONDS + 10)


@pytest.fixture
def nemesis(tmp_path):
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    def run(*arguments, scripts=()):
        command = [sys.executable, "-m", "tests.cluster.nemesis", "--scratch", tmp_path, *arguments]
        command += [f"--script={script}" for script in scripts]
        root = Path(__file__).parents[2]
        ended = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, timeout=RUN_SECONDS)
        print(ended.stdout)
        assert "violations: " in ended.stdout, "the run did not get as far as its checks"
        return ended

    return run


def test_the_promises_hold_under_faults(nemesis):
    """It begins with the scripts that expose the planted bugs, and so is their control."""
    assert nemesis("--seconds=15", scripts=["lose_a_primary", "depose_the_sequencer"]).returncode == 0


def test_a_pipeline_gives_each_output_once_and_does_not_notice_planned_moves(nemesis):
    assert nemesis("--pipeline", "--seconds=0", "--servers=3").returncode == 0


def test_a_stall_names_its_cause_and_a_brief_pause_changes_nothing(nemesis):
    scripts = ["brief_pauses", "replicas_apart", "sequencer_out_of_reach", "etcd_without_quorum"]
    assert nemesis("--seconds=0", "--servers=3", scripts=scripts).returncode == 0


def test_acknowledging_before_the_backup_has_the_batch_is_caught(nemesis):
    ended = nemesis("--seconds=0", "--bug=acknowledge-early", "--patience=8", scripts=["lose_a_primary"])
    assert ended.returncode == 1
    assert "VIOLATION lost" in ended.stdout


def test_dropping_the_compare_and_swap_is_caught(nemesis):
    ended = nemesis("--seconds=0", "--bug=drop-compare", "--patience=6", scripts=["depose_the_sequencer"])
    assert ended.returncode == 1
    # Whether clients see the second history depends on how soon the servers notice it and halt.
    assert re.search("VIOLATION (fork|disagreement|lost)", ended.stdout)
