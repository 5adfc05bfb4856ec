"""What the commands that run a campaign in network namespaces have in common."""

import argparse
import shutil
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.cluster.nemesis import network


def main(
    parser: argparse.ArgumentParser,
    name: str,
    passes: Callable[[argparse.Namespace, Path], bool],
    prepare: Callable[[], object] = lambda: None,
) -> int:
    """`passes` gets the arguments and a folder, which is kept if it fails. `prepare` still has a network."""
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scratch", type=Path, help="where to make the run's folder")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.isolated:
        if obstacle := network.obstacle():
            parser.error(obstacle)
        prepare()
        network.isolate()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # process 1 would ignore it
    folder = Path(tempfile.mkdtemp(prefix=f"plait-{name}-", dir=given.scratch))
    print(f"seed {given.seed}, in {folder}", flush=True)
    if not passes(given, folder):
        return 1
    shutil.rmtree(folder)
    return 0
