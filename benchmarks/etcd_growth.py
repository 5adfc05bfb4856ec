"""Commit many cuts to a real etcd, with Plait's pruning, and print the size of its database as it goes."""

import argparse
import signal
import sys
import time
from pathlib import Path

import uvloop

from benchmarks.emulation import Emulation
from benchmarks.local_etcd import running_etcd
from plait.ordering.box import Box
from plait.runtime.etcd import Etcd, EtcdSettings

SHARDS = 3
LINES = 10


async def commit_cuts(urls: list[str], folder: Path, cuts: int) -> None:
    store = Etcd(EtcdSettings(urls))
    emulation, began = Emulation(Box(store), SHARDS), time.monotonic()
    print("| Cuts | Seconds | Keys | Database MB | With etcd's own log MB |\n| --- | --- | --- | --- | --- |")
    try:
        for line in range(1, LINES + 1):
            while emulation.state.head.cut < cuts * line // LINES:
                await emulation.cut()
            keys = len(await store.range(b"\0", None, cuts + 1))
            # The database's file never shrinks, so its size is also the largest so far.
            database, whole = (_largest_mb(folder, pattern) for pattern in ("snap/db", "*/*"))
            seconds = time.monotonic() - began
            print(
                f"| {emulation.state.head.cut:,} | {seconds:.0f} | {keys:,} | {database:.2f} | {whole:.0f} |",
                flush=True,
            )
        await emulation.finish()
    finally:
        await store.close()


def _largest_mb(folder: Path, pattern: str) -> float:
    return max(sum(map(_size, node.glob(pattern))) for node in folder.glob("*/member")) / 1e6


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:  # etcd has just purged it
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.etcd_growth", description=__doc__)
    parser.add_argument("--cuts", type=int, default=1_000_000, metavar="N", help="default %(default)s")
    parser.add_argument("--scratch", type=Path, default=Path("/var/tmp"), metavar="DIR")
    arguments = parser.parse_args()
    if arguments.cuts < LINES:
        parser.error(f"--cuts must be at least {LINES}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with running_etcd(arguments.scratch) as (etcd, folder):
        uvloop.run(commit_cuts(etcd.urls, folder, arguments.cuts))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
