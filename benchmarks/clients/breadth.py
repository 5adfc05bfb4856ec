"""The features that no other row covers. Each workload takes a size, and gives its items a second."""

import asyncio
import json
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from itertools import cycle, islice
from time import perf_counter

import confluent_kafka
import uvloop

import plait
from benchmarks.clients.base import expect
from benchmarks.clients.confluent import TIMEOUT_SECONDS
from benchmarks.load import payloads

TOPIC = "topic"
PARTITIONS = 64
MIB = 1 << 20
FEW = 200  # appends or calls, where the size is that of something else
WORKERS = 16


def _events(count: int) -> Iterator[tuple[bytes, bytes]]:
    """Keys, and JSON values of uneven size. A tenth of the keys are distinct."""
    for number in range(count):
        user = f"user-{number * 7919 % (count // 10)}"
        event = {"ts": number, "user": user, "amount": number % 997, "note": "x" * (number % 61)}
        yield user.encode(), json.dumps(event).encode()


def _rate(items: int, work: Callable[[], object]) -> float:
    began = perf_counter()
    work()
    return items / (perf_counter() - began)


def _count(items: Iterable[object]) -> int:
    return sum(1 for _ in items)


class Breadth:
    """It has an empty server to itself, for one workload."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._log = plait.connect(address)

    # Keys, compression and large records

    def keyed_append_many(self, size: int) -> float:
        self._log.create_topic(TOPIC, PARTITIONS)
        keys, values = zip(*_events(size), strict=True)
        return self._stored(size, _rate(size, lambda: self._log.append_many(TOPIC, values, keys)))

    def keyed_send_async(self, size: int) -> float:
        self._log.create_topic(TOPIC, PARTITIONS)
        events = list(_events(size))

        async def write() -> None:
            async with plait.aconnect(self._address) as log:
                for key, value in events:
                    await log.send(TOPIC, value, key=key)

        return self._stored(size, _rate(size, lambda: uvloop.run(write())))

    def compressed_produce(self, size: int) -> float:
        self._log.create_topic(TOPIC, PARTITIONS)
        events = list(_events(size))
        settings = {"compression.type": "zstd", "linger.ms": 50, "queue.buffering.max.messages": size}
        producer = confluent_kafka.Producer({"bootstrap.servers": self._address, **settings})
        producer.list_topics(TOPIC, TIMEOUT_SECONDS)

        def write() -> None:
            for key, value in events:
                producer.produce(TOPIC, value, key)
            producer.flush(TIMEOUT_SECONDS)

        return self._stored(size, _rate(size, write))

    def compressed_read(self, size: int) -> float:
        self.compressed_produce(size)
        return _rate(size, lambda: expect("records", _count(self._log.read(TOPIC)), size))

    def large_append(self, size: int) -> float:
        values = islice(cycle(payloads(MIB)), size)
        return self._stored(size, _rate(size, lambda: [self._log.append(TOPIC, value) for value in values]))

    def large_consume(self, size: int) -> float:
        self.large_append(size)
        settings = {"bootstrap.servers": self._address, "group.id": "unused", "fetch.queue.backoff.ms": 1}
        with closing(confluent_kafka.Consumer(settings)) as consumer:
            consumer.assign([confluent_kafka.TopicPartition(TOPIC, 0, 0)])
            lengths = (len(consumer.poll(TIMEOUT_SECONDS) or ()) for _ in range(size))
            return _rate(size, lambda: expect("bytes", sum(lengths), size * MIB))

    # Many topics and subscribers

    def create_topics(self, size: int) -> float:
        def create() -> None:
            for number in range(size):
                self._log.send(f"{TOPIC}-{number}", b"first")
            self._log.flush()

        return self._stored(size, _rate(size, create))

    def append_among_topics(self, size: int) -> float:
        self.create_topics(size)
        topics = [f"{TOPIC}-{number % size}" for number in range(10 * FEW)]
        return _rate(len(topics), lambda: [self._log.append(topic, b"x") for topic in topics])

    def list_topics(self, size: int) -> float:
        self.create_topics(size)
        return _rate(size, lambda: expect("topics", len(self._log.topics()), size))

    def list_topics_kafka(self, size: int) -> float:
        self.create_topics(size)
        client = confluent_kafka.Producer({"bootstrap.servers": self._address})
        client.list_topics(f"{TOPIC}-0", TIMEOUT_SECONDS)
        return _rate(size, lambda: expect("topics", len(client.list_topics().topics.keys()) >= size, True))

    def subscribers(self, size: int) -> float:
        async def follow(log: plait.AsyncLog) -> None:
            reader = log.subscribe(TOPIC)
            expect("the last value", [(await anext(reader)).value for _ in range(FEW)][-1], b"%d" % FEW)

        async def deliver() -> None:
            async with AsyncExitStack() as stack:
                logs = [await stack.enter_async_context(plait.aconnect(self._address)) for _ in range(size)]
                following = asyncio.gather(*map(follow, logs))
                for number in range(1, FEW + 1):
                    await logs[0].append(TOPIC, b"%d" % number)
                await following

        return _rate(size * FEW, lambda: uvloop.run(deliver()))

    # Old data beside new

    def read_during_writes(self, size: int) -> float:
        self._log.append_many("old", islice(cycle(payloads(1000)), size))
        with self._writing():
            return _rate(size, lambda: expect("records", sum(map(len, self._log.read_batches("old"))), size))

    def write_during_compaction(self, size: int) -> float:
        self._log.create_topic("table", compact=plait.Compaction(max_lag_ms=1))
        keys, values = zip(*_events(size), strict=True)
        self._log.append_many("table", values, keys)
        appended, began = 0, perf_counter()
        while not next(self._log.read("table")).offset:
            expect("compaction in time", perf_counter() - began < TIMEOUT_SECONDS, True)
            appended += _count(self._log.append(TOPIC, b"x") for _ in range(FEW))
        return appended / (perf_counter() - began)

    # Objects and jobs

    def queue(self, size: int) -> float:
        async def work() -> None:
            async with plait.aconnect(self._address) as log:
                queue, numbers, taken = log.queue("queue"), iter(range(size)), []

                async def take() -> None:
                    for _ in numbers:
                        async with queue.take() as item:
                            taken.append(item)

                for first in range(0, size, FEW):
                    await queue.put_many(range(first, first + FEW))
                await asyncio.gather(*(take() for _ in range(WORKERS)))
                expect("items", sorted(taken), list(range(size)))

        return _rate(size, lambda: uvloop.run(work()))

    def list_map(self, size: int) -> float:
        table = self._log.map("map")
        for first in range(0, size, 10 * FEW):
            table.put_many({f"key-{number}": number for number in range(first, first + 10 * FEW)})
        return _rate(size, lambda: expect("entries", _count(table.items()), size))

    def join(self, size: int) -> float:
        import polars as pl

        from plait.streams import Job

        job, schema = Job("join"), {"ts": pl.Int64, "user": pl.String}
        keys, values = zip(*_events(size // 2), strict=True)
        for topic in ("left", "right"):
            self._log.append_many(topic, values, keys)
        left, right = (
            job.source(name, schema=schema, time="ts").key_by("user") for name in ("left", "right")
        )
        left.join(right, within="1ms").sink("pairs")
        rate = _rate(size, lambda: job.run(self._address, until_end=True))
        expect("pairs", sum(map(len, self._log.read_batches("pairs"))), size // 2)
        return rate

    # The command line, with its start

    def command_append(self, size: int) -> float:
        with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
            file.writelines(value + b"\n" for _, value in _events(size))
            file.flush()
            return self._stored(
                size, _rate(size, lambda: self._run("append", TOPIC, file.name, "--key", "user"))
            )

    def command_read(self, size: int) -> float:
        self.keyed_append_many(size)
        return _rate(size, lambda: expect("lines", self._run("read", TOPIC), size))

    def command_starts(self, command: str) -> float:
        self._log.append(TOPIC, b"x")
        return _rate(1, lambda: self._run(*command.split()))

    def _run(self, *arguments: str) -> int:
        """Gives the number of lines that it printed."""
        command, server = [sys.executable, "-m", "plait", *arguments], {"PLAIT_SERVER": self._address}
        with tempfile.TemporaryFile() as output:
            subprocess.run(command, env=server, stdin=subprocess.DEVNULL, stdout=output, check=True)
            output.seek(0)
            return _count(output)

    def _stored(self, size: int, rate: float) -> float:
        expect("records", sum(map(len, self._log.read_batches())), size)
        return rate

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Another client appends 100 KB at a time, without a break."""
        done, some = threading.Event(), payloads(1000)[:100]

        def write() -> None:
            with plait.connect(self._address) as log:
                deque((log.append_many(TOPIC, some) for _ in iter(done.is_set, True)), maxlen=0)

        (writer := threading.Thread(target=write)).start()
        try:
            yield
        finally:
            done.set()
            writer.join()
