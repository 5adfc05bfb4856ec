"""Four kinds of client write and follow one topic while a test changes the cluster under them."""

import asyncio
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import confluent_kafka
import kafka

import plait
from tests.clients.drivers import PATIENCE_SECONDS, Confluent, KafkaPython
from tests.servers import wait_until

TOPIC = "traffic"
PARTITIONS = 6
ROUND = 3 * PARTITIONS  # records that a writer has in flight
REST_SECONDS = 0.01


class Seen(NamedTuple):
    partition: int
    offset: int
    value: bytes


class Traffic:
    """Each client is given just one of the addresses. Any error that reaches one fails the test."""

    def __init__(self, addresses):
        self._addresses = addresses
        writers = [self._write_blocking, self._write_asyncio, self._write_confluent, self._write_kafka_python]
        readers = [self._read_blocking, self._read_asyncio, self._read_confluent, self._read_kafka_python]
        self._acknowledged = {writer: [] for writer in writers}
        self._followed = {reader: [] for reader in readers}
        self._stop_writing, self._stop_reading = threading.Event(), threading.Event()
        self._pool = ThreadPoolExecutor(len(writers) + len(readers))
        self._jobs = {}

    def __enter__(self):
        self._log = plait.connect(self._addresses[0])
        self._log.create_topic(TOPIC, PARTITIONS)
        for n, (work, seen) in enumerate((self._acknowledged | self._followed).items()):
            self._jobs[work] = self._pool.submit(work, self._addresses[n % len(self._addresses)], seen)
        return self

    def __exit__(self, *_):
        self._stop_writing.set()
        self._stop_reading.set()
        self._log.close()
        self._pool.shutdown()

    def advance(self):
        """Wait until every writer has done a whole new round, and every reader has seen as much."""
        goals = [(done, len(done) + 2 * ROUND) for done in self._acknowledged.values()]
        self._wait(lambda: all(len(done) >= goal for done, goal in goals))
        self._wait_for_readers()

    def finish(self):
        """Check the whole history, and return it by partition."""
        self._stop_writing.set()
        for writer in self._acknowledged:
            self._jobs[writer].result()
        self._wait_for_readers()
        stored = [Seen(r.partition, r.offset, r.value) for r in self._log.read(TOPIC)]
        acknowledged = [seen for done in self._acknowledged.values() for seen in done]
        assert sorted(stored) == sorted(acknowledged), "records were lost, doubled or moved"
        partitions = by_partition(stored)
        for records in partitions.values():
            assert [record.offset for record in records] == list(range(len(records)))
        for done in self._acknowledged.values():
            assert all(records == sorted(records) for records in by_partition(done).values()), "reordered"
        assert self._followed[self._read_blocking] == self._followed[self._read_asyncio] == stored
        assert all(by_partition(followed) == partitions for followed in self._followed.values())
        return partitions

    def _wait_for_readers(self):
        total = sum(map(len, self._acknowledged.values()))
        self._wait(lambda: all(len(followed) >= total for followed in self._followed.values()))

    def _wait(self, condition):
        def holds():
            for job in self._jobs.values():
                if job.done():
                    job.result()
            return condition()

        try:
            wait_until(holds)
        except AssertionError as error:
            counts = {
                work.__name__: len(seen) for work, seen in (self._acknowledged | self._followed).items()
            }
            error.add_note(str(counts))
            raise

    def _rounds(self, name):
        for first in count(step=ROUND):
            if self._stop_writing.wait(REST_SECONDS):
                return
            yield [(n % PARTITIONS, f"{name} {n}".encode()) for n in range(first, first + ROUND)]

    def _write_blocking(self, address, done):
        with plait.connect(address) as log:
            for records in self._rounds("blocking"):
                sent = [(log.send(TOPIC, value, partition=index), value) for index, value in records]
                done += [Seen(d.result().partition, d.result().offset, value) for d, value in sent]

    def _write_asyncio(self, address, done):
        async def append(log, index, value):
            return Seen(index, (await log.append(TOPIC, value, partition=index)).offset, value)

        async def write():
            async with plait.aconnect(address) as log:
                for records in self._rounds("asyncio"):
                    done.extend(await asyncio.gather(*(append(log, *record) for record in records)))

        asyncio.run(write())

    def _write_confluent(self, address, done):
        producer = Confluent(address).producer(linger_ms=1)
        for records in self._rounds("confluent"):
            reports = []
            for index, value in records:
                producer.produce(
                    TOPIC, value, partition=index, on_delivery=lambda _, m, r=reports: r.append(m)
                )
            assert producer.flush(PATIENCE_SECONDS) == 0
            assert [m.error() for m in reports if m.error()] == []
            reports.sort(key=lambda m: int(m.value().split()[1]))
            done += [Seen(m.partition(), m.offset(), m.value()) for m in reports]

    def _write_kafka_python(self, address, done):
        with KafkaPython(address).producer(reconnect_backoff_max_ms=200) as producer:
            for records in self._rounds("kafka-python"):
                sent = [
                    (producer.send(TOPIC, value, partition=index), index, value) for index, value in records
                ]
                done += [Seen(index, f.get(PATIENCE_SECONDS).offset, value) for f, index, value in sent]

    def _read_blocking(self, address, followed):
        for record in self._log.subscribe(TOPIC):
            followed.append(Seen(record.partition, record.offset, record.value))

    def _read_asyncio(self, address, followed):
        async def follow(log):
            async for record in log.subscribe(TOPIC):
                followed.append(Seen(record.partition, record.offset, record.value))

        async def read():
            async with plait.aconnect(address) as log, asyncio.TaskGroup() as tasks:
                following = tasks.create_task(follow(log))
                while not self._stop_reading.is_set():
                    await asyncio.sleep(0.05)
                following.cancel()

        asyncio.run(read())

    def _read_confluent(self, address, followed):
        settings = {"auto_offset_reset": "error", "enable_auto_commit": False}
        with Confluent(address).consumer(fetch_error_backoff_ms=50, **settings) as consumer:
            consumer.assign([confluent_kafka.TopicPartition(TOPIC, index, 0) for index in range(PARTITIONS)])
            while not self._stop_reading.is_set():
                for message in consumer.consume(1000, 0.05):
                    assert not message.error(), message.error()
                    followed.append(Seen(message.partition(), message.offset(), message.value()))

    def _read_kafka_python(self, address, followed):
        with KafkaPython(address).consumer(
            auto_offset_reset="none", reconnect_backoff_max_ms=200
        ) as consumer:
            partitions = [kafka.TopicPartition(TOPIC, index) for index in range(PARTITIONS)]
            consumer.assign(partitions)
            for partition in partitions:
                consumer.seek(partition, 0)
            while not self._stop_reading.is_set():
                for records in consumer.poll(50).values():
                    followed += [Seen(r.partition, r.offset, r.value) for r in records]


def by_partition(records):
    partitions = defaultdict(list)
    for record in records:
        partitions[record.partition].append(record)
    return partitions
