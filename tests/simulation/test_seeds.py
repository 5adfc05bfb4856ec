import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation import probes, scenario

# Every seed of the first work, and some of each other.
QUICK_SEEDS = [
    seed
    for seed, mode in enumerate(scenario.MODES)
    if mode.startswith("records") or seed % len(scenario.TROUBLES) in (0, 3, 4, 5, 6, 10, 14, 15)
]
# And some again with a bucket.
QUICK_SEEDS += [len(scenario.MODES) + seed for seed in (0, 1, 3, 4, 5, 6, 10, 11, 14, 15, 16, 63, 83, 123)]
RARE_PATHS = {
    *(path for path, *_ in probes.COLD_CALLS),
    "bucket outage",
    *(path for path, *_ in probes.CALLS),
    *("index rebuilt", "index evicted", "disk full", "disk has room again", "fetch", "reconfiguration"),
    *("crash in a disk job", "power loss in a disk job", "stop on a disk error", "fault in recovery"),
    *("graceful stop", "reading paused", "writing paused", "bytes after their sender gave up"),
    *("cancellation", "Conflict", "Unavailable", "OutcomeUnknown", "Trimmed"),
    *("read refused on damage", "refusal to start on damage"),
    *(
        "mend",
        "halt",
        "resumption",
        "etcd write whose answer was lost",
        "etcd write after its caller gave up",
    ),
    *("server added", "server drained and removed", "server lost and removed", "rolling restart", "pin"),
    "single server made a member",
    *("transaction committed", "transaction failed", "ordered view read"),
    *("Kafka transaction committed", "Kafka transaction aborted", "producer fenced", "member fenced"),
    *("machine loaded from a snapshot", "snapshot in chunks", "snapshot cut short"),
}


@pytest.fixture
def simulate(tmp_path_factory, worker_id):
    """A seed that has passed in this run of pytest, on any of its workers, is not simulated again."""
    own = tmp_path_factory.getbasetemp()
    folder = own if worker_id == "master" else own.parent

    def once(seed):
        if not (passed := folder / f"seed-{seed}.json").exists():
            (draft := own / "seed.json").write_text(json.dumps(scenario.simulate(seed)))
            draft.replace(passed)
        digest, seen = json.loads(passed.read_text())
        return scenario.Result(digest, Counter(seen))

    return once


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_the_promises_hold(seed, simulate):
    simulate(seed)


def test_the_quick_seeds_reach_the_rare_paths(simulate):
    missed = RARE_PATHS - {path for seed in reversed(QUICK_SEEDS) for path in simulate(seed).seen}
    assert not missed


def test_a_seed_gives_the_same_history_again(simulate):
    assert scenario.simulate(3) == simulate(3) != simulate(4)


@pytest.mark.parametrize(
    ("hash_seed", "first", "seeds"), [("1", 8, 7), ("2", 8, 7), ("1", 103, 3), ("2", 123, 3)]
)
def test_a_seed_gives_the_same_history_in_another_process(hash_seed, first, seeds, monkeypatch, simulate):
    monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
    command = [sys.executable, "-m", "tests.simulation", f"--first={first}", f"--seeds={seeds}", "--digests"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    digests = [line.split()[2] for line in output.splitlines() if line.startswith("digest")]
    assert digests == [simulate(seed).digest for seed in range(first, first + seeds)]
