"""Trim, retention, deletion, and the rewrite that gives their space back."""

import errno
import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

import plait
from plait.runtime.disk import LocalDisk, LocalFile
from tests.embedded import open_log, stored_bytes
from tests.servers import wait_until

MB = 1 << 20


def megabytes(count):
    return [os.urandom(1024) for _ in range(1024 * count)]


def test_trim_is_exact_and_lasts(tmp_path):
    with open_log(tmp_path) as log:
        log.create_topic("t", partitions=4)
        values = [b"%d" % number for number in range(1000)]
        positions = log.append_many("t", values, keys=values)
        other = log.append("other", b"x")
        log.trim("t", before=333)
        log.trim("t", before=5)
    with open_log(tmp_path) as log:
        kept = sorted(pair for pair in zip(positions, values, strict=True) if pair[0] >= 333)
        assert [(record.position, record.value) for record in log.read("t")] == kept
        assert [record.position for record in log.read("other", start=0)] == [other]
        assert next(log.read("t", start=333)).position == 333
        assert next(log.read("t", start=0, skip_removed=True)).position == 333
        with pytest.raises(plait.Trimmed) as raised:
            next(log.read("t", start=332))
        assert raised.value.intact_from == 333
        with pytest.raises(plait.Trimmed):
            log.record_at(332)
        with pytest.raises(plait.Invalid, match="tail"):
            log.trim("t", before=log.tail() + 1)


@pytest.mark.parametrize("remove", [lambda log: log.trim("t", before=90), lambda log: log.delete_topic("t")])
def test_a_reader_that_is_overtaken_by_a_removal_is_told(tmp_path, remove):
    with open_log(tmp_path, page_batches=5) as log:
        for _ in range(100):
            log.append("t", b"x")
        reader = log.read("t")
        seen = [next(reader).position]
        remove(log)
        with pytest.raises(plait.Trimmed):
            for record in reader:
                seen.append(record.position)
        assert seen == list(range(len(seen)))


@pytest.mark.parametrize("segment_bytes", [2 * MB, 128 * MB])
def test_space_comes_back(tmp_path, segment_bytes):
    with open_log(tmp_path, segment_bytes=segment_bytes) as log:
        kept = []
        for _ in range(8):
            log.append_many("gone", megabytes(1))
            log.append_many("trimmed", megabytes(1))
            kept.append(log.append("kept", b"x"))
        log.delete_topic("gone")
        wait_until(lambda: stored_bytes(tmp_path) < 10 * MB)
        log.trim("trimmed", before=log.tail())
        wait_until(lambda: stored_bytes(tmp_path) < MB)
        assert [record.position for record in log.read()] == kept
        wait_until(lambda: len(list(tmp_path.glob("*.run"))) <= 2)
        assert log.append("trimmed", b"x").offset == 8 * 1024
        assert log.append("gone", b"x").offset == 0


def test_even_a_little_removed_data_leaves_the_disk_in_time(tmp_path):
    with open_log(tmp_path, dead_data_seconds=0.2) as log:
        log.append("private", b"a secret")
        log.append_many("kept", megabytes(1))
        log.delete_topic("private")
        wait_until(lambda: list(tmp_path.glob("*.run")) and len(list(tmp_path.glob("*.journal"))) == 1)
    assert not any(b"a secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_partial_trim_frees_a_small_full_disk(tmp_path, monkeypatch):
    def space(disk):
        return 32 * MB - stored_bytes(tmp_path), 32 * MB

    def takes_a_megabyte():
        with suppress(plait.Unavailable):
            return log.append("t", bytes(MB)) + 1

    allocate, write = LocalFile.allocate, LocalFile.write

    def within_the_disk(call):
        def guarded(*arguments):
            if stored_bytes(tmp_path) > 32 * MB:
                raise OSError(errno.ENOSPC, "full")
            call(*arguments)

        return guarded

    monkeypatch.setattr(LocalDisk, "space", space)
    monkeypatch.setattr(LocalFile, "allocate", within_the_disk(allocate))
    monkeypatch.setattr(LocalFile, "write", within_the_disk(write))
    with open_log(tmp_path) as log:
        while takes_a_megabyte():
            pass
        log.trim("t", before=log.tail() // 4)
        wait_until(takes_a_megabyte)


def test_retention_by_size_keeps_the_newest(tmp_path):
    with open_log(tmp_path) as log:
        log.create_topic("t", retention_bytes=2 * MB)
        values = megabytes(12)
        log.append_many("t", values)
        wait_until(lambda: stored_bytes(tmp_path) < 4 * MB)
        kept = [record.value for record in log.read("t")]
        assert 2000 <= len(kept) <= 3100
        assert kept == values[-len(kept) :]


def test_retention_by_time_counts_from_the_append(tmp_path):
    with open_log(tmp_path) as log:
        log.create_topic("hour", retention=timedelta(hours=1))
        for topic in ("hour", "for-ever", "brief"):
            log.append(topic, b"x", timestamp=0)
        log.configure_topic("brief", retention=timedelta(milliseconds=50))
        wait_until(lambda: log.describe_topic("brief").partitions[0].start_offset == 1)
        assert [record.topic for record in log.read()] == ["hour", "for-ever"]
        log.configure_topic("brief", retention=None)
        assert log.describe_topic("brief").retention.ms is None


def test_a_read_by_time_begins_at_the_first_record_that_late(tmp_path):
    def first_at(milliseconds):
        start = datetime.fromtimestamp(milliseconds / 1000, UTC)
        return next((record.timestamp for record in log.read("t", start=start)), None)

    with open_log(tmp_path, segment_batches=4) as log:
        log.create_topic("t", partitions=2)
        for number, time in enumerate([99_000, 1000, 5000, 3000, 7000, 2000, 6000, 9000, 4000]):
            log.append("t", b"x", partition=number % 2, timestamp=time)
        assert first_at(8000) == 99_000
        log.trim("t", before=1)
        assert [first_at(time) for time in (0, 4000, 5001, 7001, 9001)] == [1000, 5000, 7000, 9000, None]


@pytest.mark.parametrize("sort_after_seconds", [0, 3600])
def test_one_topic_among_many_partitions_is_read_without_the_others(
    tmp_path, monkeypatch, sort_after_seconds
):
    with open_log(tmp_path, segment_bytes=8 * MB, sort_after_seconds=sort_after_seconds) as log:
        log.create_topic("crowd", partitions=2000)
        for _ in range(8):
            values = [os.urandom(2048) for _ in range(2000)]
            log.append_many("crowd", values, keys=[value[:8] for value in values])
            log.append("one", b"x")
        if not sort_after_seconds:
            wait_until(lambda: len(list(tmp_path.glob("*.journal"))) == 1)
    with open_log(tmp_path, upkeep_seconds=3600) as log:
        sizes = []
        read = LocalFile.read
        monkeypatch.setattr(
            LocalFile, "read", lambda file, at, size: sizes.append(size) or read(file, at, size)
        )
        assert len(list(log.read("one"))) == 8
        assert 0 < sum(sizes) < stored_bytes(tmp_path) / 10
