"""Kafka's clients on a compacted topic."""

from contextlib import closing

import kafka
import pytest
from confluent_kafka import TopicPartition

import plait
from plait import Compaction
from plait.runtime.disk import LocalDisk
from plait.storage.blocks import BlockFile, Kind
from plait.wire.batch import CODEC_MASK, read_header
from tests.clients.drivers import Aiokafka, Confluent, KafkaPython, Message, gather
from tests.servers import Server, plait_with_limits, wait_until

EAGER = Compaction(tombstone_ms=0, dirty_ratio=0)
CODECS = [None, "gzip", "snappy", "lz4", "zstd"]


@pytest.fixture
def server(tmp_path):
    command = plait_with_limits(upkeep_seconds=0.05, compact_after_seconds=0.1, abort_seconds=0.1)
    with Server(tmp_path, command=command) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.mark.parametrize(
    ("reader", "codecs"),
    [(Aiokafka, CODECS), (KafkaPython, CODECS[:2])],  # kafka-python needs further packages for the others
)
def test_thinned_batches_of_every_codec_are_read_after_a_kill(server, log, reader, codecs):
    log.create_topic("t")
    kept = []
    for codec in codecs:
        keys = [f"{codec} {number % 90 if number % 3 else number}".encode() for number in range(300)]
        messages = [Message(key, key * 200, [("n", b"%d" % n)], 1000 + n) for n, key in enumerate(keys)]
        messages += [Message(b"gone", b"x", [], 5), Message(b"gone", None, [], 6)]
        Confluent(server.address).write("t", messages, codec)
        kept += [m for n, m in enumerate(messages[:-2]) if m.key not in keys[n + 1 :]]
    log.configure_topic("t", compact=EAGER)
    wait_until(lambda: len(list(log.read("t"))) == len(kept))
    server.kill()
    assert {header.attributes & CODEC_MASK for header in headers_in_runs(server)} == set(range(len(codecs)))
    server.start()
    assert [(r.key, r.value, list(r.header_pairs), r.timestamp) for r in log.read("t")] == kept

    for topic in ("t", "t.ordered"):
        assert reader(server.address).read(topic, len(kept)) == kept
        assert Confluent(server.address).read(topic, len(kept)) == kept
    assert [m.key for m in Confluent(server.address).read("__ordered", len(kept))] == [m.key for m in kept]


def test_a_consumer_passes_a_gap_at_the_end_of_a_batch_and_of_the_log(server, log):
    log.create_topic("t", compact=EAGER)
    log.append_many("t", [b"kept", b"x", b"x", None], [b"a", b"b", b"b", b"b"])
    end = log.append("t", None, key=b"c").offset + 1
    wait_until(lambda: len(list(log.read("t"))) == 1)
    with Confluent(server.address).consumer(enable_partition_eof=True) as consumer:
        consumer.assign([TopicPartition("t", 0, 1)])
        [eof] = gather(1, lambda: consumer.consume(1, 0.05))
        assert (eof.error().name(), eof.offset()) == ("_PARTITION_EOF", end)
    log.append("t", b"last", key=b"last")
    with KafkaPython(server.address).consumer() as consumer:
        consumer.assign([partition := kafka.TopicPartition("t", 0)])
        consumer.seek(partition, 1)
        assert KafkaPython.take(consumer, 1)[0].value == b"last"


def headers_in_runs(server):
    for path in server.data.glob("*.run"):
        with (
            closing(LocalDisk(server.data)) as disk,
            closing(BlockFile.open(disk, path.name, Kind.RUN)) as file,
        ):
            for block in file.blocks():
                at = 0
                while at < len(block.body):
                    yield (header := read_header(block.body, at))
                    at += header.size


def test_a_record_without_a_key_is_refused_and_its_producer_goes_on(server, log):
    log.create_topic("t", compact=True)
    log.append("t", b"first", key=b"")
    for append in (lambda: log.append("t", b"x"), lambda: log.append_many("t", [b"x"] * 100)):
        with pytest.raises(plait.Invalid, match="needs a key"):
            append()
    log.append("t", b"second", key=b"a")
    producer, errors = Confluent(server.address).producer(compression_type="lz4"), []
    for key in (None, b"b"):
        producer.produce("t", b"third" * 100, key, on_delivery=lambda error, _: errors.append(error))
        assert producer.flush(30) == 0
    producer.close()
    assert [error and error.name() for error in errors] == ["INVALID_RECORD", None]
    assert [record.key for record in log.read("t")] == [b"", b"a", b"b"]


def test_neither_an_open_nor_an_aborted_transaction_supersedes(server, log):
    def values(topic):
        return [record.value for record in log.read(topic)]

    def wait_for_a_sweep():
        log.append_many("witness", [b"1", b"2"], [b"k", b"k"])
        wait_until(lambda: len(values("witness")) == 1)

    for topic in ("witness", "t"):
        log.create_topic(topic, compact=EAGER)
    log.append("t", b"committed", key=b"k")
    client = Confluent(server.address)
    producer = client.producer(transactional_id="x")
    producer.list_topics("t", 30)
    producer.init_transactions(30)
    for end, left in [(producer.abort_transaction, [b"committed"]), (producer.commit_transaction, [b"new"])]:
        producer.begin_transaction()
        producer.produce("t", b"new", b"k")
        assert producer.flush(30) == 0
        wait_for_a_sweep()
        wait_for_a_sweep()
        assert log.record_at(0).value == b"committed"
        end(30)
        wait_for_a_sweep()
        wait_until(lambda left=left: values("t") == left)
    with client.consumer(isolation_level="read_uncommitted") as consumer:
        consumer.assign([TopicPartition("t", 0)])
        assert gather(1, lambda: consumer.consume(1, 0.05))[0].offset() == 2
