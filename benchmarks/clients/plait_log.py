"""Plait's own Python client."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import cycle, pairwise
from time import perf_counter
from typing import Any

import uvloop

import plait
from benchmarks.clients.base import (
    IN_FLIGHT,
    SAMPLE_EVERY,
    Client,
    Stopwatch,
    Timing,
    expect,
    time_calls,
    time_each,
    time_tasks,
    total_bytes,
)
from benchmarks.clients.pulse import Pulse
from benchmarks.errors import BenchmarkError
from benchmarks.load import Load, checksum, payloads


class PlaitClient(Client):
    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._connect = plait.connect  # any lazy import happens here, before a clock starts

    @cached_property
    def _log(self) -> Any:
        return self._connect(self.address)

    def create(self, load: Load) -> None:
        self._log.create_topic(load.topic, partitions=load.partitions)

    def delete(self, load: Load) -> None:
        self._log.delete_topic(load.topic)

    def leaders(self, load: Load) -> set[str]:
        return {partition.server for partition in self._log.describe_topic(load.topic).partitions}

    def first_append(self) -> None:
        self._log.append("first", b"first")

    def batches(self, load: Load) -> Iterator[Sequence[bytes]]:
        return (batch.values for batch in self._log.read_batches(load.topic))

    def verify(self, load: Load) -> None:
        """Also checks the total order, which only Plait promises."""
        total, last = 0, -1
        for batch in self._log.read_batches(load.topic):
            total += checksum(batch.values)
            positions = [last, *batch.positions]
            if any(earlier >= later for earlier, later in pairwise(positions)):
                raise BenchmarkError(f"positions go backwards after {last}")
            last = positions[-1]
        expect("checksum", total, load.checksum())

    def write_bulk(self, load: Load) -> Timing:
        log = self._log
        return time_calls(lambda index, values: log.append_many(load.topic, values, partition=index), load)

    def write_pipelined(self, load: Load) -> Timing:
        send, topic = self._log.send, load.topic
        window: deque[tuple[Any, float]] = deque()
        watch = Stopwatch()

        def await_oldest() -> None:
            future, sent_at = window.popleft()
            future.result()
            if sent_at:
                watch.acknowledged(sent_at)

        for number, value in enumerate(load.values()):
            if number >= IN_FLIGHT:
                await_oldest()
            sent_at = 0.0 if number % SAMPLE_EVERY else perf_counter()
            window.append((send(topic, value), sent_at))
        while window:
            await_oldest()
        return watch.stop()

    def write_from_tasks(self, load: Load, tasks: int = IN_FLIGHT) -> Timing:
        async def write() -> Timing:
            async with plait.aconnect(self.address) as log:
                return await time_tasks(partial(log.append, load.topic), load, tasks)

        return uvloop.run(write())

    def write_singly(self, load: Load) -> Timing:
        return time_each(partial(self._log.append, load.topic), load.values())

    def write_singly_async(self, load: Load) -> Timing:
        return self.write_from_tasks(load, tasks=1)

    def start_pulse(self, load: Load) -> None:
        append, values = partial(self._log.append, load.topic), cycle(payloads(load.record_bytes))
        self._pulse = Pulse(lambda index, value: append(value, partition=index), values, load.partitions)

    def stop_pulse(self) -> tuple[int, Timing]:
        return self._pulse.stop()

    def read_records(self, load: Load) -> Timing:
        watch = Stopwatch()
        expect("bytes", sum(len(record.value) for record in self._log.read(load.topic)), total_bytes(load))
        return watch.stop()
