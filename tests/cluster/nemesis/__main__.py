"""Run real servers under faults in network namespaces, and check what their clients saw. It needs root.

The seed fixes the faults, but not the processes' timing. A failed run keeps its servers' data and output.
"""

import argparse
import asyncio
import sys
from pathlib import Path

from tests.cluster.nemesis import campaign, command
from tests.cluster.nemesis.bugs import BUGS
from tests.cluster.nemesis.checks import report


def passes(given: argparse.Namespace, folder: Path) -> bool:
    plan = campaign.Plan(
        given.seed, given.seconds, given.script, given.servers, given.bug, given.patience, given.pipeline
    )
    return report(asyncio.run(campaign.run(plan, folder)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.nemesis", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="of random faults (default %(default)s)")
    parser.add_argument("--servers", type=int, default=4, choices=range(3, 8))
    parser.add_argument(
        "--script", action="append", default=[], choices=campaign.SCRIPTS, help="run it first"
    )
    parser.add_argument("--pipeline", action="store_true", help="test groups and transactions, not appends")
    parser.add_argument("--bug", choices=BUGS, help="plant it in every server; the run should then fail")
    parser.add_argument("--patience", type=float, default=45, help="seconds to wait for progress")
    return command.main(parser, "nemesis", passes)


if __name__ == "__main__":
    sys.exit(main())
