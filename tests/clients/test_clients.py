"""Real Kafka clients against a real server."""

import json
import subprocess
from datetime import timedelta

import kafka
import kafka.codec
import pytest
from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from plait.wire.batch import CODEC_MASK, HEADER_BYTES, read_header
from plait.wire.topics import Retention
from tests.clients.drivers import (
    PATIENCE_SECONDS,
    Aiokafka,
    Confluent,
    KafkaPython,
    Message,
    move_partitions,
)
from tests.servers import require_program

CODECS = [None, "gzip", "snappy", "lz4", "zstd"]  # in the order of their numbers
MESSAGES = [
    Message(b"key", b"value" * 20_000, [("h", b"1"), ("h", b"2"), ("é", b"")], 1_700_000_000_000),
    Message(None, b"no key", [], 1_600_000_000_000),
    Message(b"no value", None, [], 1_800_000_000_000),
    Message(b"\x00\xff", bytes(range(256)), [], 1),
]


def stored(log, topic):
    return [Message(r.key, r.value, list(r.header_pairs), r.timestamp) for r in log.read(topic)]


def numbers(start, stop):
    return [b"%d" % number for number in range(start, stop)]


def values(messages):
    return [message.value for message in messages]


def can_use(driver, codec):
    """kafka-python needs a further package for most codecs."""
    return driver is not KafkaPython or codec is None or getattr(kafka.codec, f"has_{codec}")()


@pytest.mark.parametrize("writer", [Confluent, KafkaPython, Aiokafka])
def test_what_a_client_writes_with_each_codec_all_others_read(server, log, raw, writer):
    codecs = [codec for codec in CODECS if can_use(writer, codec)]
    for number, codec in enumerate(codecs):
        writer(server.address).write("new", MESSAGES, codec)
        data = raw.fetch("new", number * len(MESSAGES)).records
        assert CODECS[read_header(data).attributes & CODEC_MASK] == codec
        if codec == "snappy":  # both of its framings are covered
            assert data[HEADER_BYTES:].startswith(b"\x82SNAPPY") == (writer is not Confluent)
    expected = MESSAGES * len(codecs)
    assert stored(log, "new") == expected
    for reader in Confluent, KafkaPython, Aiokafka:
        if all(can_use(reader, codec) for codec in codecs):
            assert reader(server.address).read("new", len(expected)) == expected


def test_what_plait_writes_every_client_reads(server, log):
    for key, value, headers, timestamp in MESSAGES:
        log.send("t", value, key=key, headers=headers, timestamp=timestamp)
    log.flush()
    for reader in Confluent, KafkaPython, Aiokafka:
        assert reader(server.address).read("t", len(MESSAGES)) == MESSAGES


def test_kcat_lists_writes_with_each_codec_and_reads(server, log, raw):
    def kcat(*arguments, text=b""):
        command = [require_program("kcat"), "-b", server.address, *arguments]
        return subprocess.run(command, input=text, capture_output=True, check=True, timeout=30).stdout

    value = "v" * 1000
    for number, codec in enumerate(CODECS):
        kcat("-P", "-t", "t", "-K:", "-H", "h=1", "-z", codec or "none", text=f"k:{value}\n".encode())
        assert read_header(raw.fetch("t", number).records).attributes & CODEC_MASK == number
    assert [m[:3] for m in stored(log, "t")] == [(b"k", value.encode(), [("h", b"1")])] * len(CODECS)
    log.append("t", None, key=b"plait")
    lines = kcat("-C", "-t", "t", "-e", "-Z", "-f", "%k %s %h\n", "-X", "fetch.wait.max.ms=10")
    assert lines.decode().splitlines() == [f"k {value} h=1"] * len(CODECS) + ["plait NULL "]
    assert [topic["topic"] for topic in json.loads(kcat("-L", "-J"))["topics"]] == ["t"]


def crash(server, log):
    server.kill()
    server.start()


def move(server, log):
    move_partitions(log, "t")


def assert_each_once_in_order(log, count, partitions):
    records = list(log.read("t"))
    for index in range(partitions):
        assert [r.value for r in records if r.partition == index] == numbers(0, count)[index::partitions]


@pytest.mark.parametrize("disturb", [crash, move])
def test_confluents_idempotent_producer_loses_and_doubles_nothing(server, log, disturb):
    log.create_topic("t", 3)
    producer = Confluent(server.address).producer(batch_num_messages=20, linger_ms=0)
    reports = []
    for start in range(0, 30_000, 10_000):
        for number in range(start, start + 10_000):
            producer.produce(
                "t",
                b"%d" % number,
                partition=number % 3,
                on_delivery=lambda error, m: reports.append((error, m)),
            )
        while len(reports) <= start:  # some of these are stored, and the rest are on their way
            producer.poll(0.001)
        disturb(server, log)
    assert producer.flush(PATIENCE_SECONDS) == 0
    assert [(error, m.offset()) for error, m in reports] == [(None, int(m.value()) // 3) for _, m in reports]
    assert_each_once_in_order(log, 30_000, 3)


@pytest.mark.parametrize("disturb", [crash, move])
def test_kafka_pythons_idempotent_producer_loses_and_doubles_nothing(server, log, disturb):
    log.create_topic("t", 3)
    sent = []
    with KafkaPython(server.address).producer(batch_size=200) as producer:
        for number in range(3000):
            sent.append(producer.send("t", b"%d" % number, partition=number % 3))
            if number in (1000, 2000):
                sent[number - 900].get(PATIENCE_SECONDS)
                disturb(server, log)
        assert [future.get(PATIENCE_SECONDS).offset for future in sent] == [n // 3 for n in range(3000)]
    assert_each_once_in_order(log, 3000, 3)


@pytest.mark.parametrize("driver", [Confluent, KafkaPython])
def test_a_consumer_follows_moves_and_a_restart_without_a_reset(server, log, driver):
    log.create_topic("t")
    with driver(server.address).consumer(
        auto_offset_reset="error" if driver is Confluent else "none"
    ) as consumer:
        if driver is Confluent:
            consumer.assign([TopicPartition("t", 0, 0)])
        else:
            consumer.assign([kafka.TopicPartition("t", 0)])
            consumer.seek(kafka.TopicPartition("t", 0), 0)
        for step, disturb in enumerate([move, crash, move, None]):
            log.append_many("t", written := numbers(step * 10, step * 10 + 10))
            assert values(driver.take(consumer, 10)) == written
            if disturb:
                disturb(server, log)


@pytest.mark.parametrize("driver", [Confluent, KafkaPython, Aiokafka])
def test_a_consumer_begins_where_a_trim_ended_even_within_a_batch(server, log, driver):
    positions = log.append_many("t", numbers(0, 10))
    log.trim("t", before=positions[4])
    assert values(driver(server.address).read("t", 6)) == numbers(4, 10)


def test_a_consumer_whose_offset_was_trimmed_is_told(server, log):
    log.trim("t", before=log.append_many("t", numbers(0, 10))[4])
    with Confluent(server.address).consumer(auto_offset_reset="error") as consumer:
        consumer.assign([TopicPartition("t", 0, 2)])
        assert "out of range" in consumer.poll(PATIENCE_SECONDS).error().str()


def test_a_consumer_of_many_partitions_gets_them_all(server, log):
    log.create_topic("t", 200)
    log.append_many("t", numbers(0, 5000), keys=numbers(0, 5000))
    with Confluent(server.address).consumer() as consumer:
        consumer.assign([TopicPartition("t", index, 0) for index in range(200)])
        assert sorted(values(Confluent.take(consumer, 5000))) == sorted(numbers(0, 5000))


def test_confluents_admin_client(server, log):
    admin = AdminClient({"bootstrap.servers": server.address})
    admin.create_topics([NewTopic("t", 3, config={"retention.ms": "86400000"})])["t"].result()
    log.create_topic("t", 3, retention=timedelta(days=1))  # raises unless it is set up just so
    assert len(admin.list_topics(timeout=PATIENCE_SECONDS).topics["t"].partitions) == 3
    with pytest.raises(KafkaException, match="replication factor of this log is 1"):
        admin.create_topics([NewTopic("u", 1, 3)])["u"].result()

    for timestamp in 10, 30, 20:
        log.append("t", b"", partition=0, timestamp=timestamp)
    for spec, offset in [
        (OffsetSpec.earliest(), 0),
        (OffsetSpec.latest(), 3),
        (OffsetSpec.max_timestamp(), 1),
        (OffsetSpec.for_timestamp(11), 1),
    ]:
        [result] = admin.list_offsets({TopicPartition("t", 0): spec}).values()
        assert result.result().offset == offset

    admin.delete_topics(["t"])["t"].result()
    assert log.topics() == []


def test_kafka_pythons_admin_client(server, log):
    admin = kafka.KafkaAdminClient(bootstrap_servers=server.address)
    admin.create_topics({"t": {"num_partitions": 2, "configs": {"retention.bytes": "1000"}}})
    assert admin.list_topics() == ["t"]
    assert log.describe_topic("t").retention == Retention(None, 1000)
    admin.delete_topics(["t"])
    assert log.topics() == []
    admin.close()
