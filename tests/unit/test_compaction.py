"""Compacted topics, and the removal of aborted batches, on a single server."""

import os
import time
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import chain
from random import Random

import pytest

import plait
from plait import Compaction
from plait.cli.export import Range
from plait.cli.progress import Progress
from plait.errors import NotNow
from plait.log import watermarks
from plait.log.holdings import Holdings
from plait.log.ledger import Ledger
from plait.log.log import Log
from plait.log.verify import verify
from plait.runtime.disk import LocalDisk
from plait.storage.store import Store
from tests.embedded import open_log, stored_bytes
from tests.servers import wait_until

EAGER = Compaction(dirty_ratio=0, max_lag_ms=1)
QUICK = {"compact_after_seconds": 0.05}


def pairs(log, topic="t", **where):
    return [(record.key, record.value) for record in log.read(topic, **where)]


def abort(log, topic, values, keys=None):
    with pytest.raises(plait.Conflict), log.transaction() as tx:
        tx.append_many(topic, values, keys)
        tx.append("refusing", b"", expect_offset=1 << 40)


def verified(data):
    with closing(LocalDisk(data)) as disk:
        return verify(disk)


def on_disk(data, text):
    while True:
        with suppress(FileNotFoundError):
            return any(text in path.read_bytes() for path in data.iterdir())


@pytest.fixture
def states(monkeypatch):
    """Those of the servers in this process."""
    made, original = [], Ledger.__init__
    monkeypatch.setattr(Ledger, "__init__", lambda *call: made.append(call[-1]) or original(*call))
    return made


@pytest.fixture
def rewrites(monkeypatch):
    runs, original = [], Store.replace
    monkeypatch.setattr(Store, "replace", lambda *call: runs.append(call[-1]) or original(*call))
    return runs


@pytest.mark.parametrize("seed", range(5))
def test_what_is_left_is_what_a_naive_model_keeps(tmp_path, seed):
    random, written = Random(seed), {}
    names = [random.randbytes(random.choice([0, 1, 23, 24, 200])) for _ in range(60)]
    limits = QUICK | {
        "compaction_keys": random.choice([15, 1000]),
        "segment_batches": random.choice([5, 1000]),
        "block_bytes": random.choice([100, 1 << 20]),
        "page_batches": random.choice([2, 1000]),
    }
    tombstone_ms = 0 if seed % 2 else 1 << 40

    def expected():
        latest = {key: position for position, (key, _) in sorted(written.items())}
        kept = [(position, *written[position]) for position in sorted(latest.values())]
        return [record for record in kept if record[2] is not None or tombstone_ms]

    def found(log, **where):
        return [(record.position, record.key, record.value) for record in log.read("t", **where)]

    for _ in range(2):
        with open_log(tmp_path, **limits) as log:
            log.create_topic("t", 3, compact=Compaction(tombstone_ms, dirty_ratio=0))
            for _ in range(12):
                keys = random.choices(names, k=random.choice([1, 5, 70]))
                values = [random.choice([None, b"", random.randbytes(9), bytes(300)]) for _ in keys]
                if random.random() < 0.2:
                    abort(log, "t", values, keys)
                    continue
                written.update(zip(log.append_many("t", values, keys), zip(keys, values)))  # noqa: B905
                log.append("other", b"x")
                time.sleep(random.choice([0, 0.03]))
                now = found(log)
                assert all(written[position] == (key, value) for position, key, value in now)
                assert set(now) >= set(expected())
            wait_until(lambda: found(log) == expected())
            for start in random.sample(range(log.tail()), 8):
                assert found(log, start=start) == [record for record in expected() if record[0] >= start]
            others = len(pairs(log, "other"))
            assert others == log.describe_topic("other").partitions[0].end_offset
    assert verified(tmp_path).damage == []


def test_a_thinned_batch_keeps_all_about_its_records(tmp_path):
    with open_log(tmp_path, **QUICK) as log:
        log.create_topic("t")
        for number, key in enumerate(b"abacbdd"):
            log.send("t", b"%d" % number, key=bytes([key]), headers={"h": b"%d" % number}, timestamp=number)
        log.flush()
        log.append("t", b"keyless")
        before = list(log.read("t"))
        log.configure_topic("t", compact=EAGER)
        kept = [before[number] for number in (2, 3, 4, 6, 7)]
        wait_until(lambda: list(log.read("t", start=0)) == kept)
        [batch] = log.read_batches("t", start=3)
        assert (len(batch), batch.positions, batch.offsets) == (4, [3, 4, 6, 7], [3, 4, 6, 7])
        assert (batch.keys, batch.topics, batch.partitions) == ([b"c", b"b", b"d", None], ["t"] * 4, [0] * 4)
        assert batch.values == [record.value for record in kept[1:]]
        assert log.record_at(6) == before[6]
        with pytest.raises(plait.Trimmed):
            log.record_at(5)
        assert next(log.read("t", start=datetime.fromtimestamp(0.005, UTC))) == before[6]
    assert verified(tmp_path).records == len(kept)


@pytest.mark.parametrize("known_by", ["the sweep", "its declaration", "the export"])
def test_a_read_that_a_sweep_overtakes_misses_no_key(tmp_path, monkeypatch, states, known_by):
    if known_by == "the sweep":
        monkeypatch.setattr(watermarks, "declare", lambda *_: None)
    elif known_by == "its declaration":
        monkeypatch.setattr(Holdings, "note_sweep", lambda *_: None)
    keys = [b"%d" % number for number in range(10)]
    with open_log(tmp_path, **QUICK, page_batches=1) as log:
        log.create_topic("t", compact=EAGER)
        for key in keys:
            log.append("t", b"old", key=key)
        tail, whole = log.tail(), log.read("t")
        export = Range(log, ["t"], None, tail, True, False, Progress(wanted=False))
        if known_by == "the export":
            whole = chain.from_iterable(export.batches(""))
        fixed, first = log.read("t", end=tail), next(whole)
        last = log.append_many("t", [b"new"] * 9, keys[1:])[-1]
        wait_until(lambda: len(pairs(log)) == 10)
        if known_by == "its declaration":
            wait_until(lambda: watermarks.sweep_of(states[-1].topics["t"], 0).below > last)
        assert {record.key: record.value for record in [first, *whole]} == dict(pairs(log))
        assert all(record.position < tail for record in fixed)
        assert export.end == (last + 1 if known_by == "the export" else tail)


def test_no_reader_is_handed_an_empty_batch(tmp_path):
    with open_log(tmp_path, **QUICK, page_batches=1) as log:
        log.create_topic("t", compact=EAGER)
        log.append_many("t", [b"1", b"2"], [b"a", b"b"])
        log.append("t", b"3", key=b"b")
        wait_until(lambda: len(pairs(log)) == 2)
        assert [batch.values for batch in log.read_batches("t", start=1)] == [[b"3"]]
        with log.subscribe("t", group="g", start=1) as reader:
            assert next(reader).value == b"3"
        assert [offset.lag for offset in log.describe_group("g").offsets] == [0]


def test_young_records_and_fresh_tombstones_stay(tmp_path):
    with open_log(tmp_path, **QUICK) as log:
        log.create_topic("young", compact=Compaction(min_lag_ms=3_600_000, dirty_ratio=0))
        log.create_topic("t", compact=EAGER)
        for topic in ("young", "t"):
            log.append_many(topic, [b"old", None], [b"k", b"k"])
        wait_until(lambda: pairs(log) == [(b"k", None)])
        time.sleep(0.3)
        assert (len(pairs(log, "young")), len(pairs(log))) == (2, 1)
        log.configure_topic("t", compact=Compaction(tombstone_ms=100))
        wait_until(lambda: pairs(log) == [])
        assert log.append("t", b"new", key=b"k").offset == 2


def test_a_little_that_is_new_waits_for_the_dirty_ratio_or_the_greatest_lag(tmp_path, rewrites):
    keys = [b"%d" % number for number in range(1000)]
    with open_log(tmp_path, **QUICK) as log:
        log.create_topic("t", compact=True)
        log.append_many("t", keys * 2, keys * 2)
        wait_until(lambda: len(pairs(log)) == 1000)
        log.append("t", b"new", key=b"0")
        time.sleep(0.4)
        assert (len(pairs(log)), len(rewrites)) == (1001, 1)
        log.configure_topic("t", compact=Compaction(max_lag_ms=100))
        wait_until(lambda: len(pairs(log)) == 1000)


def test_a_large_shared_file_is_not_rewritten_again_and_again_for_a_few_bytes(tmp_path, rewrites):
    with open_log(tmp_path, **QUICK) as log:
        log.create_topic("t", compact=True)
        log.append("large", bytes(4 << 20))
        for _ in range(40):
            log.append_many("t", [b"x"] * 10, [b"k"] * 10)
            time.sleep(0.01)
        wait_until(lambda: rewrites)
        time.sleep(0.3)
        assert len(rewrites) == 1


def test_space_comes_back_and_what_is_left_is_merged(tmp_path):
    with open_log(tmp_path, **QUICK, segment_bytes=1 << 20) as log:
        log.create_topic("t")
        for number in range(10):
            log.append_many("t", [os.urandom(1024)] * 1000, [b"%d" % number] * 1000)
        log.configure_topic("t", compact=True)
        wait_until(lambda: stored_bytes(tmp_path) < 1 << 20 and len(list(tmp_path.glob("*.run"))) == 1)
        assert [record.offset for record in log.read("t")] == list(range(999, 10_000, 1000))


def test_a_trim_into_a_gap_goes_no_further_than_was_asked(tmp_path):
    with open_log(tmp_path, **QUICK) as log:
        log.create_topic("t", compact=EAGER)
        for number, key in enumerate([b"once", *[b"often"] * 9]):
            log.append("t", b"%d" % number, key=key)
        wait_until(lambda: len(pairs(log)) == 2)
        log.trim("t", before=5)
        assert pairs(log) == pairs(log, start=5) == [(b"often", b"9")]
        with pytest.raises(plait.Trimmed):
            pairs(log, start=4)


@pytest.mark.parametrize("limits", [{"abort_seconds": 0.1}, {"aborts": 1}])
def test_aborted_batches_leave_the_disk_and_are_then_forgotten(tmp_path, states, limits):
    with open_log(tmp_path, **limits) as log:
        state = states[-1]
        for _ in range(2):
            log.append("t", b"kept")
            abort(log, "t", [b"withdrawn"])
        wait_until(lambda: state.aborts_forgotten == 2)
        assert not (state.aborted or on_disk(tmp_path, b"withdrawn"))
        assert pairs(log) == [(None, b"kept")] * 2
        cut = state.head.cut
        time.sleep(0.3)
        assert state.head.cut == cut


def test_a_machines_trims_do_not_have_a_file_rewritten_for_a_few_bytes(
    tmp_path, states, rewrites, monkeypatch
):
    monkeypatch.setattr("plait.machines.host.SNAPSHOT_AFTER_BYTES", 2000)
    with open_log(tmp_path, dead_data_seconds=0.05) as log:
        state = states[-1]
        log.append("t", bytes(1 << 20))
        log.append_many("t", [b"x"] * 1000)
        with log.subscribe("t", group="g") as reader:
            while not any(topic.internal and topic.removal.cut for topic in state.topics.values()):
                next(reader)
                reader.commit()
        time.sleep(0.4)
        assert rewrites == []


def test_a_record_without_a_key_fails_alone(plait_log):
    plait_log.create_topic("t", compact=True)
    sent = [plait_log.send("t", b"v", key=key) for key in (b"a", None, b"b")]
    assert [isinstance(future.exception(), plait.Invalid) for future in sent] == [False, True, False]
    assert [record.key for record in plait_log.read("t")] == [b"a", b"b"]


def test_a_commit_supersedes_nothing_until_kafkas_readers_can_see_it(tmp_path, monkeypatch):
    async def refuse(*_, commit):
        raise NotNow("the sequencer is away", "sequencer")

    def replace_it(tx):
        tx.map("m").put("k", 1)
        tx.append("t", b"new", key=b"k")

    with open_log(tmp_path, **QUICK) as log:
        for topic in ("witness", "t"):
            log.create_topic(topic, compact=EAGER)
        log.append("t", b"old", key=b"k")
        with monkeypatch.context() as outage:
            outage.setattr(Log, "end", refuse)  # so the stable offset stays below the new record
            log.atomically(replace_it)
            for _ in range(2):
                log.append_many("witness", [b"1", b"2"], [b"k", b"k"])
                wait_until(lambda: len(pairs(log, "witness")) == 1)
            assert pairs(log) == [(b"k", b"old"), (b"k", b"new")]
        wait_until(lambda: pairs(log) == [(b"k", b"new")])
