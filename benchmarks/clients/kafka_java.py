"""Kafka's Java client, driven by Kafka's own ProducerPerformance tool.

The JVM lives in this process and outlasts the runs, so its compiler warms up once and not before each.
No Python code runs for each record, except in a pulse.
"""

import re
import tempfile
from dataclasses import replace
from functools import cache
from itertools import cycle
from typing import Any

import jpype

from benchmarks import kafka_jars
from benchmarks.clients.base import Stopwatch, Timing, expect
from benchmarks.clients.confluent import TIMEOUT_SECONDS, ConfluentClient
from benchmarks.clients.pulse import Pulse
from benchmarks.errors import BenchmarkError
from benchmarks.load import Load, payloads

# A roomy young generation, or else collecting the records that wait in the producer would be its main work.
_JVM_OPTIONS = ("-Xms3g", "-Xmx3g", "-Xmn2g", "-XX:+UseParallelGC", "-XX:+AlwaysPreTouch")
PRODUCER = {
    "acks": "all",
    "compression.type": "none",
    "send.buffer.bytes": -1,
    "delivery.timeout.ms": 30_000,
    "request.timeout.ms": 20_000,
}
# The client looks for a new leader at once and often, so that a pause is the servers' and not its own.
EAGER = {
    "key.serializer": "org.apache.kafka.common.serialization.ByteArraySerializer",
    "value.serializer": "org.apache.kafka.common.serialization.ByteArraySerializer",
    "linger.ms": 0,
    "retry.backoff.max.ms": 20,
    "reconnect.backoff.ms": 5,
    "reconnect.backoff.max.ms": 20,
    "delivery.timeout.ms": 60_000,
}
CONSUMER = {
    "key.deserializer": "org.apache.kafka.common.serialization.ByteArrayDeserializer",
    "value.deserializer": "org.apache.kafka.common.serialization.ByteArrayDeserializer",
    "check.crcs": "true",
    "fetch.max.wait.ms": 10,
    "max.poll.records": 20_000,
    "receive.buffer.bytes": -1,
}
_SUMMARY = re.compile(r"(\d+) records sent, ([\d.]+) records/sec.* (\d+) ms 50th.* (\d+) ms 99th")
# The tool takes its payloads as lines of UTF-8, which leaves seven random bits in a byte.
_TO_TEXT = bytes(byte & 0x7F for byte in range(256)).replace(b"\n", b" ")


class JavaClient(ConfluentClient):
    """Inherits only the making and deleting of topics, which is never timed."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        options = (*_JVM_OPTIONS, "-Duser.language=en", "-Duser.country=US")  # the summary is parsed
        jpype.startJVM(*options, classpath=kafka_jars.classpath(), interrupt=False)

    def create(self, load: Load) -> None:
        """Kafka's followers begin late on a new partition. A first record waits for them, off the clock."""
        super().create(load)
        if _primers(load):
            super().write_bulk(replace(load, records=load.partitions, records_per_call=1, settings={}))

    def write_bulk(self, load: Load) -> Timing:
        settings = self._java_settings(PRODUCER | dict(load.settings))
        with tempfile.NamedTemporaryFile() as payload_file, tempfile.NamedTemporaryFile("w") as config:
            config.writelines(f"{key}={value}\n" for key, value in settings.items())
            config.flush()
            payload_file.write(b"\n".join(_text_payloads(load.record_bytes)))
            payload_file.flush()
            output = _run_tool(
                "org.apache.kafka.tools.ProducerPerformance",
                *("--topic", load.topic, "--num-records", str(load.records), "--throughput", "-1"),
                *("--payload-file", payload_file.name, "--command-config", config.name),
            )
        if not (summary := _SUMMARY.search(output)) or int(summary[1]) != load.records:
            raise BenchmarkError(f"ProducerPerformance did not send every record:\n{output[-2000:]}")
        return Timing(load.records / float(summary[2]), float(summary[3]), float(summary[4]))

    def start_pulse(self, load: Load) -> None:
        settings = jpype.java.util.HashMap(self._java_settings(PRODUCER | EAGER))
        self._sender = jpype.JClass("org.apache.kafka.clients.producer.KafkaProducer")(settings)
        record = jpype.JClass("org.apache.kafka.clients.producer.ProducerRecord")
        java_bytes = jpype.JArray(jpype.JByte)

        def append(partition: int, value: bytes) -> None:
            self._sender.send(record(load.topic, jpype.JInt(partition), None, java_bytes(value))).get()

        self._pulse = Pulse(append, cycle(_text_payloads(load.record_bytes)), load.partitions)

    def stop_pulse(self) -> tuple[int, Timing]:
        del self._admin  # it may take a killed broker for the controller, and wait for it
        with self._sender:
            return self._pulse.stop()

    def read_bulk(self, load: Load) -> Timing:
        return self._consume(load, sample_values=False)

    def verify(self, load: Load) -> None:
        """The tool picks payloads at random, so this checks the count, every batch's CRC and a sample."""
        self._consume(load, sample_values=True)

    def _consume(self, load: Load, *, sample_values: bool) -> Timing:
        topic_partition = jpype.JClass("org.apache.kafka.common.TopicPartition")
        partitions = jpype.java.util.ArrayList(
            [topic_partition(load.topic, n) for n in range(load.partitions)]
        )
        settings = jpype.java.util.HashMap(self._java_settings(CONSUMER))
        timeout = jpype.java.time.Duration.ofSeconds(TIMEOUT_SECONDS)
        with jpype.JClass("org.apache.kafka.clients.consumer.KafkaConsumer")(settings) as consumer:
            consumer.assign(partitions)
            stored = sum(consumer.endOffsets(partitions).values())
            expect("records", stored - _primers(load) * load.partitions, load.records)
            for partition in partitions:
                consumer.seek(partition, _primers(load))
            watch = Stopwatch()
            received = 0
            while received < load.records and not (records := consumer.poll(timeout)).isEmpty():
                received += records.count()
                if sample_values:
                    _check_sample(records, load)
            expect("records", received, load.records)
            return watch.stop()

    def _java_settings(self, settings: dict[str, object]) -> dict[str, str]:
        common = {"bootstrap.servers": self.address, "enable.metrics.push": "false", "retry.backoff.ms": 5}
        return {key: str(value) for key, value in (common | settings).items()}


def _primers(load: Load) -> int:
    """How many records `create` puts in each partition."""
    return int(load.copies > 1)


@cache
def _text_payloads(record_bytes: int) -> frozenset[bytes]:
    return frozenset(value.translate(_TO_TEXT) for value in payloads(record_bytes)[:1000])


def _check_sample(records: Any, load: Load) -> None:
    for partition in records.partitions():
        record = records.records(partition).get(0)
        if bytes(record.value()) not in _text_payloads(load.record_bytes):
            raise BenchmarkError(
                f"{partition} has a value at offset {record.offset()} that was never written"
            )


def _run_tool(main_class: str, *arguments: str) -> str:
    output = jpype.java.io.ByteArrayOutputStream()
    jpype.java.lang.System.setOut(jpype.java.io.PrintStream(output, True))
    jpype.JClass(main_class).main(list(arguments))
    return str(output.toString())
