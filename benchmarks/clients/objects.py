"""What O1 asks of each system. A load's records are operations, and its partitions the objects in use."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise
from time import perf_counter
from typing import Any

import uvloop

from benchmarks.clients.base import Stopwatch, Timing, expect
from benchmarks.load import Load, payloads

TASKS = 64

Operation = Callable[[int], Any]  # given the number of the task that does it


class Objects(ABC):
    """Each workload keeps what its operations returned, and `verify` checks that off the clock."""

    def create(self, load: Load) -> None:
        self.names = [f"{load.topic}-{task % load.partitions}" for task in range(TASKS)]
        self.values = payloads(load.record_bytes)[:TASKS]
        self._check: Callable[[], None] | None = None

    def verify(self, load: Load) -> None:
        assert self._check
        self._check()

    def count(self, load: Load) -> Timing:
        timing, results = self.drive(self.adder(), load)

        def check() -> None:
            for totals in self._by_name(results):
                expect("totals", sorted(totals) == list(range(1, len(totals) + 1)), True)

        self._check = check
        return timing

    def put(self, load: Load) -> Timing:
        timing, results = self.drive(self.putter(), load)

        def check() -> None:
            _, found = self.drive(self.getter(), Load(records=TASKS))
            for task in (task for task in range(TASKS) if results[task]):
                writers = range(task % load.partitions, TASKS, load.partitions)
                expect("a value", found[task][0] in [self.values[each] for each in writers], True)

        self._check = check
        return timing

    def get(self, load: Load) -> Timing:
        self.values = [self.values[task % load.partitions] for task in range(TASKS)]
        self.drive(self.putter(), Load(records=TASKS))
        timing, results = self.drive(self.getter(), load)
        self._check = lambda: expect("values", list(map(set, results)) == [{v} for v in self.values], True)
        return timing

    def lock(self, load: Load) -> Timing:
        """One operation takes a lock and releases it."""
        self.fences: dict[str, list[int]] = {name: [] for name in self.names}  # each is added under its lock
        timing, _ = self.drive_locks(self.locker(), load)

        def check() -> None:
            expect("holds", sum(map(len, self.fences.values())), load.records)
            expect("rising fences", all(a < b for f in self.fences.values() for a, b in pairwise(f)), True)

        self._check = check
        return timing

    @abstractmethod
    def delete(self, load: Load) -> None: ...

    @abstractmethod
    def adder(self) -> Operation: ...

    @abstractmethod
    def putter(self) -> Operation: ...

    @abstractmethod
    def getter(self) -> Operation: ...

    @abstractmethod
    def locker(self) -> Operation: ...

    @abstractmethod
    def drive(self, operation: Operation, load: Load) -> tuple[Timing, list[list[Any]]]:
        """Each task does its share, one operation at a time. Returns each task's results too."""

    def drive_locks(self, operation: Operation, load: Load) -> tuple[Timing, list[list[Any]]]:
        return self.drive(operation, load)

    def _by_name(self, results: Sequence[list[Any]]) -> list[list[Any]]:
        merged: dict[str, list[Any]] = {}
        for name, some in zip(self.names, results, strict=True):
            merged.setdefault(name, []).extend(some)
        return list(merged.values())


def share(load: Load, task: int) -> int:
    return len(range(task, load.records, TASKS))


class AsyncObjects(Objects):
    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def run(self, work: Awaitable[Any]) -> Any:
        return self._loop.run_until_complete(work)

    def drive(self, operation: Operation, load: Load) -> tuple[Timing, list[list[Any]]]:
        async def work(task: int) -> list[Any]:
            results = []
            for _ in range(share(load, task)):
                sent_at = perf_counter()
                results.append(await operation(task))
                watch.acknowledged(sent_at)
            return results

        watch = Stopwatch()
        results = self.run(asyncio.gather(*map(work, range(TASKS))))
        return watch.stop(), results
