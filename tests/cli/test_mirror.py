"""`plait mirror`, with a second Plait server standing in for Kafka."""

import asyncio
import json
import shutil
import signal
import socket
import ssl
import threading
from contextlib import closing, suppress

import pytest
import trustme

import plait
from plait.cli.failures import Misuse
from plait.cli.mirror import mirror
from plait.cli.mirroring.batches import sign, unpack
from plait.server.local import ServerThread
from plait.server.settings import Settings
from plait.wire.address import Address
from plait.wire.batch import CONTROL, LOG_APPEND_TIME, TRANSACTIONAL
from plait.wire.records import check_batch, records, thinned
from tests.clients.drivers import Confluent
from tests.clients.raw import RawClient, altered, batch, produce_request
from tests.clients.samples import sample_request, set_scene
from tests.outages import stale_ends
from tests.servers import Server, wait_until


@pytest.fixture
def source(tmp_path):
    with plait.open(tmp_path / "source", listen="127.0.0.1:0") as log:
        yield log


@pytest.fixture
def target(tmp_path):
    with plait.open(tmp_path / "target", listen="127.0.0.1:0") as log:
        yield log


@pytest.fixture
def once(source, target, capfd):
    """Runs the command in this process, and returns how many records it copied."""

    def run(*topics, address=source.address, **options):
        mirror(address, *topics, once=True, server=target.address, json=True, **options)
        return json.loads(capfd.readouterr().out)["records"]

    return run


def contents(log, topic):
    records = sorted(log.read(topic), key=lambda record: record.partition)
    return [(r.partition, r.key, r.value, r.header_pairs, r.timestamp) for r in records]


def copied(log, topic):
    return sum(p.end_offset for t in log.topics() if t.name == topic for p in t.partitions)


def test_a_stale_end_does_not_pass_for_an_empty_topic(source, target, once, monkeypatch):
    monkeypatch.setattr("plait.cli.mirroring.copying.PATIENCE_SECONDS", -1)
    source.append("t", "a")
    target.append("t", "its own")
    with stale_ends("t"), pytest.raises(plait.Unavailable, match="no replica says whether"):
        once()
    assert [record.value for record in target.read("t")] == [b"its own"]


def test_committed_records_are_copied_whole_and_once(source, target, once):
    tuning = plait.Compaction(tombstone_ms=10**9, min_lag_ms=10**9)
    source.create_topic("table", 3, compact=tuning)
    source.append("table", None, key="k", headers=[("h", "1"), ("h", None)], timestamp=5, partition=2)
    source.append_many("t", [b"%d" % number for number in range(100)])
    source.trim("t", before=40)  # within the batch
    producer = Confluent(source.address).producer(compression_type="zstd", linger_ms=200)
    for number in range(500):
        producer.produce("t", b"%d" % number, key=b"k", headers={"n": b"v"}, timestamp=1 + number)
    assert producer.flush(30) == 0
    del producer
    with RawClient(source.address) as raw:
        writer = set_scene(raw, source, "EndTxn", "unfinished")
        raw.call(
            produce_request("t", altered(batch(b"open", producer=writer.producer), attributes=TRANSACTIONAL))
        )
        assert once() == 1 + 61 + 500
        abort = sample_request("EndTxn", 0, writer)
        abort.committed = False
        assert raw.call(abort).error_code == 0
    source.configure_topic("t", partitions=2)
    for partition in 0, 1:
        source.append("t", "later", partition=partition)
    assert (once("t"), once()) == (2, 0)
    for topic in "t", "table":
        assert contents(target, topic) == contents(source, topic)
    table = target.describe_topic("table")
    assert (len(table.partitions), table.retention.compaction) == (3, tuning)


def test_it_says_what_is_wrong_with_the_source_and_copies_nothing(source, target, once, tmp_path):
    def refusal(*topics, **options):
        before = list(target.read("t"))
        with pytest.raises(plait.Error) as failure:
            once(*topics, **options)
        assert list(target.read("t")) == before
        return str(failure.value)

    source.append("t", "a")
    target.append("t", "its own")
    assert "no mirror put there" in refusal()
    assert "has no topic 'missing'" in refusal("missing")
    assert "the very log" in refusal(address=target.address)
    target.delete_topic("t")
    assert once() == 1

    source.trim("t", before=source.append_many("t", ["b", "c", "d"])[2])
    assert "removed offsets 1 to 2 of partition 0 of 't'" in refusal()
    assert once(skip_removed=True) == 1

    with plait.open(tmp_path / "other", listen="127.0.0.1:0") as other:
        other.append_many("t", ["x"] * 9)
        assert "a different cluster" in refusal(address=other.address)
    source.delete_topic("t")
    source.append_many("t", ["y"] * 9)
    assert "deleted and made again" in refusal()
    target.delete_topic("t")
    assert once() == 9


def test_it_notices_a_source_that_was_restored_from_an_older_copy(target, once, tmp_path):
    with plait.open(tmp_path / "new") as new:
        new.append("t", "a")
    shutil.copytree(tmp_path / "new", tmp_path / "old")
    with plait.open(tmp_path / "new", listen="127.0.0.1:0") as new:
        new.append("t", "b")
        assert once(address=new.address) == 2
    with (
        plait.open(tmp_path / "old", listen="127.0.0.1:0") as old,
        pytest.raises(plait.Conflict, match="lost"),
    ):
        once(address=old.address)


def test_a_source_behind_tls(once, tmp_path):
    async def relay(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def accept(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection(*inner.address)
        await asyncio.gather(relay(reader, inner_writer), relay(inner_reader, writer))

    async def through_proxy(**options):
        async with await asyncio.start_server(accept, sock=listener.dup(), ssl=context):
            return await asyncio.to_thread(once, address=str(outer), **options)

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(
        cert := tmp_path / "client.pem"
    )
    cert.chmod(0o600)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        outer = Address(*listener.getsockname())
        settings = Settings(listen=Address("127.0.0.1", 0), advertise=outer)
        with (
            closing(ServerThread(tmp_path / "inner", settings)) as inner,
            plait.connect(str(inner.address)) as log,
        ):
            log.append("t", "a")
            with pytest.raises(plait.Denied, match="certificate verify failed"):
                asyncio.run(through_proxy(tls_cert=cert))
            assert asyncio.run(through_proxy(tls_ca=ca, tls_cert=cert)) == 1
    with pytest.raises(Misuse, match="a login needs"):
        once(sasl="PLAIN")


def test_what_only_kafka_sends_is_unpacked():
    def at(offset, *values, attributes=0, producer=-1, timestamps=None):
        data = batch(*values, producer=producer, timestamps=timestamps)
        return altered(data, base_offset=offset, attributes=attributes)

    def unpacked(data, offset=0, end=99):
        found = unpack(memoryview(data), offset, end, [(1, 7)], 1 << 20)
        for number, each in enumerate(found.batches):
            sign(each, 1, 0, number)
            check_batch(memoryview(each.data))
        batches = (records(memoryview(each.data)) for each in found.batches)
        return [(record.value, record.timestamp) for some in batches for record in some], found.next_offset

    many = [b"m"] * 20
    dense = memoryview(at(27, *many))
    data = b"".join(
        [
            at(0, b"untimed", timestamps=[-1]),
            at(1, b"aborted", attributes=TRANSACTIONAL, producer=7),
            at(2, b"another's", attributes=TRANSACTIONAL, producer=8),
            at(3, b"marker", attributes=TRANSACTIONAL | CONTROL, producer=7),
            at(4, b"its next", attributes=TRANSACTIONAL, producer=7),
            altered(at(7, *many, attributes=LOG_APPEND_TIME), max_timestamp=5000),
            thinned(dense, dense, [number % 10 > 0 for number in range(20)]),
        ]
    )
    first = [(b"untimed", -1), (b"another's", 1000), (b"its next", 1000)]
    assert unpacked(data) == (first + [(b"m", 5000)] * 20 + [(b"m", 1000)] * 18, 47)
    assert unpacked(data[:-1], offset=25) == ([(b"m", 5000)] * 2, 27)
    assert unpacked(data, end=5) == (first, 5)
    with pytest.raises(plait.Corrupt, match="offset 27"):
        unpacked(data[:-1] + b"!")


@pytest.fixture
def kafka(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("source")) as running, plait.connect(running.address) as running.log:
        yield running


def test_it_outlasts_kills_and_gives_way_to_a_second_mirror(cli, server, log, kafka):
    def write():
        while not stop.wait(0.005):
            kafka.log.append_many("t", [b"%d" % next(numbers) for _ in range(40)], keys=keys)

    def go_on():
        before = copied(log, "t")
        wait_until(lambda: copied(log, "t") > before + 200)

    stop, numbers, keys = threading.Event(), iter(range(10**9)), [b"%d" % n for n in range(40)]
    kafka.log.create_topic("t", 2)
    writer = threading.Thread(target=write)
    writer.start()
    try:
        killed = cli.start("mirror", kafka.address)
        go_on()
        killed.kill()
        killed.wait()
        first = cli.start("mirror", kafka.address)
        for victim in server, kafka:
            go_on()
            victim.kill()
            victim.start()
        go_on()
        second = cli.start("mirror", kafka.address)
        assert (first.wait(30), b"another mirror" in first.stderr.read()) == (1, True)
    finally:
        stop.set()
        writer.join()
    expected = contents(kafka.log, "t")
    wait_until(lambda: len(contents(log, "t")) >= len(expected))
    second.send_signal(signal.SIGTERM)
    assert second.wait(30) == 0
    assert contents(log, "t") == expected
