"""Run real servers under faults in network namespaces, and check what their clients saw. It needs root.

The seed fixes the faults, but not the processes' timing. A failed run keeps its servers' data and output.
"""

import argparse
import asyncio
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.cluster.nemesis import campaign, network
from tests.cluster.nemesis.bugs import BUGS
from tests.cluster.nemesis.checks import report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.nemesis", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="of random faults (default %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--servers", type=int, default=4, choices=range(3, 8))
    parser.add_argument(
        "--script", action="append", default=[], choices=campaign.SCRIPTS, help="run it first"
    )
    parser.add_argument("--pipeline", action="store_true", help="test groups and transactions, not appends")
    parser.add_argument("--bug", choices=BUGS, help="plant it in every server; the run should then fail")
    parser.add_argument("--patience", type=float, default=45, help="seconds to wait for progress")
    parser.add_argument("--scratch", type=Path, help="where to make the run's folder")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.isolated:
        if obstacle := network.obstacle():
            parser.error(obstacle)
        network.isolate()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # process 1 would ignore it
    plan = campaign.Plan(
        given.seed, given.seconds, given.script, given.servers, given.bug, given.patience, given.pipeline
    )
    folder = Path(tempfile.mkdtemp(prefix="plait-nemesis-", dir=given.scratch))
    print(f"seed {plan.seed}, in {folder}", flush=True)
    if not report(asyncio.run(campaign.run(plan, folder))):
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
