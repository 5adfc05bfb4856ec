"""Run every workload at once on one real cluster under faults, and check every history.

It needs root and Go. The seed fixes the faults, but not the timing. A failed run keeps its folder.
"""

import argparse
import asyncio
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.cache.stores import OFFLINE
from tests.cluster.nemesis import checks, network
from tests.endurance import campaign
from tests.linearizability import porcupine


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.endurance", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="of faults (default %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scratch", type=Path, help="where to make the run's folder")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.isolated:
        if obstacle := network.obstacle():
            parser.error(obstacle)
        porcupine.fetch()
        network.isolate()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # process 1 would ignore it
    os.environ.update(OFFLINE)
    folder = Path(tempfile.mkdtemp(prefix="plait-endurance-", dir=given.scratch))
    print(f"seed {given.seed}, in {folder}", flush=True)
    if not checks.report(asyncio.run(campaign.run(folder, given.seed, 60 * given.minutes))):
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
