"""What a restored log holds."""

import asyncio
import os
import shutil
import time
from datetime import timedelta

import pytest
from confluent_kafka import KafkaException

import plait
from plait.backup import taking
from plait.backup.source import Hold
from plait.streams.board import Board
from plait.wire.backups import HoldForBackup, ReleaseBackup
from plait.wire.kafka.codes import Code
from tests.backup.vault import Vault, borrowed, values
from tests.clients.drivers import Confluent
from tests.clients.raw import RawClient, batch
from tests.clients.test_transactions import transactional, write
from tests.embedded import open_log
from tests.formats.stored import unpack
from tests.formats.test_samples import check as check_sample
from tests.servers import wait_until
from tests.streams.running import append, rows_of
from tests.streams.test_running import counting, events, settled, working
from tests.tier.test_cold_data import fill, serving


@pytest.fixture
def vault(tmp_path):
    return Vault(tmp_path)


@pytest.fixture
def log(tmp_path):
    with open_log(tmp_path / "data") as client:
        yield client


def just_after_the_cut(monkeypatch, action):
    """Have the next backup stand still for a blocking action, with its cut held and not yet copied."""
    state = Hold.state

    async def interrupted(hold):
        found = await state(hold)
        if hold._tables:
            monkeypatch.setattr(Hold, "state", state)
            action()
        return found

    monkeypatch.setattr(Hold, "state", interrupted)


def test_records_topics_objects_and_offsets_come_back_as_they_were(log, vault):
    log.create_topic("orders", 3, retention=timedelta(days=9), retention_bytes=1 << 30)
    log.create_topic("table", compact=True)
    log.create_topic("empty", 2)
    positions = log.append_many("orders", [b"%d" % n for n in range(50)], [b"%d" % n for n in range(50)])
    log.trim("orders", before=sorted(positions)[5])
    log.append("table", b"v", key=b"k", headers={"a": b"b"})
    log.append("gone", b"x")
    log.delete_topic("gone")
    log.namespace("billing").map("users").put("ada", 1)
    log.queue("jobs").put("one")
    log.available.counter("hits").add(7)
    log.available.map("carts").put("ada", [1, 2])
    log.reset_group("readers", "orders", to="latest")
    manifest = vault.take(log)
    before = list(log.read()), log.topics(), log.describe_group("readers")
    assert manifest.tail == log.tail()
    log.append("orders", b"too late")

    with vault.restored() as restored:
        assert restored.tail() == manifest.tail
        assert (list(restored.read()), restored.topics(), restored.describe_group("readers")) == before
        assert restored.namespace("billing").map("users").get("ada") == 1
        with restored.queue("jobs").take(timeout=5) as item:
            assert item == "one"
        assert restored.available.counter("hits").add(1) == 8
        assert restored.available.map("carts").get("ada") == [1, 2]
        with pytest.raises(plait.Trimmed):
            list(restored.read("orders", start=0))


def test_cold_data_is_in_the_backup_or_the_backup_fails(tmp_path, vault, s3):
    with serving(tmp_path / "data", s3.url) as (log, _):
        written = fill(log, tmp_path / "data")
        s3.relay.cut()
        with pytest.raises(plait.Unavailable, match="old records cannot be read"):
            vault.take(log, timeout=1)
        assert list(vault.bucket.objects) == ["owner"]
        s3.relay.heal()
        vault.take(log)
    with vault.restored() as restored:
        assert values(restored, "t") == written


def test_every_kind_of_thing_that_the_first_release_stored_comes_back(tmp_path, vault):
    sample = unpack("format-1", tmp_path / "sample")
    with open_log(sample / "single") as log:
        vault.take(log)
    with vault.restored() as restored:
        check_sample(restored, sample / "single.json")


def test_an_empty_log_comes_back_empty(log, vault):
    vault.take(log)
    with vault.restored() as restored:
        assert (restored.topics(), restored.append("t", b"")) == ([], 0)


def test_a_backup_copies_only_what_is_new_until_half_of_the_old_is_gone(log, vault, monkeypatch):
    monkeypatch.setattr("plait.backup.reuse.SLACK_BYTES", 10_000)
    log.create_topic("table", compact=True)
    log.available.counter("hits").add(1)
    for topic in ("t", "table"):
        log.append(topic, os.urandom(100_000), key=b"old")
    first = vault.take(log)
    for topic in ("t", "table"):
        log.append(topic, b"new", key=b"new")
    second = vault.take(log)
    assert set(borrowed(second)) >= {*first.records.pieces, *first.tables.pieces}
    assert sum(piece.size for piece in second.pieces if piece not in first.pieces) < 5000
    assert not borrowed(vault.take(log, full=True))

    log.trim("t", before=second.tail - 2)
    assert vault.take(log).records.raw_bytes < 1000
    with vault.restored(second.name) as restored:
        assert [len(value) for value in values(restored)] == [100_000, 100_000, 3, 3]


def test_a_deleted_key_stays_deleted_though_its_tombstone_came_and_went_between_backups(tmp_path, vault):
    with open_log(tmp_path / "data", compact_after_seconds=0.01) as log:
        log.append_many("t", [b"1", b"2"], [b"deleted", b"kept"])
        vault.take(log)
        log.configure_topic("t", compact=plait.Compaction(tombstone_ms=0, dirty_ratio=0))
        vault.take(log)
        log.append("t", None, key=b"deleted")
        wait_until(lambda: values(log, "t") == [b"2"])
        log.configure_topic("t", compact=False)
        vault.take(log)
    with vault.restored() as restored:
        assert values(restored, "t") == [b"2"]


def test_compaction_spares_the_cut_and_begins_anew_after_a_restore(tmp_path, vault, monkeypatch):
    def supersede():
        log.append("t", b"after the cut", key=b"k")
        time.sleep(0.5)

    with open_log(tmp_path / "data", compact_after_seconds=0.01) as log:
        log.create_topic("t", compact=plait.Compaction(dirty_ratio=0))
        log.append("t", b"at the cut", key=b"k")
        just_after_the_cut(monkeypatch, supersede)
        first = vault.take(log)
        wait_until(lambda: values(log, "t") == [b"after the cut"])
        assert borrowed(vault.take(log))
    with vault.restored(first.name) as restored:
        assert values(restored, "t") == [b"at the cut"]
    with vault.restored(compact_after_seconds=0.01) as restored:
        wait_until(lambda: values(restored, "t") == [b"after the cut"])


def test_a_log_that_was_rolled_back_shares_nothing_with_the_history_that_it_lost(tmp_path, vault):
    with open_log(tmp_path / "data") as log:
        log.append("t", b"both")
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    with open_log(tmp_path / "data") as log:
        log.append("t", b"lost")
        vault.take(log)
    with open_log(tmp_path / "copy") as log:
        log.append_many("t", [b"one", b"two"])
        vault.take(log)
    with vault.restored() as restored:
        assert values(restored, "t") == [b"both", b"one", b"two"]


def test_a_producer_that_retries_across_a_restore_is_not_duplicated(log, vault):
    log.create_topic("t")
    sent = batch(b"once", producer=7, sequence=0)
    with RawClient(log.address) as raw:
        assert raw.produce("t", sent).error_code == Code.NONE
    vault.take(log)
    with vault.restored() as restored, RawClient(restored.address) as raw:
        assert raw.produce("t", sent).base_offset == 0
        assert values(restored, "t") == [b"once"]


def test_a_transaction_that_is_open_at_the_cut_aborts_and_the_next_backup_has_its_outcome(log, vault):
    log.create_topic("t")
    producer = transactional(Confluent(log.address))
    write(producer, b"aborted")
    producer.abort_transaction(30)
    write(producer, b"open")
    log.append("t", b"plain")
    first = vault.take(log)
    producer.commit_transaction(30)
    vault.take(log)
    with vault.restored(first.name) as restored:
        assert values(restored, "t") == [b"plain"]
    with vault.restored() as restored:
        assert values(restored, "t") == [b"open", b"plain"]


def test_a_producer_that_outlives_the_restore_cannot_commit_what_was_open(tmp_path, vault, monkeypatch):
    monkeypatch.setattr("plait.machines.judge.LOOK_SECONDS", 3600)  # its commit comes first
    with plait.open(tmp_path / "data", listen="127.0.0.1:0") as log:
        address = log.address
        log.create_topic("t")
        producer = transactional(Confluent(address))
        write(producer, b"before the cut")
        vault.take(log)
        producer.produce("t", b"after the cut")
        assert producer.flush(30) == 0
    vault.restore(tmp_path / "restored")
    with plait.open(tmp_path / "restored", listen=address), pytest.raises(KafkaException):
        producer.commit_transaction(30)
    monkeypatch.undo()
    with plait.open(tmp_path / "restored") as log:
        assert values(log, "t") == []


def test_fences_and_ids_pass_all_that_were_given_after_the_cut(log, vault):
    with log.lock("held").hold() as old:
        vault.take(log)
    fences, ids = [], []

    def use(client):
        for space in (client, client.namespace("later")):
            with space.lock("held").hold(timeout=1) as held:
                fences.append(held.fence)
        ids.append(client.ids("ids").next())

    use(log)
    for _ in range(2):
        with vault.restored() as restored:
            with pytest.raises(plait.LockLost):
                restored.map("m").put("k", 1, fence=old.fence)
            use(restored)
    assert fences[0::2] == sorted(set(fences[0::2])) and fences[1::2] == sorted(set(fences[1::2]))
    assert ids == sorted(set(ids)) and max(fences) < 1 << 63


def test_a_job_goes_on_from_its_state_at_the_cut(log, vault):
    append(log, "in", events(range(0, 15_000, 100)))
    with working(counting(), log):
        settled(log, 150)
        vault.take(log)
    with vault.restored() as restored, working(counting(), restored):
        append(restored, "in", events(range(15_000, 20_100, 100)))
        wait_until(lambda: len(rows_of(restored, "out")) >= 2)
        assert [(row["window_start"], row["n"]) for row in rows_of(restored, "out")] == [
            (0, 100),
            (10_000, 100),
        ]


def test_a_worker_keeps_up_its_heartbeat_while_its_trims_wait_for_a_backup(log, monkeypatch):
    monkeypatch.setattr("plait.streams.steward.TIDY_SECONDS", 0)
    monkeypatch.setattr("plait.log.backups.BACKUP_HOLD_SECONDS", 3600)
    beat, trim, beats, trims = Board.beat, log.trim, [], []
    monkeypatch.setattr(Board, "beat", lambda *args: (beats.append(None), beat(*args))[1])

    def counted_trim(*args, **options):
        trims.append("began")
        trim(*args, **options)
        trims.append("ended")

    async def call(request):
        async with plait.aconnect(log.address) as client:
            await client._channel().call(request)

    monkeypatch.setattr(log, "trim", counted_trim)
    asyncio.run(call(HoldForBackup(1, 0, True)))
    append(log, "in", events(range(0, 25_000, 100)))
    with working(counting(), log):
        settled(log, 250)
        append(log, "in", events([50_000]))

        def beats_during_one_trim():
            before = len(trims), len(beats)
            wait_until(lambda: len(beats) >= before[1] + 3, seconds=10)
            return trims[-1:] == ["began"] and len(trims) == before[0]

        wait_until(beats_during_one_trim)
        waiting = len(trims)
        asyncio.run(call(ReleaseBackup(1)))
        wait_until(lambda: len(trims) > waiting)


def test_removals_wait_for_the_held_records_only_and_not_for_a_dead_backup(log, vault, monkeypatch):
    monkeypatch.setattr("plait.log.backups.BACKUP_HOLD_SECONDS", 1)
    positions = log.append_many("t", [b"copied", b"held"])

    async def die_holding():
        async with plait.aconnect(log.address) as client:
            await client._channel().call(HoldForBackup(1, positions[1], True))

    began = time.monotonic()
    asyncio.run(die_holding())
    log.trim("t", before=positions[1])
    refused = pytest.raises(plait.Unavailable, match="a backup is still copying topic 't'")
    with plait.connect(log.address, timeout=0.2) as hasty, refused:
        hasty.delete_topic("t")
    log.trim("t", before=log.tail())
    assert time.monotonic() - began >= 1 and values(log, "t") == []


def test_a_backup_whose_hold_lapses_takes_a_new_cut(log, vault, monkeypatch):
    monkeypatch.setattr("plait.log.backups.BACKUP_HOLD_SECONDS", 0.3)
    monkeypatch.setattr(taking, "RETRY_SECONDS", 0)
    log.create_topic("t", compact=True)
    log.append("t", b"trimmed", key=b"k")
    just_after_the_cut(monkeypatch, lambda: log.trim("t", before=log.append("t", b"later", key=b"k")))
    vault.take(log)
    with vault.restored() as restored:
        assert values(restored, "t") == [b"later"]
