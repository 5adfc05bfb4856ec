"""Real Kafka clients behind one face: each writes and reads partition 0 of a topic."""

import asyncio
import time
from contextlib import closing
from typing import NamedTuple

import aiokafka
import confluent_kafka
import kafka

PATIENCE_SECONDS = 30


class Message(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes]]
    timestamp: int


def gather(count, poll):
    items = []
    deadline = time.monotonic() + PATIENCE_SECONDS
    while len(items) < count:
        assert time.monotonic() < deadline, f"only {len(items)} of {count} records came"
        items += poll()
    return items


def move_partitions(log, topic):
    """Give partition 0 a new home, and so a higher leader epoch."""
    log.add_shard()
    log.finalize_shard(log.describe_topic(topic).partitions[0].shard)


class Confluent:
    def __init__(self, address):
        self._settings = {"bootstrap.servers": address, "reconnect.backoff.max.ms": 200}

    def producer(self, **settings):
        return confluent_kafka.Producer(self._settings | {"enable.idempotence": True} | _dotted(settings))

    def consumer(self, **settings):
        usual = {
            "group.id": "g",
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 50,
            "check.crcs": True,
        }
        return closing(confluent_kafka.Consumer(self._settings | usual | _dotted(settings)))

    def write(self, topic, messages, codec):
        producer = self.producer(compression_type=codec or "none", linger_ms=1000)
        producer.list_topics(topic)
        for key, value, headers, timestamp in messages:
            producer.produce(topic, value, key, partition=0, headers=headers, timestamp=timestamp)
        assert producer.flush(PATIENCE_SECONDS) == 0

    def read(self, topic, count):
        with self.consumer() as consumer:
            consumer.assign([confluent_kafka.TopicPartition(topic, 0)])
            return self.take(consumer, count)

    @staticmethod
    def take(consumer, count):
        found = gather(count, lambda: consumer.consume(count, 0.05))
        assert [m.error() for m in found if m.error()] == []
        return [Message(m.key(), m.value(), m.headers() or [], m.timestamp()[1]) for m in found]


class KafkaPython:
    def __init__(self, address):
        self._address = address

    def producer(self, **settings):
        return closing(
            kafka.KafkaProducer(bootstrap_servers=self._address, enable_idempotence=True, **settings)
        )

    def consumer(self, **settings):
        usual = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 50}
        return closing(kafka.KafkaConsumer(bootstrap_servers=self._address, **usual | settings))

    def write(self, topic, messages, codec):
        with self.producer(compression_type=codec, linger_ms=1000, batch_size=1 << 20) as producer:
            for key, value, headers, timestamp in messages:
                producer.send(topic, value, key, headers, partition=0, timestamp_ms=timestamp)
            producer.flush(PATIENCE_SECONDS)

    def read(self, topic, count):
        with self.consumer() as consumer:
            consumer.assign([kafka.TopicPartition(topic, 0)])
            return self.take(consumer, count)

    @staticmethod
    def take(consumer, count):
        found = gather(count, lambda: [r for records in consumer.poll(50).values() for r in records])
        return [Message(r.key, r.value, list(r.headers), r.timestamp) for r in found]


class Aiokafka:
    def __init__(self, address):
        self._address = address

    def write(self, topic, messages, codec):
        async def run():
            async with aiokafka.AIOKafkaProducer(
                bootstrap_servers=self._address,
                enable_idempotence=True,
                compression_type=codec,
                max_batch_size=1 << 20,
            ) as producer:
                sent = [
                    await producer.send(topic, m.value, m.key, 0, m.timestamp, m.headers) for m in messages
                ]
                await asyncio.gather(*sent)

        asyncio.run(run())

    def read(self, topic, count):
        async def run():
            async with aiokafka.AIOKafkaConsumer(
                topic, bootstrap_servers=self._address, auto_offset_reset="earliest", fetch_max_wait_ms=50
            ) as consumer:
                return [await consumer.getone() for _ in range(count)]

        found = asyncio.run(asyncio.wait_for(run(), PATIENCE_SECONDS))
        return [Message(r.key, r.value, list(r.headers), r.timestamp) for r in found]


def _dotted(settings):
    return {name.replace("_", "."): value for name, value in settings.items()}
