"""What every client offers, and the timing loops that they share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from benchmarks.errors import BenchmarkError
from benchmarks.load import Load, checksum

IN_FLIGHT = 1000
# Timing every record would slow the fastest clients most. A prime, so as not to keep step with batches.
SAMPLE_EVERY = 97


@dataclass(frozen=True)
class Timing:
    seconds: float
    p50_ms: float | None = None
    p99_ms: float | None = None
    longest_ms: float | None = None


class Stopwatch:
    def __init__(self) -> None:
        self._latencies: list[float] = []
        self._started = perf_counter()

    def acknowledged(self, sent_at: float) -> None:
        self._latencies.append(perf_counter() - sent_at)

    def stop(self) -> Timing:
        seconds = perf_counter() - self._started
        if not (ordered := sorted(self._latencies)):
            return Timing(seconds)
        return Timing(seconds, percentile_ms(ordered, 50), percentile_ms(ordered, 99), ordered[-1] * 1e3)


def percentile_ms(ordered_seconds: Sequence[float], percent: int) -> float:
    return ordered_seconds[len(ordered_seconds) * percent // 100] * 1e3


class Client(ABC):
    """A workload is any further method that takes a `Load` and returns a `Timing`."""

    def __init__(self, address: str) -> None:
        self.address = address

    @abstractmethod
    def create(self, load: Load) -> None: ...

    @abstractmethod
    def delete(self, load: Load) -> None: ...

    @abstractmethod
    def batches(self, load: Load) -> Iterator[Sequence[bytes]]:
        """Every value in the topic, read in the fastest way that the library has."""

    def read_bulk(self, load: Load) -> Timing:
        watch = Stopwatch()
        expect("bytes", sum(sum(map(len, batch)) for batch in self.batches(load)), total_bytes(load))
        return watch.stop()

    def verify(self, load: Load) -> None:
        expect("checksum", sum(map(checksum, self.batches(load))), load.checksum())


def total_bytes(load: Load) -> int:
    return load.records * load.record_bytes


def expect(what: str, found: object, written: object) -> None:
    if found != written:
        raise BenchmarkError(f"{what} read back: {found}; written: {written}")


def time_each(append: Callable[[bytes], object], values: Iterable[bytes]) -> Timing:
    watch = Stopwatch()
    for value in values:
        sent_at = perf_counter()
        append(value)
        watch.acknowledged(sent_at)
    return watch.stop()


def time_calls(append: Callable[[int, list[bytes]], object], load: Load) -> Timing:
    watch = Stopwatch()
    for partition, values in load.calls():
        sent_at = perf_counter()
        append(partition, values)
        watch.acknowledged(sent_at)
    return watch.stop()


async def time_tasks(append: Callable[[bytes], Awaitable[object]], load: Load, tasks: int) -> Timing:
    """Each task awaits one append at a time, and all draw on the same values."""
    numbered = enumerate(load.values())
    sample_every = SAMPLE_EVERY if tasks > 1 else 1
    watch = Stopwatch()

    async def work() -> None:
        for number, value in numbered:
            if number % sample_every:
                await append(value)
            else:
                sent_at = perf_counter()
                await append(value)
                watch.acknowledged(sent_at)

    await asyncio.gather(*(work() for _ in range(tasks)))
    return watch.stop()
