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
import resource
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import fsspec

from tests.cache.stores import Relay
from tests.servers import Server, wait_until

FILES = 100
WRITES_PER_ROUND = 2
GROUPS = 5
LEASE_SECONDS = 8.0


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


def measure(folder, way, caches, rounds):
    """The store calls after the first filling, those of them made while cut off, and the stale reads."""
    with ExitStack() as stack:
        server = stack.enter_context(Server(folder))
        relays = [stack.enter_context(Relay(server.address)) for _ in range(GROUPS)]

        def cache(name, **options):
            own = {"cache_dir": str(folder / name), "max_bytes": 0, "max_age": None, "lease": LEASE_SECONDS}
            fs = fsspec.filesystem("plait", target_protocol="memory", **own | options)
            stack.callback(fs.close)
            return fs

        writer = cache("writer", server=server.address, consistency=way.consistency, timeout=60)
        deaf = {"namespace": "deaf"} if way.sync_rounds else {}
        fleet = [
            cache(str(n), server=relays[n % GROUPS].address, consistency=way.consistency, **deaf)
            for n in range(caches)
        ]
        sizes = {f"/files/{n}": 0 for n in range(FILES)}
        writer.pipe(dict.fromkeys(sizes, b""))

        def await_in_step(some):
            position = writer._live()._link.intents().map.position() * (not deaf)
            mounts = [mount for fs in some for mount in fs._live()._mounts.values()]
            wait_until(lambda: all(m.is_trusted() and m._position >= position for m in mounts), 120)

        def read_all(some):
            before = sum(fs.stats().store_calls for fs in some)
            stale = sum(fs.size(path) != size for fs in some for path, size in sizes.items())
            return sum(fs.stats().store_calls for fs in some) - before, stale

        for _ in range(2):
            read_all(fleet)
            await_in_step(fleet)
        calls = while_cut = stale = 0
        for number in range(rounds):
            relay, cut = relays[number % GROUPS], fleet[number % GROUPS :: GROUPS]
            others = [fs for place, fs in enumerate(fleet) if place % GROUPS != number % GROUPS]
            relay.cut()
            written = random.Random(number).sample(list(sizes), WRITES_PER_ROUND)
            writer.pipe(dict.fromkeys(written, bytes(number + 1)))
            sizes |= dict.fromkeys(written, number + 1)
            await_in_step(others)
            if way.sync_rounds and (number + 1) % way.sync_rounds == 0:
                forget(fleet)
            near, far = read_all(others), read_all(cut)
            calls, while_cut, stale = calls + near[0] + far[0], while_cut + far[0], stale + near[1] + far[1]
            relay.heal()
            await_in_step(fleet)
            if way.resyncs:
                forget(cut)
        return calls, while_cut, stale


def forget(caches):
    for fs in caches:
        fs.invalidate_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--caches", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=10)
    given = parser.parse_args()
    logging.getLogger("plait").setLevel(logging.ERROR)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000) if most > 0 else 10_000, most))
    print(f"{given.caches} caches, {given.caches * given.rounds * FILES:,} reads\n")
    print("| Way | Store calls | Of those, while cut off | Stale reads |\n|---|---|---|---|")
    for name, way in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            counts = measure(Path(folder), way, given.caches, given.rounds)
        print(f"| {name} | {' | '.join(f'{n:,}' for n in counts)} |", flush=True)


if __name__ == "__main__":
    main()
