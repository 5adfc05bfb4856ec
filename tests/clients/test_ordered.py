"""The total order, as Kafka's consumers see it."""

import random

import pytest
from confluent_kafka import TopicPartition

from plait.wire.kafka.codes import Code
from tests.clients.drivers import Aiokafka, Confluent, KafkaPython, Message, gather
from tests.clients.raw import batch, batches_in, values_in
from tests.clients.test_transactions import Writer


def scatter(log, count=60):
    chance = random.Random(count)
    for topic in ("a", "b"):
        log.create_topic(topic, 5)
    for n in range(count):
        values = [b"%d.%d" % (n, i) for i in range(chance.choice([1, 1, 30]))]
        log.append_many(chance.choice("ab"), values, partition=chance.randrange(5))


@pytest.mark.parametrize("driver", [Confluent, KafkaPython, Aiokafka])
def test_a_consumer_reads_a_topic_or_everything_in_total_order(server, log, driver):
    scatter(log)
    Confluent(server.address).write("a", [Message(b"k", b"x" * 500, [("h", b"v")], 1234)] * 3, "gzip")
    client = driver(server.address)
    for view, records in [("a.ordered", list(log.read("a"))), ("__ordered", list(log.read()))]:
        label = lambda r: [("plait.topic", r.topic.encode())] * (view == "__ordered")  # noqa: E731, B023
        expected = [Message(r.key, r.value, [*r.header_pairs, *label(r)], r.timestamp) for r in records]
        assert client.read(view, len(expected)) == expected


@pytest.mark.parametrize("view", ["a.ordered", "__ordered"])
def test_offsets_are_positions_and_a_group_goes_on_from_its_own(server, log, view):
    topics, position = ["a"] * (view != "__ordered"), 0
    for count in (20, 21):
        scatter(log, count)
        expected = [record.position for record in log.read(*topics, start=position)]
        with Confluent(server.address).consumer() as consumer:
            consumer.subscribe([view])
            assert [m.offset() for m in gather(len(expected), lambda: consumer.consume(9, 0.05))] == expected
            position = log.tail()
        assert log.describe_group("g").lag == 0
    with Confluent(server.address).consumer() as consumer:
        consumer.assign([TopicPartition(view, 0, expected[7])])
        assert consumer.poll(30).offset() == expected[7]


@pytest.mark.parametrize("view", ["t.ordered", "__ordered"])
def test_a_view_waits_for_an_open_transaction_and_never_shows_an_aborted_one(raw, log, view):
    writer = Writer(raw)
    for value, commit in [(b"aborted", False), (b"committed", True)]:
        start = log.tail()
        writer.begin()
        writer.produce(value)
        log.append("t", b"behind")
        assert values_in(raw.fetch(view, start).records) == []
        writer.end(commit)
        assert values_in(raw.fetch(view, start).records) == [value] * commit + [b"behind"]


def test_a_reader_behind_a_trim_is_told(raw, log):
    positions = log.append_many("t", [b"a", b"b", b"c"])
    log.trim("t", before=positions[2])
    assert raw.fetch("t.ordered", positions[1]).error_code == Code.OFFSET_OUT_OF_RANGE
    assert (raw.offset("t.ordered", -2).offset, raw.offset("t.ordered", -1).offset) == (2, 3)
    assert values_in(raw.fetch("__ordered", 0).records) == [b"c"]


def test_a_view_is_searched_by_time(raw, log):
    log.append("other", b"x", timestamp=9000)
    later = [log.append("t", b"x", timestamp=time_ms) for time_ms in (1000, 2000)][1]
    found = raw.offset("t.ordered", 1500)
    assert (found.offset, found.timestamp, raw.offset("t.ordered", 2001).offset) == (later, 2000, -1)


def test_a_view_cannot_be_written_and_a_machines_log_cannot_be_touched(raw, log):
    Writer(raw)
    assert raw.produce("t.ordered", batch(b"x")).error_code == Code.TOPIC_AUTHORIZATION_FAILED
    assert raw.describe("missing.ordered", create=True).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert raw.produce("__coordinator", batch(b"x")).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert raw.fetch("__coordinator", 0).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert ([topic.name for topic in log.topics()], list(log.read())) == (["t"], [])


def test_labels_cannot_make_a_reply_huge(raw, log):
    log.append_many("t" * 249, [b""] * 30_000)
    position = 0
    while position < 30_000:
        data = raw.fetch("__ordered", position).records
        offsets = [record.offset for found in batches_in(data) for record in found]
        assert len(data) < 3 << 20 and offsets == list(range(position, position + len(offsets)))
        position = offsets[-1] + 1
