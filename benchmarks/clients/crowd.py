"""Many Kafka producers, each with a connection and a topic of its own. aiokafka needs no thread for one."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from time import perf_counter

import psutil
import uvloop
from aiokafka import AIOKafkaProducer
from confluent_kafka.admin import NewTopic

from benchmarks.clients.base import Stopwatch, Timing, expect
from benchmarks.clients.confluent import ConfluentClient
from benchmarks.load import Load

PARTITIONS_PER_TOPIC = 10
TOPICS_PER_CALL = 100
TIMEOUT_SECONDS = 600  # Kafka makes a folder and several files for each partition, which can take minutes


def _topics(load: Load) -> list[str]:
    return [f"{load.topic}-{number}" for number in range(load.partitions // PARTITIONS_PER_TOPIC)]


class Crowd(ConfluentClient):
    def create_all(self, load: Load) -> Timing:
        topics, watch = _topics(load), Stopwatch()
        for first in range(0, len(topics), TOPICS_PER_CALL):
            some = [
                NewTopic(name, PARTITIONS_PER_TOPIC, 1) for name in topics[first : first + TOPICS_PER_CALL]
            ]
            for created in self._admin.create_topics(some, request_timeout=TIMEOUT_SECONDS).values():
                created.result()
        self.wait_until_served(
            replace(load, topic=topics[-1], partitions=PARTITIONS_PER_TOPIC), TIMEOUT_SECONDS
        )
        return watch.stop()

    def write_together(self, load: Load) -> Timing:
        return uvloop.run(self._write_together(load))

    def _places(self, load: Load) -> list[tuple[str, int]]:
        return [(topic, number) for topic in _topics(load) for number in range(PARTITIONS_PER_TOPIC)]

    async def _write_together(self, load: Load) -> Timing:
        """In rounds, each with a record for every partition."""
        topics, values = _topics(load), load.values()

        async def write(producer: AIOKafkaProducer, topic: str) -> None:
            for _ in range(load.records // load.partitions):
                sent_at = perf_counter()
                sends = [
                    await producer.send(topic, next(values), partition=n) for n in range(PARTITIONS_PER_TOPIC)
                ]
                await asyncio.gather(*sends)
                watch.acknowledged(sent_at)

        async with AsyncExitStack() as stack:
            producers = []
            for topic in topics:
                producer = AIOKafkaProducer(bootstrap_servers=self.address, enable_idempotence=True)
                producers.append(await stack.enter_async_context(producer))
                await producer.partitions_for(topic)
            watch = Stopwatch()
            await asyncio.gather(*map(write, producers, topics))
            timing = watch.stop()
            expect("enough connections", len(psutil.Process().net_connections()) >= len(topics), True)
        return timing
