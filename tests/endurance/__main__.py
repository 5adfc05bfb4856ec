"""Run every workload at once on one real cluster under faults, and check every history.

It needs root and Go. The seed fixes the faults, but not the timing. A failed run keeps its folder.
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

from tests.cache.stores import OFFLINE
from tests.cluster.nemesis import checks, command
from tests.endurance import campaign
from tests.linearizability import porcupine


def passes(given: argparse.Namespace, folder: Path) -> bool:
    os.environ.update(OFFLINE)
    return checks.report(asyncio.run(campaign.run(folder, given.seed, 60 * given.minutes)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.endurance", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="of faults (default %(default)s)")
    return command.main(parser, "endurance", passes, porcupine.fetch)


if __name__ == "__main__":
    sys.exit(main())
