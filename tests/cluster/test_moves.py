"""Topics whose records lie on several servers. The tests share one cluster, with a topic each."""

from datetime import UTC, datetime, timedelta

import confluent_kafka
import kafka
import pytest

import plait
from plait.wire.kafka.codes import Code
from tests.clients.drivers import Aiokafka, Confluent, KafkaPython
from tests.clients.raw import RawClient, create_request
from tests.cluster.clusters import NEVER, Cluster, everything
from tests.servers import wait_until

EPOCH_MS = 1_700_000_000_000
STAY = 10  # records written on each server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("moves"), copy_after_seconds=NEVER) as running:
        running.grow(4, zones="aabb")
        yield running


@pytest.fixture
def log(cluster):
    with cluster.connect() as client:
        yield client


def wander(log, topic):
    """Write one partition on each server in turn, a record a second by its timestamps."""
    log.create_topic(topic)
    positions = []
    for server in log.status().servers:
        log.configure_topic(topic, pin=plait.Pin((server.id,)))
        for n in range(len(positions), len(positions) + STAY):
            positions.append(log.append(topic, b"%03d" % n + bytes(1000), timestamp=EPOCH_MS + 1000 * n))
    log.configure_topic(topic, pin=plait.Pin())
    assert len({position.shard for position in positions}) >= 4
    return positions


def offsets(records):
    return [record.offset for record in records]


def primaries(log, topic):
    def found():
        servers = {partition.server for partition in log.describe_topic(topic).partitions}
        return None not in servers and servers

    return wait_until(found)


def test_copies_are_spread_over_zones(log):
    zones = {server.address: server.zone for server in log.status().servers}

    def spread():
        shards = [shard for shard in log.shards() if shard.state == "open"]
        return len(shards) == 4 and all(zones[shard.primary] != zones[shard.backups[0]] for shard in shards)

    wait_until(spread)


def test_every_client_reads_a_partition_that_has_moved(cluster, log):
    positions = wander(log, "read")
    records = list(log.read("read"))
    assert [record.position for record in records] == positions
    assert all(everything(server, "read") == records for server in cluster.servers)
    assert [log.record_at(position) for position in positions] == records
    for driver, server in zip((Confluent, KafkaPython, Aiokafka), cluster.servers, strict=False):
        assert [m.value for m in driver(server.address).read("read", 40)] == [r.value for r in records]


def test_reads_by_time_across_moves(cluster, log):
    wander(log, "time")
    partition = kafka.TopicPartition("time", 0)
    with KafkaPython(cluster.servers[0].address).consumer() as consumer:
        for n in (0, 9, 10, 25, 39, 40):
            time_ms = EPOCH_MS + 1000 * n - 500
            start = datetime.fromtimestamp(time_ms / 1000, UTC)
            assert offsets(log.read("time", start=start)) == list(range(n, 40))
            found = consumer.offsets_for_times({partition: time_ms})[partition]
            assert (found and found.offset) == (n if n < 40 else None)


def test_trim_across_moves(cluster, log):
    positions = wander(log, "trim")
    with Confluent(cluster.servers[0].address).consumer() as consumer:
        for n in (5, 10, 25, 35):
            log.trim("trim", before=positions[n])
            assert all(offsets(everything(s, "trim")) == list(range(n, 40)) for s in cluster.servers)
            assert consumer.get_watermark_offsets(confluent_kafka.TopicPartition("trim", 0), 30) == (n, 40)
            with pytest.raises(plait.Trimmed):
                list(log.read("trim", start=positions[n - 1]))


def test_retention_across_moves(log):
    def start():
        return log.describe_topic("kept").partitions[0].start_offset

    wander(log, "kept")
    size = log.describe_topic("kept").partitions[0].bytes
    log.configure_topic("kept", retention_bytes=size * 15 // 40)
    wait_until(lambda: start() >= 24)
    assert offsets(log.read("kept")) in (list(range(24, 40)), list(range(25, 40)))
    log.configure_topic("kept", retention=timedelta(milliseconds=1))
    wait_until(lambda: start() == 40)
    log.configure_topic("kept", retention=None)
    assert log.append("kept", "next").offset == 40


def test_pins(cluster, log):
    servers = log.status().servers
    cluster.run("topic", "create", "pinned", "--partitions", 8, "--pin-zone", "b")
    assert primaries(log, "pinned") == {server.address for server in servers if server.zone == "b"}
    log.append("pinned", "in b")
    log.configure_topic("pinned", pin=plait.Pin((1,)))
    with pytest.raises(plait.Conflict, match="'pinned' is pinned"):
        log.drain_server(1)
    cluster.run("topic", "configure", "pinned", "--pin-server", "2,0")
    assert primaries(log, "pinned") == {servers[0].address, servers[2].address}
    assert "pinned to  server 0 or 2" in cluster.run("topic", "describe", "pinned")[0]
    assert "server 9" in cluster.run("topic", "configure", "pinned", "--pin-server", 9, status=1)[1]
    assert "zone 'c'" in cluster.run("topic", "create", "other", "--pin-zone", "c", status=1)[1]
    assert cluster.json("topic", "configure", "pinned", "--unpin")["pin"] == {"servers": [], "zone": None}
    assert len(primaries(log, "pinned")) == 4
    assert [record.value for record in log.read("pinned")] == [b"in b"]


def test_kafka_may_ask_for_no_more_copies_than_the_cluster_keeps(cluster):
    def answer(replicas, in_sync):
        settings = {"min.insync.replicas": in_sync}
        return raw.call(create_request("new", 1, replicas, settings=settings, validate_only=True)).topics[0]

    with RawClient(cluster.servers[0].address) as raw:
        assert [answer(*asked).error_code for asked in [(1, "1"), (2, "2"), (-1, "2")]] == [Code.NONE] * 3
        assert {answer(replicas, "1").error_code for replicas in (0, 3)} == {Code.INVALID_REPLICATION_FACTOR}
        assert {answer(2, in_sync).error_code for in_sync in ("0", "3", "all")} == {Code.INVALID_CONFIG}


def test_status_lists_the_servers(cluster):
    rows = [line.split() for line in cluster.run("status")[0].splitlines()]
    for server in cluster.json("server", "list"):
        assert [str(server["id"]), server["address"], "up", server["zone"]] in [row[:4] for row in rows]
    assert ["appends", "accepted"] in rows
