"""A real server whose old data is on moto's S3 server, or in a directory."""

import asyncio
import os
import shutil
import socket
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from random import Random

import pytest
from confluent_kafka import TopicPartition

import plait
from plait.log.verify import verify, verify_cold
from plait.runtime.bucket import open_bucket
from plait.runtime.disk import LocalDisk
from plait.server.local import ServerThread
from plait.server.settings import Settings
from plait.storage import blocks
from plait.storage.cold.tier import BucketSettings
from plait.storage.limits import Limits
from plait.wire.address import Address
from tests.backup.vault import Vault
from tests.clients.drivers import Confluent, KafkaPython
from tests.embedded import stored_bytes
from tests.servers import wait_until

MB = 1 << 20
BARE_BYTES = 400 << 10  # an open segment's reserve, what is too little to move, and stubs


class Counting:
    def __init__(self, bucket):
        self._bucket = bucket
        self.sizes = []  # of the answers to reads

    def __str__(self):
        return str(self._bucket)

    def __getattr__(self, name):
        return getattr(self._bucket, name)

    async def get(self, *arguments):
        data = await self._bucket.get(*arguments)
        self.sizes.append(len(data))
        return data


@contextmanager
def serving(data, bucket, after_ms=0, timeout=30, grace=0, **limits):
    """The log, whose `address` is its server's."""
    bucket = open_bucket(str(bucket)) if isinstance(bucket, str | os.PathLike) else bucket
    small = Limits(
        **{"upkeep_seconds": 0.02, "journal_growth_bytes": 4096, "cold_grace_seconds": grace, **limits}
    )
    settings = Settings(
        Address("127.0.0.1", 0), limits=small, bucket=bucket and BucketSettings(bucket, after_ms)
    )
    with (
        closing(ServerThread(data, settings)) as server,
        plait.connect(str(server.address), timeout=timeout) as log,
    ):
        yield log, str(server.address)


def fill(log, data, topic="t", megabytes=2):
    """Append, and wait until it has all moved."""
    random = Random(topic)
    values = [random.randbytes(1024) for _ in range(1024 * megabytes)]
    log.append_many(topic, values)
    wait_until_moved(log, data)
    return values


def wait_until_moved(log, data):
    wait_until(lambda: stored_bytes(data) < BARE_BYTES and log.status().servers[0].cold_bytes)


def values_of(log, topic="t"):
    return [record.value for record in log.read(topic)]


def objects(url):
    async def main():
        return {found.key: found.size async for found in open_bucket(str(url)).list()}

    return asyncio.run(main())


def parts(url):
    return {key: size for key, size in objects(url).items() if "/parts/" in key}


def test_old_data_moves_and_every_kind_of_read_finds_it(tmp_path, s3):
    with serving(tmp_path, s3.url, cold_part_bytes=MB // 2) as (log, _):
        log.create_topic("t", partitions=3)
        for round in range(4):
            log.append_many("t", [os.urandom(500) for _ in range(1500)], [b"%d" % n for n in range(1500)])
            if round == 1:
                time.sleep(0.01)
                middle = datetime.now(UTC)
        written = list(log.read("t"))
        wait_until_moved(log, tmp_path)
        assert log.status().servers[0].cold_bytes > 6000 * 500 - BARE_BYTES
    with serving(tmp_path, s3.url) as (log, address):
        assert list(log.read("t")) == written
        assert log.record_at(written[1234].position) == written[1234]
        assert next(log.read("t", start=middle)) == written[3000]
        first = [record for record in written if record.partition == 0]
        for client in (Confluent(address), KafkaPython(address)):
            assert [m.value for m in client.read("t", len(first))] == [record.value for record in first]
        assert [m.value for m in Confluent(address).read("t.ordered", 6000)] == [r.value for r in written]
        with Confluent(address).consumer() as consumer:
            [found] = consumer.offsets_for_times([TopicPartition("t", 0, int(middle.timestamp() * 1000))])
        assert found.offset == next(r.offset for r in first if r.position >= written[3000].position)


def test_young_data_stays_and_never_brings_all_back(tmp_path):
    data, bucket = tmp_path / "data", tmp_path / "bucket"
    with serving(data, bucket, after_ms=3_600_000, segment_bytes=MB // 2) as (log, _):
        log.append_many("t", values := [os.urandom(1024) for _ in range(2048)])
        time.sleep(0.5)
        assert not parts(bucket)
    with serving(data, bucket) as (log, _):
        wait_until_moved(log, data)
    with serving(data, bucket, after_ms=None):
        wait_until(lambda: not parts(bucket))
    with serving(data, None) as (log, _):
        assert values_of(log) == values


def test_small_batches_of_many_partitions_take_few_requests_and_little_of_the_disk(tmp_path):
    data, keys = tmp_path / "data", [b"%d" % number for number in range(2000)]
    with serving(data, None) as (log, _):
        log.create_topic("t", partitions=500)
        for _ in range(20):
            log.append_many("t", [b"x" * 100] * len(keys), keys)
    before = stored_bytes(data)
    with serving(data, tmp_path / "bucket", cold_part_bytes=MB) as (log, _):
        wait_until(lambda: stored_bytes(data) < before / 8)
    assert sum(path.stat().st_size for path in data.glob("*.cold")) < before / 25
    sizes = parts(tmp_path / "bucket").values()
    bucket = Counting(open_bucket(str(tmp_path / "bucket")))
    with serving(data, bucket, cold_cache_bytes=2 * MB, page_bytes=MB // 8) as (log, address):
        assert len(values_of(log)) == 40_000
        assert len(bucket.sizes) <= 3 * len(sizes) and sum(bucket.sizes) <= 1.1 * sum(sizes)
        assert max(bucket.sizes) <= 1.1 * MB < sum(sizes) / 4
        bucket.sizes.clear()
        count = log.describe_topic("t").partitions[0].end_offset
        assert len(Confluent(address).read("t", count)) == count >= 20
        assert len(bucket.sizes) <= len(sizes)


def test_an_outage_loses_nothing_and_stops_only_cold_reads(tmp_path, s3):
    with serving(tmp_path, s3.url) as (log, _):
        cold = fill(log, tmp_path)
    s3.relay.cut()
    with serving(tmp_path, s3.url, timeout=1) as (log, address), Confluent(address).consumer() as consumer:
        positions = log.append_many("t", hot := [os.urandom(1024) for _ in range(1024)])
        assert [record.value for record in log.read("t", start=positions[0])] == hot
        with pytest.raises(plait.Unavailable, match=f"old records cannot be read now.*{s3.name}") as raised:
            values_of(log)
        assert raised.value.layer == "bucket"
        status = log.status()
        assert status.writable and [problem.layer for problem in status.problems] == ["bucket"]
        log.append("other", b"hot")
        consumer.assign([TopicPartition("t", 0), TopicPartition("other", 0)])
        assert [message.value for message in Confluent.take(consumer, 1)] == [b"hot"]
        s3.relay.heal()
        assert [message.value for message in Confluent.take(consumer, len(cold + hot))] == cold + hot
        wait_until_moved(log, tmp_path)
        assert not log.status().problems


@pytest.mark.parametrize(
    ("remove", "left"),
    [
        (lambda log: log.delete_topic("gone"), 0),
        (lambda log: log.trim("gone", before=log.tail()), 0),
        (lambda log: log.configure_topic("gone", retention=timedelta(milliseconds=1)), 0),
        (lambda log: log.configure_topic("gone", compact=plait.Compaction(dirty_ratio=0)), 1),
    ],
    ids=["deletion", "trim", "retention", "compaction"],
)
def test_what_is_removed_leaves_the_bucket(tmp_path, remove, left):
    data, bucket = tmp_path / "data", tmp_path / "bucket"

    def secrets():
        while True:
            try:
                return sum(p.read_bytes().count(b"secret") for p in tmp_path.rglob("*") if p.is_file())
            except FileNotFoundError:
                continue

    with serving(data, None) as (log, _):
        log.append_many("gone", [b"secret" + bytes(1000)] * 1000, [b"key"] * 1000)
    with serving(data, bucket, compact_after_seconds=0.1) as (log, _):
        kept = fill(log, data)
        assert secrets() >= 1000
        remove(log)
        wait_until(lambda: secrets() == left)
        assert values_of(log) == kept and stored_bytes(data) < BARE_BYTES


def test_a_server_needs_the_bucket_that_has_its_data(tmp_path, s3):
    data, first, second = tmp_path / "data", tmp_path / "first", tmp_path / "second"
    with serving(data, first) as (log, _):
        values = fill(log, data)
    s3.relay.cut()
    for bucket, reason in [
        (None, "so it needs --bucket"),
        (second, f"and {second} does not have it"),
        (s3.url, f"and {s3.name} may not have it"),
    ]:
        with pytest.raises(plait.Invalid, match=f"to the bucket {first}, {reason}"), serving(data, bucket):
            pass
    assert not objects(second)
    first.rename(second)
    with serving(data, first) as (log, _):
        wait_until(lambda: any("has none of this server's" in p.message for p in log.status().problems))
        with pytest.raises(plait.Corrupt, match="has no object"):
            values_of(log)
        log.append_many("other", [bytes(1024)] * 1024)
        time.sleep(0.3)
        assert not parts(first)
    with serving(data, second) as (log, _):
        assert values_of(log) == values
        wait_until_moved(log, data)


def test_logs_that_share_a_url_leave_each_other_alone(tmp_path):
    bucket = tmp_path / "bucket"
    bucket.mkdir()
    (bucket / "theirs").write_text("another program's")
    with serving(tmp_path / "a", bucket) as (log, _):
        values = fill(log, tmp_path / "a")
    before = objects(bucket)
    with serving(tmp_path / "b", bucket, cold_survey_seconds=0) as (log, _):
        fill(log, tmp_path / "b")
        log.delete_topic("t")
        wait_until(lambda: parts(bucket).keys() <= before.keys())
    assert before.items() <= objects(bucket).items()
    with serving(tmp_path / "a", bucket) as (log, _):
        assert values_of(log) == values


@pytest.mark.parametrize("whole_disk", [False, True])
def test_a_copy_of_a_data_directory_and_its_original_part_ways(tmp_path, monkeypatch, whole_disk):
    original, copy, bucket = tmp_path / "original", tmp_path / "copy", tmp_path / "bucket"
    if whole_disk:  # then only the claim tells them apart, and the first to start keeps the folder
        monkeypatch.setattr(LocalDisk, "identity", lambda disk: 1)
    with serving(original, bucket) as (log, _):
        values, other = fill(log, original), fill(log, original, "other")
    shutil.copytree(original, copy)
    if whole_disk:
        # No segments are merged, which would take from the copy parts that it has yet to fetch.
        with serving(original, bucket, segment_bytes=1) as (log, _):
            later = fill(log, original, "later")
    before = parts(bucket)
    with serving(copy, bucket, cold_survey_seconds=0) as (log, _):
        log.delete_topic("t")
        fill(log, copy, "new")
        wait_until(lambda: not log.status().problems)
    assert before.items() <= parts(bucket).items()
    with serving(original, bucket) as (log, _):
        assert values_of(log) == values
        assert not whole_disk or values_of(log, "later") == later
        for topic in log.topics():
            log.delete_topic(topic.name)
        wait_until(lambda: not before.keys() & parts(bucket).keys())
    with serving(copy, bucket) as (log, _):
        assert values_of(log, "other") == other


@pytest.fixture
def twins(tmp_path, monkeypatch):
    """A stopped server's directory, a snapshot of it, their bucket, and the values there."""
    original, snapshot, bucket = tmp_path / "original", tmp_path / "snapshot", tmp_path / "bucket"
    monkeypatch.setattr(LocalDisk, "identity", lambda disk: 1)
    with serving(original, bucket) as (log, _):
        values = fill(log, original)
    shutil.copytree(original, snapshot)
    return original, snapshot, bucket, values


def test_a_snapshot_that_starts_first_leaves_the_original_its_data(twins):
    original, snapshot, bucket, values = twins
    with serving(snapshot, bucket, grace=Limits().cold_grace_seconds) as (log, _):
        log.delete_topic("t")
        wait_until(lambda: not log.status().servers[0].cold_bytes)
        before = parts(bucket)
        fill(log, snapshot, "own")
        log.delete_topic("own")
        wait_until(lambda: parts(bucket).keys() <= before.keys())
    with serving(original, bucket) as (log, _):
        assert values_of(log) == values
        wait_until(lambda: len(list(bucket.glob("cold/*/parts"))) == 2 and not log.status().problems)
    shutil.rmtree(bucket.joinpath(*next(iter(before)).split("/")[:2]))
    with serving(original, bucket) as (log, _):
        assert values_of(log) == values


def test_a_snapshot_on_another_host_deletes_nothing_that_it_found_until_it_is_told(twins, monkeypatch):
    original, snapshot, bucket, values = twins
    before = parts(bucket).keys()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "elsewhere")
        with serving(snapshot, bucket) as (log, _):
            assert not log.status().problems
        with serving(snapshot, bucket) as (log, _):  # the grace is over at once
            log.delete_topic("t")
            [problem] = wait_until(lambda: log.status().problems)
            fill(log, snapshot, "own")
            log.delete_topic("own")
            wait_until(lambda: parts(bucket).keys() <= before)
    [mark] = bucket.glob("cold/*/keep/*")
    assert problem.message.endswith(str(mark))
    with serving(original, bucket) as (log, _):
        assert values_of(log) == values
        wait_until(lambda: len(list(bucket.glob("cold/*/parts"))) == 2 and not log.status().problems)
    with serving(snapshot, bucket, cold_survey_seconds=0) as (log, _):
        wait_until(lambda: log.status().problems)
        mark.unlink()
        wait_until(lambda: not (before & parts(bucket).keys() or log.status().problems))
    with serving(original, bucket) as (log, _):
        assert values_of(log) == values


def test_a_new_endpoint_must_have_the_data(tmp_path, s3):
    with serving(tmp_path, s3.url) as (log, _):
        values = fill(log, tmp_path)
    with serving(tmp_path, s3.direct_url) as (log, _):  # another way to the same bucket
        assert values_of(log) == values
        fill(log, tmp_path, "other")
    asyncio.run(open_bucket(s3.url).delete(list(objects(s3.url))))
    refusal = pytest.raises(plait.Invalid, match="the one at this endpoint does not have it")
    with refusal, serving(tmp_path, s3.url):
        pass
    assert not objects(s3.url)


def test_a_directory_as_the_bucket_keeps_records_private_and_no_remains(tmp_path):
    data, bucket = tmp_path / "data", tmp_path / "bucket"
    bucket.mkdir(mode=0o755)
    with serving(data, bucket) as (log, _):
        fill(log, data)
    assert (bucket / "cold").stat().st_mode & 0o077 == 0
    [folder] = bucket.glob("cold/*/parts")
    (folder / ("a" * 16)).mkdir()
    (folder / ("a" * 16) / "00000#1").write_text("as a crash in the middle of a write leaves it")
    with serving(data, bucket) as (log, _):
        log.delete_topic("t")
        wait_until(lambda: not list(folder.glob("*")))


def test_a_backup_holds_the_cold_data_and_outlives_its_bucket(tmp_path):
    data, bucket, vault = tmp_path / "data", tmp_path / "bucket", Vault(tmp_path)
    with serving(data, bucket) as (log, _):
        log.map("table").put("key", "value")
        values = fill(log, data)
    with serving(data, bucket) as (log, _):
        log.append("t", b"hot")
        written = list(log.read("t"))
        vault.take(log)
        vault.restore(tmp_path / "restored")
        with serving(tmp_path / "restored", bucket) as (restored, _):  # beside the original, on its URL
            wait_until_moved(restored, tmp_path / "restored")
            assert list(restored.read("t")) == written
            theirs = parts(bucket)
            restored.delete_topic("t")
            wait_until(lambda: sum(parts(bucket).values()) < sum(theirs.values()) - MB)
    with serving(data, bucket) as (log, _):
        assert values_of(log) == [*values, b"hot"]
    shutil.rmtree(bucket)
    with vault.restored() as log:
        assert list(log.read("t")) == written and log.map("table").get("key") == "value"


def verified(data, bucket):
    with closing(LocalDisk(data)) as disk:
        report = verify(disk)
        asyncio.run(verify_cold(disk, open_bucket(str(bucket)), report))
    return report


def test_damage_in_the_bucket_is_found_and_never_served(tmp_path):
    data, bucket = tmp_path / "data", tmp_path / "bucket"
    with serving(data, None) as (log, _):
        for _ in range(20):
            log.append_many("t", [os.urandom(1024) for _ in range(100)])
        values = values_of(log)
    with serving(data, bucket, cold_part_bytes=MB // 2) as (log, _):
        wait_until_moved(log, data)
    report = verified(data, bucket)
    assert (report.damage, report.records, report.cold_bytes) == ([], 2000, sum(parts(bucket).values()))
    key = sorted(parts(bucket))[1]
    content = (bucket / key).read_bytes()
    (bucket / key).write_bytes(content[:1000] + bytes([content[1000] ^ 1]) + content[1001:])
    assert verified(data, bucket).damage == [f"the object {key} is damaged at byte 24"]
    with serving(data, bucket) as (log, _):
        read = []
        with pytest.raises(plait.Corrupt, match=key):
            for record in log.read("t"):
                read.append(record.value)
        assert read and read == values[: len(read)]
    (bucket / key).unlink()
    assert "has no object" in verified(data, bucket).damage[0]
    with serving(data, bucket) as (log, _):
        wait_until(lambda: any(" of its " in problem.message for problem in log.status().problems))


@pytest.mark.parametrize("newer", ["*.cold", "bucket", "../bucket/cold/*/parts/*/*"])
def test_a_newer_format_is_refused(tmp_path, newer):
    data, bucket = tmp_path / "data", tmp_path / "bucket"
    with serving(data, bucket) as (log, _):
        fill(log, data)
    for path in data.glob(newer):
        content = path.read_bytes()
        header = content[:8] + (blocks.FORMAT_VERSION + 1).to_bytes(4, "little") + content[12:20]
        path.write_bytes(header + blocks.crc32c(header).to_bytes(4, "little") + content[24:])
    assert "upgrade Plait" in verified(data, bucket).damage[0]
