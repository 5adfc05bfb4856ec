"""confluent-kafka, the Python binding of librdkafka."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from time import perf_counter, sleep
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from benchmarks.clients.base import IN_FLIGHT, SAMPLE_EVERY, Client, Stopwatch, Timing
from benchmarks.errors import BenchmarkError
from benchmarks.load import Load

TIMEOUT_SECONDS = 30

_COMMON = {"socket.nagle.disable": True, "retry.backoff.ms": 5, "log_level": 2}
_PRODUCER = {"acks": "all", "compression.type": "none", "queue.buffering.max.messages": 200_000}
_CONSUMER = {
    "group.id": "unused",  # librdkafka insists on one, though assign() joins no group
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "fetch.queue.backoff.ms": 1,  # the default idles for a second whenever the local queue fills
    "fetch.wait.max.ms": 10,
    "queued.min.messages": 10_000,  # a short queue stays in the CPU cache
}


class ConfluentClient(Client):
    @cached_property
    def _admin(self) -> AdminClient:
        return AdminClient(self._settings())

    def create(self, load: Load) -> None:
        self._admin.create_topics([NewTopic(load.topic, load.partitions, load.copies)])[load.topic].result()
        self.wait_until_served(load, TIMEOUT_SECONDS)

    def wait_until_served(self, load: Load, seconds: float) -> None:
        """Kafka answers before it leads the partitions, and a batch refused then can wedge a producer."""
        deadline = perf_counter() + seconds
        while not self._is_served(load):
            if perf_counter() > deadline:
                raise BenchmarkError(f"{load.topic} was created but is not served")
            sleep(0.01)

    def delete(self, load: Load) -> None:
        self._admin.delete_topics([load.topic])[load.topic].result()

    def leaders(self, load: Load) -> set[str]:
        found = self._admin.list_topics(load.topic, TIMEOUT_SECONDS)
        brokers = [found.brokers[p.leader] for p in found.topics[load.topic].partitions.values()]
        return {f"{broker.host}:{broker.port}" for broker in brokers}

    def first_append(self) -> None:
        load = Load(topic="first", settings={"linger.ms": 0})
        self.create(load)
        self.write_pipelined(load)

    def batches(self, load: Load) -> Iterator[Sequence[bytes]]:
        with closing(Consumer(self._settings(**_CONSUMER))) as consumer:
            consumer.assign([TopicPartition(*place, 0) for place in self._places(load)])
            remaining = load.records
            while remaining > 0:
                messages = consumer.consume(min(remaining, 1000), TIMEOUT_SECONDS)
                if not messages:
                    raise BenchmarkError(f"{remaining} records never came")
                remaining -= len(messages)
                yield list(map(Message.value, messages))

    def write_bulk(self, load: Load) -> Timing:
        # A callback for every record would halve the rate; a lost record fails the check afterwards.
        producer = self._producer(load)
        produce, topic = producer.produce, load.topic
        watch = Stopwatch()
        for partition, values in load.calls():
            while len(producer) > 100_000:
                producer.poll(0.001)
            last, sent_at = values.pop(), perf_counter()
            for value in values:
                produce(topic, value, None, partition)
            produce(topic, last, None, partition, lambda *_, sent_at=sent_at: watch.acknowledged(sent_at))
            producer.poll(0)
        _flush(producer)
        return watch.stop()

    def write_pipelined(self, load: Load) -> Timing:
        producer = self._producer(load)
        produce, topic = producer.produce, load.topic
        watch = Stopwatch()
        in_flight = 0

        def delivered(error: KafkaError | None, _: Message, sent_at: float = 0.0) -> None:
            nonlocal in_flight
            in_flight -= 1
            if error:
                raise BenchmarkError(str(error))
            if sent_at:
                watch.acknowledged(sent_at)

        for number, value in enumerate(load.values()):
            while in_flight >= IN_FLIGHT:
                producer.poll(1)
            in_flight += 1
            if number % SAMPLE_EVERY:
                produce(topic, value, None, 0, delivered)
            else:
                produce(topic, value, None, 0, partial(delivered, sent_at=perf_counter()))
        _flush(producer)
        return watch.stop()

    def _places(self, load: Load) -> list[tuple[str, int]]:
        return [(load.topic, number) for number in range(load.partitions)]

    def _is_served(self, load: Load) -> bool:
        topic = self._admin.list_topics(load.topic, TIMEOUT_SECONDS).topics[load.topic]
        if sum(partition.leader >= 0 for partition in topic.partitions.values()) < load.partitions:
            return False
        ends = {TopicPartition(load.topic, n): OffsetSpec.latest() for n in range(load.partitions)}
        return not any(end.exception() for end in self._admin.list_offsets(ends).values())

    def _producer(self, load: Load) -> Producer:
        producer = Producer(self._settings(**_PRODUCER | dict(load.settings)))
        producer.list_topics(load.topic, TIMEOUT_SECONDS)  # connects before the clock starts
        return producer

    def _settings(self, **settings: object) -> dict[str, Any]:
        return {"bootstrap.servers": self.address, **_COMMON, **settings}


def _flush(producer: Producer) -> None:
    if unacknowledged := producer.flush(TIMEOUT_SECONDS):
        raise BenchmarkError(f"{unacknowledged} records were never acknowledged")
