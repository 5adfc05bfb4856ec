"""Groups and transactions through Kafka's Java client."""

import uuid
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import jpype

from benchmarks.clients.base import Stopwatch, Timing, expect
from benchmarks.clients.confluent import TIMEOUT_SECONDS
from benchmarks.clients.kafka_java import CONSUMER, EAGER, PRODUCER, JavaClient
from benchmarks.clients.transacting import producers, time_producers
from benchmarks.load import Load, checksum

# A commit flushes, so lingering costs nothing, and puts all of a transaction's records in one request.
_TRANSACTIONAL = {"linger.ms": 100, "retry.backoff.ms": 1}


class JavaGroups(JavaClient):
    def read_in_group(self, load: Load) -> Timing:
        """As a new group's only member, which commits after every poll. Joining is off the clock."""
        settings = CONSUMER | {
            "group.id": uuid.uuid4().hex,
            "auto.offset.reset": "earliest",
            "enable.auto.commit": "false",
        }
        duration = jpype.java.time.Duration
        with jpype.JClass("org.apache.kafka.clients.consumer.KafkaConsumer")(self._map(settings)) as consumer:
            consumer.subscribe(jpype.java.util.ArrayList([load.topic]))
            received, deadline = 0, perf_counter() + TIMEOUT_SECONDS
            while consumer.assignment().isEmpty() and perf_counter() < deadline:
                watch = Stopwatch()
                received = consumer.poll(duration.ofMillis(1)).count()
            timeout = duration.ofSeconds(TIMEOUT_SECONDS)
            while received < load.records and not (records := consumer.poll(timeout)).isEmpty():
                received += records.count()
                consumer.commitAsync()
            consumer.commitSync()
            timing = watch.stop()
            offsets = consumer.committed(consumer.assignment()).values()
            expect("records", received, load.records)
            expect("committed offsets", sum(each.offset() for each in offsets if each), load.records)
        return timing

    def transact(self, load: Load) -> Timing:
        record = jpype.JClass("org.apache.kafka.clients.producer.ProducerRecord")
        partitions = list(map(jpype.JClass("java.lang.Integer"), range(load.partitions)))
        java_bytes, topic = jpype.JArray(jpype.JByte), jpype.JString(load.topic)

        def commit(producer: Any, value: bytes) -> None:
            producer.beginTransaction()
            data = java_bytes(value)
            for partition in partitions:
                producer.send(record(topic, partition, None, data))
            producer.commitTransaction()

        with ExitStack() as stack:
            commits = []
            for number in range(producers(load)):
                settings = PRODUCER | EAGER | _TRANSACTIONAL | {"transactional.id": f"producer-{number}"}
                producer = jpype.JClass("org.apache.kafka.clients.producer.KafkaProducer")(
                    self._map(settings)
                )
                stack.enter_context(producer).initTransactions()
                producer.partitionsFor(load.topic)
                commits.append(partial(commit, producer))
            return time_producers(commits, load)

    def verify(self, load: Load) -> None:
        if "producers" not in load.settings:
            super().verify(load)
            return
        batches = self.batches(replace(load, records=load.records * load.partitions))  # only committed ones
        expect("checksum", sum(map(checksum, batches)), load.partitions * load.checksum())

    def _map(self, settings: dict[str, object]) -> Any:
        return jpype.java.util.HashMap(self._java_settings(settings))
