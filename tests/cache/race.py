"""Processes race writes and reads through caches over moto's S3, with kills, pauses and cut connections.

python -m tests.cache.race [--seconds N] [--workers N] [--seed N] [--bug NAME]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import fsspec

import plait
from plait.cache import FileChanged
from plait.cache.intents import Intents
from plait.cache.mount import Mount
from tests.cache import history
from tests.cache.stores import OFFLINE, Moto, Relay
from tests.servers import Server, wait_until

BUCKET = "race"
FILES = 3
LEASE_SECONDS = 1.0
READS_PER_WRITE = 30
WRITES_PER_FAULT = 5
READS_WHILE_CUT = 15
FAULTS = ("cut", "pause", "kill", "kill plait")
BUGS = {
    "no-lease": lambda: setattr(Mount, "is_trusted", lambda self: True),
    "no-wait": lambda: setattr(
        Intents, "open", lambda self, keys, strong, open=Intents.open: open(self, keys, strong=False)
    ),
}


def content(version, size):
    return (b"%15s|" % version.encode() * size)[:size]


class Worker:
    def __init__(self, name, folder, options, bug, pace):
        if bug:
            BUGS[bug]()
        self._name = name
        self._pace = pace
        self._random = random.Random(name)
        self._folder = Path(folder)
        self._fs = fsspec.filesystem("plait", **options)
        self._history = (self._folder / f"{name}.history").open("a", buffering=1)

    def run(self):
        parent, next_write = os.getppid(), self._random.randrange(READS_PER_WRITE)
        for number in count():
            if os.getppid() != parent:
                return
            # A dead writer's path is never cached again, so the campaign moves on to new ones.
            folder = f"{BUCKET}/{(self._folder / 'current').readlink()}"
            path = f"{folder}/{self._random.randrange(FILES)}"
            if number == next_write:
                self._write(path, f"{self._name}.{number}")
                next_write += self._random.randrange(1, 2 * READS_PER_WRITE)
            else:
                self._read(folder, path)
            time.sleep(0.002 / self._pace)

    def _write(self, path, version):
        size = None if self._random.random() < 0.15 else self._random.randrange(2500, 5000)
        self._note("begin", path=path, version=version, size=size)
        with suppress(plait.Unavailable):
            if size is None:
                self._fs.rm_file(path)
            elif self._random.random() < 0.5:
                self._fs.pipe_file(path, content(version, size))
            else:
                with self._fs.open(path, "wb") as file:
                    file.write(content(version, size))
            self._note("end", version=version)

    def _read(self, folder, path):
        fs, how = self._fs, self._random.choice(["cat", "parts", "size", "ls"])
        began, calls, seen = time.monotonic(), fs.stats().store_calls, {"size": None}
        try:
            if how == "size":
                seen["size"] = fs.size(path)
            elif how == "ls":
                seen["size"] = {info["name"]: info["size"] for info in fs.ls(folder, detail=True)}.get(path)
            else:
                data = fs.cat_file(path) if how == "cat" else self._read_in_parts(path)
                version = data[:15].decode().strip()
                seen = {"size": len(data), "version": version, "whole": data == content(version, len(data))}
        except FileNotFoundError:
            pass
        except FileChanged:
            return
        self._note("read", path=path, began=began, cached=fs.stats().store_calls == calls, **seen)

    def _read_in_parts(self, path):
        with self._fs.open(path) as file:
            file.seek(2048)
            tail = file.read()
            time.sleep(0.002)
            file.seek(0)
            return file.read(2048) + tail

    def _note(self, kind, **fields):
        self._history.write(json.dumps({"kind": kind, "at": time.monotonic(), **fields}) + "\n")


class Racers:
    """A worker's process for each of the addresses."""

    def __init__(self, stack, folder, moto, addresses, seed, bug=None, pace=1, lease=LEASE_SECONDS):
        self._lease = lease
        self._addresses = addresses
        self._pace = pace
        self._folder = folder
        self._moto = moto
        self._bug = bug
        self._names = (f"w{seed}-{number}" for number in count())
        self._areas = (f"{folder.name}-{number}" for number in count())
        self._store = fsspec.filesystem("s3", use_listings_cache=False, **moto.options)
        self._store.makedirs(BUCKET, exist_ok=True)
        self.move_on()
        self._workers = {}
        stack.callback(lambda: [self._kill(place) for place in list(self._workers)])
        for place in range(len(addresses)):
            self._start(place)

    def send_signal(self, place, number):
        self._workers[place][1].send_signal(number)

    def replace(self, place):
        """In the midst of a write, if one can be caught."""
        with suppress(AssertionError):
            wait_until(lambda: self._last_line(place).startswith('{"kind": "begin"'), 2)
        self._kill(place)
        self._start(place)

    def _start(self, place):
        name = next(self._names)
        options = {
            "target_protocol": "s3",
            "target_options": self._moto.options,
            "server": self._addresses[place],
            "cache_dir": str(self._folder / f"machine-{place // 2}"),
            "block_bytes": 1024,
            "max_bytes": 100_000,
            "lease": self._lease,
            "timeout": self._lease,  # so that a worker which is cut off soon gives up a write, and reads on
        }
        code = "import json, sys, tests.cache.race as race; race.Worker(*json.loads(sys.argv[1])).run()"
        with (self._folder / f"{name}.log").open("w") as output:
            arguments = json.dumps([name, str(self._folder), options, self._bug, self._pace])
            process = subprocess.Popen(
                [sys.executable, "-c", code, arguments], stderr=output, cwd=Path(__file__).parents[2]
            )
        self._workers[place] = name, process

    def _kill(self, place):
        process = self._workers.pop(place)[1]
        process.kill()
        process.wait()

    def move_on(self):
        area = next(self._areas)
        self._store.pipe(f"{BUCKET}/{area}/keep", b"")
        (self._folder / "next").symlink_to(area)
        (self._folder / "next").replace(self._folder / "current")

    def _last_line(self, place):
        with suppress(FileNotFoundError, IndexError):
            return (self._folder / f"{self._workers[place][0]}.history").read_text().splitlines()[-1]
        return ""

    def await_writes(self, writes=WRITES_PER_FAULT):
        self._await_more("*", b'"end"', writes)

    def await_cached_read(self, place):
        self._await_more(self._workers[place][0], b'"cached": true', 1)

    def await_reads(self, place):
        self._await_more(self._workers[place][0], b'"read"', READS_WHILE_CUT)

    def _await_more(self, workers, kind, more):
        def total():
            self._check_alive()
            time.sleep(min(0.05 / self._pace, 1))
            return sum(path.read_bytes().count(kind) for path in self._folder.glob(f"{workers}.history"))

        goal = total() + more
        wait_until(lambda: total() >= goal, 120)

    def _check_alive(self):
        for name, process in self._workers.values():
            assert process.poll() is None, (self._folder / f"{name}.log").read_text()


class Campaign:
    def __init__(self, stack, folder, moto, workers, seed, bug):
        self._random = random.Random(seed)
        self._server = stack.enter_context(Server(folder))
        self._relays = [stack.enter_context(Relay(self._server.address)) for _ in range(workers)]
        self._racers = Racers(stack, folder, moto, [relay.address for relay in self._relays], seed, bug)

    def suffer(self, fault):
        racers, place = self._racers, self._random.randrange(len(self._relays))
        racers.await_cached_read(place)
        if fault == "cut":
            self._relays[place].cut()
            racers.await_reads(place)
            racers.await_writes()
            racers.await_reads(place)
            self._relays[place].heal()
        elif fault == "pause":
            racers.send_signal(place, signal.SIGSTOP)
            racers.await_writes()
            racers.send_signal(place, signal.SIGCONT)
        elif fault == "kill":
            racers.replace(place)
            racers.await_writes()
            racers.move_on()
        else:
            self._server.kill()
            self._server.start()
        racers.await_writes()


def run(folder, moto, faults, *, workers=3, seed=0, bug=None):
    with ExitStack() as stack:
        campaign = Campaign(stack, folder, moto, workers, seed, bug)
        for fault in faults:
            campaign.suffer(fault)
    return check(folder)


def check(folder):
    lines = (line for path in folder.glob("*.history") for line in path.read_text().split("\n")[:-1])
    return history.check(map(json.loads, lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="after which no new fault begins")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--bug", choices=BUGS, help="plant one, to see the check catch it")
    given = parser.parse_args()
    faults = []

    def for_a_while():
        deadline = time.monotonic() + given.seconds
        while time.monotonic() < deadline:
            faults.append(FAULTS[len(faults) % len(FAULTS)])
            yield faults[-1]

    os.environ.update(OFFLINE)
    with tempfile.TemporaryDirectory() as folder, Moto(Path(folder)) as moto:
        report = run(Path(folder), moto, for_a_while(), workers=given.workers, seed=given.seed, bug=given.bug)
    print(
        f"{len(faults)} faults, {report.writes} writes, {report.reads} reads ({report.cached} from a cache):"
        f" {len(report.stale)} stale, {len(report.mixed)} mixed"
    )
    for read in (report.stale + report.mixed)[:3]:
        print(read)
    return bool(report.stale or report.mixed)


if __name__ == "__main__":
    sys.exit(main())
