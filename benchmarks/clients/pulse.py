"""Keeps one append in flight on every partition, so that the longest append is the longest pause."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from benchmarks.clients.base import Stopwatch, Timing


class Pulse:
    def __init__(
        self, append: Callable[[int, bytes], object], values: Iterator[bytes], partitions: int
    ) -> None:
        self._append = append
        self._values = values
        for partition in range(partitions):  # connects, off the clock
            append(partition, next(values))
        self._watch = Stopwatch()
        self._stopping = False
        self._pool = ThreadPoolExecutor(partitions)
        self._writers = [self._pool.submit(self._write, partition) for partition in range(partitions)]

    def stop(self) -> tuple[int, Timing]:
        """Waits out any pause. Returns how many records were timed, or raises why one was not."""
        self._stopping = True
        with self._pool:
            return sum(writer.result() for writer in self._writers), self._watch.stop()

    def _write(self, partition: int) -> int:
        written = 0
        while not self._stopping:
            sent_at = perf_counter()
            self._append(partition, next(self._values))
            self._watch.acknowledged(sent_at)
            written += 1
        return written
