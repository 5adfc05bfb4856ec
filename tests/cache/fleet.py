"""Store calls of many caches that keep losing their connections, against two simpler ways to stay in step.

python -m tests.cache.fleet [--caches N] [--rounds N]

In each round a fifth of the caches are cut off, two files are written, every cache asks for the size of
every file, and the cut heals. Calls to a store in memory are counted, not timed. The other ways are Plait's
own cache, told to forget everything when they would: at each reconnection, or, deaf to the log, every so many
rounds.
"""

import argparse
import logging
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import fsspec

from tests.cache.stores import Relay
from tests.servers import Server, wait_until

PATHS = [f"/files/{number}" for number in range(100)]
WRITES_PER_ROUND = 2
MACHINES = 10
ROUNDS_PER_CUT = 5  # of each machine
LEASE_SECONDS = 10.0


class Way(NamedTuple):
    consistency: str
    resyncs: bool = False
    sync_rounds: int | None = None


WAYS = {
    "Plait, strong": Way("strong"),
    "Resync on reconnect, strong": Way("strong", resyncs=True),
    "Plait, eventual": Way("eventual"),
    "Resync on reconnect, eventual": Way("eventual", resyncs=True),
    "Time-based, every round": Way("eventual", sync_rounds=1),
    "Time-based, every 5 rounds": Way("eventual", sync_rounds=5),
}


class Machine:
    """A process with its share of the caches, a relay to Plait, and its own copy of the store."""

    def __init__(self, address, way, caches):
        logging.getLogger("plait").setLevel(logging.ERROR)
        self._relay = Relay(address)
        self._store = fsspec.filesystem("memory")
        self._sizes = {}
        self.write(PATHS, 0)
        deaf = {"namespace": "deaf"} if way.sync_rounds else {}
        self._caches = [open_cache(n, self._relay.address, way, **deaf) for n in range(caches)]

    def write(self, paths, size):
        self._store.pipe(dict.fromkeys(paths, bytes(size)))
        self._sizes |= dict.fromkeys(paths, size)

    def read(self):
        """Returns the store calls that it took, and the stale answers."""
        before = sum(fs.stats().store_calls for fs in self._caches)
        stale = sum(fs.size(path) != size for fs in self._caches for path, size in self._sizes.items())
        return sum(fs.stats().store_calls for fs in self._caches) - before, stale

    def catch_up(self, position):
        mounts = [mount for fs in self._caches for mount in fs._live()._mounts.values()]
        wait_until(lambda: all(m.is_trusted() and m._position >= position for m in mounts), 120)

    def forget(self):
        for fs in self._caches:
            fs.invalidate_cache()

    def cut(self):
        self._relay.cut()

    def heal(self):
        self._relay.heal()


def open_cache(number, address, way, **options):
    """A folder of its own, though it stays empty, keeps it from being shared with the others."""
    own = {"cache_dir": f"unused-{number}", "max_bytes": 0, "max_age": None, "lease": LEASE_SECONDS}
    return fsspec.filesystem(
        "plait", target_protocol="memory", server=address, consistency=way.consistency, **own | options
    )


def _become_machine(*arguments):
    global _machine
    _machine = Machine(*arguments)


def _do(method, *arguments):
    return getattr(_machine, method)(*arguments)


def each(machines, *call):
    return [future.result() for future in [machine.submit(_do, *call) for machine in machines]]


def measure(folder, way, caches, rounds):
    """The store calls after the first filling, those of them made while cut off, and the stale reads."""
    with ExitStack() as stack:
        server = stack.enter_context(Server(folder))
        setup = (get_context("spawn"), _become_machine, (server.address, way, caches // MACHINES))
        fleet = [stack.enter_context(ProcessPoolExecutor(1, *setup)) for _ in range(MACHINES)]
        writer = open_cache("writer", server.address, way, timeout=60)
        stack.callback(writer.close)

        def catch_up(machines):
            each(
                machines, "catch_up", 0 if way.sync_rounds else writer._live()._link.intents().map.position()
            )

        for _ in range(2):
            each(fleet, "read")
            catch_up(fleet)
        calls = while_cut = stale = 0
        for number in range(rounds):
            cut = fleet[number % ROUNDS_PER_CUT :: ROUNDS_PER_CUT]
            others = [machine for machine in fleet if machine not in cut]
            each(cut, "cut")
            written = random.Random(number).sample(PATHS, WRITES_PER_ROUND)
            with writer.changing(*written):
                each(fleet, "write", written, number + 1)
            catch_up(others)
            if way.sync_rounds and (number + 1) % way.sync_rounds == 0:
                each(fleet, "forget")
            counts = each(cut + others, "read")
            calls += sum(count[0] for count in counts)
            while_cut += sum(count[0] for count in counts[: len(cut)])
            stale += sum(count[1] for count in counts)
            each(cut, "heal")
            catch_up(fleet)
            if way.resyncs:
                each(cut, "forget")
        return calls, while_cut, stale


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--caches", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=10)
    given = parser.parse_args()
    if given.caches % MACHINES:
        parser.error(f"--caches is a multiple of {MACHINES}")
    print(f"{given.caches} caches, {given.caches * given.rounds * len(PATHS):,} reads\n")
    print("| Way | Store calls | Of those, while cut off | Stale reads |\n|---|---|---|---|")
    for name, way in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            counts = measure(Path(folder), way, given.caches, given.rounds)
        print(f"| {name} | {' | '.join(f'{n:,}' for n in counts)} |", flush=True)


if __name__ == "__main__":
    main()
