"""A crash trial: a real server process, writers on threads, a follower, and the checks of what they saw."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import plait
from plait.cli.local_server import LocalServer
from plait.runtime.child import Child

TOPIC = "demo"
PATIENCE_SECONDS = 30.0
POLL_SECONDS = 0.01


class Trial:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._children: list[Child] = []
        self._server = LocalServer(folder / "data", 0, ["--http", "off"])
        self._written: dict[str, list[plait.Position]] = {}
        self._followed: list[plait.Record] = []
        self._writers: list[threading.Thread] = []
        self._failures: list[Exception] = []
        self._stop = threading.Event()

    @property
    def address(self) -> str:
        return self._server.address

    def start_server(self) -> None:
        """On a free port, and later on the same one."""
        server = self._server
        server.start()

        def listening() -> bool:
            if server.exit_status() is not None:
                raise plait.Unavailable(f"the demo's server did not start: {server.last_words()}")
            return server.is_listening()

        self.wait("the server to start", listening)

    def kill_server(self) -> int:
        self._server.kill()
        return self._server.pid

    def start_clients(self, names: Sequence[str]) -> None:
        with plait.connect(self.address) as log:
            log.create_topic(TOPIC, partitions=len(names))
        self._spawn(self._follow)
        self._written = {name: [] for name in names}
        self._writers = [self._spawn(self._write, name, partition) for partition, name in enumerate(names)]
        self.wait_for_writers()

    def wait_for_writers(self) -> None:
        """Until each has had one more record acknowledged."""
        counts = {name: len(positions) for name, positions in self._written.items()}
        self.wait("the writers", lambda: all(len(self._written[name]) > counts[name] for name in counts))

    def finish(self) -> list[plait.Record]:
        """Stop the writers, and return what the follower saw."""
        self._stop.set()
        self.wait("the writers to stop", lambda: not any(writer.is_alive() for writer in self._writers))
        last = max(self.acknowledged().values())
        self.wait("the follower", lambda: any(record.position >= last for record in self._followed[-1:]))
        return self._followed

    def acknowledged(self) -> dict[bytes, plait.Position]:
        """Each writer's values, in the order in which it wrote them."""
        return {
            _value(name, number): position
            for name, positions in self._written.items()
            for number, position in enumerate(positions.copy())
        }

    def start_python(self, *arguments: object) -> Child:
        """A client's process, which ends with the trial at the latest."""
        command = [sys.executable, "-P", *map(str, arguments)]
        environment = os.environ | {"PLAIT_SERVER": self.address, "TMPDIR": str(self.folder)}
        self._children.append(Child(command, self.folder / "clients.log", environment))
        return self._children[-1]

    def wait(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (self._failures or condition()):
            if time.monotonic() > deadline:
                raise plait.Unavailable(f"the demo gave up waiting for {what}")
            time.sleep(POLL_SECONDS)
        if self._failures:
            raise self._failures[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for child in self._children:
            child.signal(signal.SIGKILL)  # and its own children
            child.kill()
        self._server.kill()

    def _write(self, log: plait.Log, name: str, partition: int) -> None:
        positions = self._written[name]
        while not self._stop.is_set():
            positions.append(log.append(TOPIC, _value(name, len(positions)), partition=partition))

    def _follow(self, log: plait.Log) -> None:
        for batch in log.subscribe_batches(TOPIC):
            self._followed.extend(batch)

    def _spawn(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                with plait.connect(self.address) as log:
                    work(log, *arguments)
            except Exception as failure:
                self._failures.append(failure)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread


def checks(
    acknowledged: Mapping[bytes, int], records: Sequence[plait.Record], followed: Sequence[plait.Record]
) -> dict[str, bool]:
    """Each claim, and whether it holds."""
    stored = {(record.value, record.position) for record in records}
    numbers: dict[bytes, list[int]] = {}
    for record in records:
        name, _, number = (record.value or b"").partition(b" #")
        numbers.setdefault(name, []).append(int(number))
    return {
        "every acknowledged record is at the position that its writer was told": (
            stored >= set(acknowledged.items())
        ),
        "no record is there twice": len({record.value for record in records}) == len(records),
        "each writer's records are in the order written": all(n == sorted(n) for n in numbers.values()),
        "both readers saw the same records in the same order": list(records) == list(followed),
    }


def _value(name: str, number: int) -> bytes:
    return f"{name} #{number + 1}".encode()
