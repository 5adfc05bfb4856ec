"""Turning compaction on and off, and growing a topic under its writers."""

from datetime import timedelta

import pytest
from kafka.partitioner import murmur2

import plait

KEYS = [b"key-%d" % number for number in range(50)]


def is_placed_among(record, partitions):
    return record.partition == (murmur2(record.key) & 0x7FFFFFFF) % partitions


def test_compaction_is_set_kept_and_lifted(plait_log):
    log, tuned = plait_log, plait.Compaction(tombstone_ms=5, dirty_ratio=1)
    assert log.create_topic("t", compact=True).retention.compaction == plait.Compaction()
    with pytest.raises(plait.Conflict):
        log.create_topic("t")
    assert log.configure_topic("t", compact=tuned).retention.compaction == tuned
    assert log.configure_topic("t", retention=timedelta(days=1)).retention.compaction == tuned
    assert log.configure_topic("t", compact=True).retention.compaction == tuned
    assert log.configure_topic("t", compact=False).retention.compaction is None


def test_a_bad_change_changes_nothing(plait_log):
    before = plait_log.create_topic("t", 2)
    for bad in [
        {"compact": "yes"},
        {"compact": plait.Compaction(tombstone_ms=-1)},
        {"compact": plait.Compaction(tombstone_ms=timedelta(1))},
        {"compact": plait.Compaction(min_lag_ms=10, max_lag_ms=9)},
        {"compact": plait.Compaction(dirty_ratio=float("nan"))},
        {"partitions": 1},
        {"partitions": 10_001},
    ]:
        with pytest.raises(plait.Invalid):
            plait_log.configure_topic("t", retention_bytes=5, **bad)
    assert plait_log.describe_topic("t") == before


def test_writers_learn_that_a_topic_has_grown(server, log):
    log.create_topic("t", 2)
    with plait.connect(server.address) as keyed, plait.connect(server.address) as direct:
        for client in (log, keyed, direct):
            client.append("t", "before")
        log.configure_topic("t", partitions=7)
        assert direct.append("t", "x", partition=6).partition == 6
        keyed.append("t", "its reply brings the news")
        start = log.tail()
        for client in (log, keyed):
            client.append_many("t", KEYS, keys=KEYS)
    assert [is_placed_among(record, 7) for record in log.read("t", start=start)] == [True] * 100


def test_each_key_keeps_its_order_while_a_topic_grows(server, log):
    log.create_topic("t")
    with plait.connect(server.address) as writer:
        for number in range(40_000):
            writer.send("t", b"%0500d" % number, key=KEYS[number % len(KEYS)])
            if number % 5000 == 4999:
                log.configure_topic("t", partitions=2 + number // 5000)
    by_key = {key: [] for key in KEYS}
    for record in log.read("t"):
        by_key[record.key].append(int(record.value))
    assert list(by_key.values()) == [list(range(first, 40_000, len(KEYS))) for first in range(len(KEYS))]
