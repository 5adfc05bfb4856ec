"""The calls under "The log", against a real server in this process."""

import asyncio
import gc
import math
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import pytest
from kafka.partitioner import murmur2

import plait
from plait.client.inbox import GATHER_BYTES, Inbox
from plait.client.outbox import MAX_TICK_SECONDS
from plait.client.values import MAX_RECORD_BYTES
from tests.embedded import open_log
from tests.servers import wait_until


@pytest.fixture
def log(plait_log):
    return plait_log


def test_a_record_reads_back_whole(log):
    log.create_topic("orders", partitions=8)
    position = log.append("orders", "värde", key=b"k", headers={"a": b"b", "c": "d", "e": None}, timestamp=5)
    record = log.record_at(position)
    assert (record.position, record.topic, record.partition) == (position, "orders", position.partition)
    assert (record.offset, record.key, record.value) == (position.offset, b"k", "värde".encode())
    assert (record.headers, record.timestamp) == ({"a": b"b", "c": b"d", "e": None}, 5)
    assert position.shard == log.describe_topic("orders").partitions[position.partition].shard
    assert list(log.read("orders")) == [record]
    copy = pickle.loads(pickle.dumps(position))
    assert (copy, copy.partition, copy.offset) == (position, position.partition, position.offset)
    assert log.tail() == position + 1


def test_empty_and_null_values_stay_apart(log):
    log.append_many("t", [b"", None, ""], keys=[None, b"", "k"])
    assert [(record.key, record.value) for record in log.read("t")] == [(None, b""), (b"", None), (b"k", b"")]


def test_positions_rise_across_topics_and_shards(log):
    log.create_topic("a", partitions=4)
    positions = [log.append("ab"[n % 2], b"x", partition=0 if n % 2 else n // 2 % 4) for n in range(40)]
    assert positions == list(range(40))
    assert len({position.shard for position in positions}) == 4
    assert [record.position for record in log.read("b", "a")] == positions
    assert [record.position for record in log.read("b", start=10)] == positions[11::2]


@pytest.mark.parametrize("wrap", [list, iter])
def test_append_many_gives_each_record_its_position_and_partition(log, wrap):
    log.create_topic("t", partitions=7)
    values = [b"%d" % number * (1 + number % 50) for number in range(20_000)]
    keys = [b"key-%d" % (number % 300) for number in range(20_000)]
    positions = log.append_many("t", wrap(values), keys=wrap(keys))
    records = {record.position: record for record in log.read("t")}
    assert [records[position].value for position in positions] == values
    assert all(record.partition == (murmur2(record.key) & 0x7FFFFFFF) % 7 for record in records.values())
    assert all(positions[start::300] == sorted(positions[start::300]) for start in range(300))


def test_records_without_keys_keep_their_order(log):
    log.create_topic("t", partitions=8)
    sent = [log.send("t", b"%d" % number) for number in range(5000)]
    log.append_many("t", [b"%d" % number for number in range(5000, 9000)])
    log.append("t", b"9000")
    assert [int(record.value) for record in log.read("t")] == list(range(9001))
    assert [delivery.result() for delivery in sent] == list(range(5000))


def test_keyed_sends_get_their_own_positions_and_keep_their_order(log):
    log.create_topic("t", partitions=5)
    options = [{}, {}, {}, {"headers": {"a": "b"}}, {"timestamp": 5}, {"partition": 2}, {"key": None}]
    sent = [
        log.send("t", b"%d" % n, **{"key": b"%d" % (n % 11), **options[n // 40 % 7]}) for n in range(3000)
    ]
    called = []
    sent[-1].add_done_callback(called.append)
    log.flush()
    assert all(delivery.done() for delivery in sent)
    records = {record.position: record for record in log.read("t")}
    positions = [delivery.result() for delivery in sent]
    assert [int(records[position].value) for position in positions] == list(range(3000))
    assert all((p.partition, p.offset) == (records[p].partition, records[p].offset) for p in positions)
    for partition in range(5):
        numbers = [int(record.value) for record in records.values() if record.partition == partition]
        assert numbers == sorted(numbers)
    assert called == [sent[-1]]


@pytest.mark.parametrize("keys", [None, [b"%d" % (number % 7) for number in range(300)]])
def test_batches_hold_the_same_as_records(log, keys):
    log.create_topic("t", partitions=3)
    positions = log.append_many("t", [b"%03d" % number for number in range(300)], keys)
    assert [log.record_at(position).value for position in positions[::50]] == [
        b"%03d" % n for n in range(0, 300, 50)
    ]
    records = list(log.read("t", start=17))
    [batch] = log.read_batches("t", start=17)
    assert (len(batch), list(batch)) == (283, records)
    for field in ("position", "topic", "partition", "offset", "key", "value", "timestamp"):
        assert getattr(batch, field + "s") == [getattr(record, field) for record in records]


def test_a_reader_gives_each_record_once_however_it_is_shared(tmp_path):
    async def share_among_tasks():
        async with plait.aconnect(log.address) as client:
            reader = client.read("t")

            async def take():
                return [record.position async for record in reader]

            return await asyncio.gather(take(), take(), take())

    with open_log(tmp_path, page_bytes=1) as log:
        for _ in range(50):
            log.append_many("t", [b"x"] * 70)
        reader = log.read("t")
        nested = [[first.position, *(r.position for r in islice(reader, 99))] for first in reader]
        reader = log.read("t")
        with ThreadPoolExecutor(3) as pool:
            threads = list(pool.map(lambda _: [record.position for record in reader], range(3)))
        for shares in (nested, threads, asyncio.run(share_among_tasks())):
            assert sorted(position for share in shares for position in share) == list(range(3500))


def test_thousands_of_calls_at_once_take_turns(log):
    async def main():
        async with plait.aconnect(log.address) as client:
            return await asyncio.gather(*(client.record_at(0) for _ in range(6000)))

    log.append("t", b"x")
    assert {record.value for record in asyncio.run(main())} == {b"x"}


@pytest.mark.parametrize("closer", ["two threads", "a callback", "the garbage collector"])
def test_whoever_closes_the_client_it_flushes_first(tmp_path, closer):
    client = plait.open(tmp_path)
    sent = [client.send("t", bytes(1000)) for _ in range(3000)]
    if closer == "two threads":
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(plait.Log.close, [client] * 2))
    elif closer == "a callback":
        sent[0].add_done_callback(lambda _: client.close())
    else:
        client = None
        gc.collect()
    assert [delivery.result(30) for delivery in sent] == list(range(3000))

    def reopened():
        with suppress(plait.Unavailable), plait.open(tmp_path) as again:
            return again.tail()

    assert wait_until(reopened) == 3000


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_closing_does_not_scan_the_tasks_of_other_threads(tmp_path, monkeypatch):
    def scan(loop=None):
        raise RuntimeError("Set changed size during iteration")  # as it does beside a busy loop

    monkeypatch.setattr(asyncio.tasks, "all_tasks", scan)
    monkeypatch.setattr(asyncio, "all_tasks", scan)
    with plait.open(tmp_path) as log:
        log.subscribe("t").poll(0)
        log.send("t", b"x")
    with plait.open(tmp_path) as log:
        assert [record.value for record in log.read("t")] == [b"x"]


def test_closing_during_append_many_says_what_was_stored(log):
    def values():
        yield from [bytes(1000)] * 3000
        client.close()
        yield from [bytes(1000)] * 3000

    client = plait.connect(log.address)
    with pytest.raises(plait.Error) as raised:
        client.append_many("t", values())
    assert isinstance(raised.value, plait.PartlyAppended)
    assert [p for p in raised.value.positions if p is not None] == list(range(log.tail())) != []


def test_a_task_can_await_a_blocking_clients_send(log):
    async def main():
        return await asyncio.wait_for(asyncio.gather(*(log.send("t", b"x") for _ in range(100))), 20)

    assert asyncio.run(main()) == list(range(100))


def test_a_read_ends_at_the_tail_as_of_the_call(log):
    log.append("t", b"before")
    reader = log.read("t")
    log.append("t", b"after")
    assert [record.value for record in reader] == [b"before"]


def test_a_subscription_waits_for_its_topic_and_ends_with_the_client(log):
    with ThreadPoolExecutor() as pool:
        with plait.connect(log.address) as follower:
            subscription = follower.subscribe("later")
            first = pool.submit(lambda: [record.value for record in islice(subscription, 2)])
            log.append("other", b"x")
            log.append_many("later", [b"a", b"b"])
            assert first.result(20) == [b"a", b"b"]
            rest = pool.submit(list, subscription)
        assert rest.result(20) == []


def test_expect_offset_lets_one_of_many_racers_win(log):
    def increment(_):
        with plait.connect(log.address) as client:
            offset = won = 0
            while won < 20:
                try:
                    offset = client.append("t", b"%d" % offset, expect_offset=offset).offset + 1
                    won += 1
                except plait.Conflict as conflict:
                    offset = conflict.next_offset

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(4)))
    assert [int(record.value) for record in log.read("t")] == list(range(80))


def test_a_conflict_fails_only_its_own_send_and_flush_reports_it_once(log):
    sent = [log.send("t", b"a"), log.send("t", b"b", expect_offset=9), log.send("t", b"c", expect_offset=1)]
    sent.append(log.send("t", b"d"))
    with pytest.raises(plait.Conflict, match="next offset is 1, not 9"):
        log.flush()
    log.flush()
    assert [record.value for record in log.read("t")] == [b"a", b"c", b"d"]
    assert [type(delivery.exception()) for delivery in sent].count(plait.Conflict) == 1


def test_closing_flushes_and_raises_what_failed(log):
    with pytest.raises(plait.Conflict), plait.connect(log.address) as client:
        client.send("t", b"kept")
        client.send("t", b"refused", expect_offset=5)
    assert [record.value for record in log.read("t")] == [b"kept"]
    with pytest.raises(plait.Invalid, match="closed"):
        client.append("t", b"x")


def test_sends_from_many_threads_each_get_their_own_position(log):
    def pour(thread):
        values = [b"%d %d" % (thread, number) for number in range(5000)]
        return values, [log.send("t", value, key=value if thread % 2 else None) for value in values]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # so that slices are sealed in the middle of a send
    try:
        with ThreadPoolExecutor(4) as pool:
            poured = list(pool.map(pour, range(4)))
        log.flush()
    finally:
        sys.setswitchinterval(interval)
    records = list(log.read("t"))
    assert len(records) == 20_000
    assert all(record.key == (record.value if record.value[0] % 2 else None) for record in records)
    for values, sent in poured:
        positions = [delivery.result() for delivery in sent]
        assert [records[position].value for position in positions] == values
        assert positions == sorted(positions)


def test_calls_from_many_threads_are_batched(log):
    log.append("t", b"x")
    cuts = log.status().cut
    with ThreadPoolExecutor(32) as pool:
        positions = list(pool.map(lambda number: log.append("t", b"%d" % number), range(2000)))
    assert sorted(positions) == list(range(1, 2001))
    assert [log.record_at(positions[number]).value for number in (0, 999, 1999)] == [b"0", b"999", b"1999"]
    assert log.status().cut - cuts < 2000


def test_placement_sees_the_live_shard_map(log):
    def newest_shard(topic, key):
        return max(topic.partitions, key=lambda partition: partition.shard).index

    log.create_topic("t", partitions=10)
    with plait.connect(log.address, placement=newest_shard) as client:
        assert client.append("t", b"x").shard == 3
        added = log.add_shard()
        client.append("t", b"its reply tells of the change")
        assert client.append("t", b"x", key=b"k").shard == added.id


@pytest.mark.parametrize(
    ("placement", "error"), [(lambda *_: 1 // 0, ZeroDivisionError), (lambda *_: 5, plait.NotFound)]
)
def test_a_faulty_placement_fails_the_append(log, placement, error):
    with plait.connect(log.address, placement=placement) as client:
        with pytest.raises(error):
            client.append("t", b"x")
        with pytest.raises(error):
            client.append_many("t", [b"x"])
        assert client.append("t", b"x", partition=0) == 0


def test_shards_come_and_go_without_touching_the_records(log):
    log.create_topic("t", partitions=10)
    before = log.append_many("t", [b"x"] * 100, keys=[b"%d" % number for number in range(100)])
    assert log.add_shard().partitions == 2
    for shard in range(5):
        assert log.finalize_shard(shard).state == "finalized"
    assert [(shard.id, shard.partitions) for shard in log.shards() if shard.state == "open"] == [(5, 10)]
    assert log.append("t", b"y").shard == 5
    assert [record.position for record in log.read()] == [*sorted(before), 100]
    with pytest.raises(plait.NotFound):
        log.finalize_shard(99)


def test_a_writer_follows_a_topic_that_is_made_anew(log):
    with plait.connect(log.address) as writer:
        writer.append("t", b"old", key=b"k")
        log.delete_topic("t")
        log.create_topic("t", partitions=50)
        assert writer.append("t", b"new", key=b"k").partition == (murmur2(b"k") & 0x7FFFFFFF) % 50
        log.delete_topic("t")
        writer.append_many("t", [b"a", b"b"])
    assert [record.value for record in log.read("t")] == [b"a", b"b"]


def test_creating_a_topic_again_is_fine_only_if_it_is_the_same(log):
    assert log.create_topic("t", partitions=2) == log.create_topic("t", partitions=2)
    with pytest.raises(plait.Conflict, match="2 partition"):
        log.create_topic("t", partitions=3)
    with pytest.raises(plait.Conflict):
        log.create_topic("t", partitions=2, exist_ok=False)


def test_a_forgotten_idle_client_carries_on(tmp_path):
    with open_log(tmp_path, producers=1, segment_batches=3) as log, plait.connect(log.address) as other:
        for number in range(0, 60, 6):
            log.append("t", b"%d" % number)
            for step in range(1, 6):
                other.append("t", b"%d" % (number + step))
        assert [int(record.value) for record in log.read("t")] == list(range(60))


def test_a_client_without_a_timeout_waits_out_a_stall(server, caplog):
    with plait.connect(server.address, timeout=math.inf) as log:
        log.append("t", b"before")
        server.kill()
        sent = log.send("t", b"during")
        time.sleep(3 * MAX_TICK_SECONDS)
        server.start()
        assert sent.result(30) and log.counter("c").add(1) == log.available.counter("c").add(1) == 1
    assert "OverflowError" not in caplog.text


def test_the_largest_record_fits(log):
    value = bytes(MAX_RECORD_BYTES)
    positions = [log.append("t", value), *log.append_many("t", [b"x", value, value])]
    assert [len(log.record_at(position).value) for position in positions] == [
        len(value),
        1,
        len(value),
        len(value),
    ]


BAD_CALLS = {
    "too large": (lambda log: log.append("t", bytes(MAX_RECORD_BYTES), key=b"k"), plait.TooLarge),
    "one too large": (lambda log: log.append_many("t", [b"x"] * 9000 + [bytes(9 << 20)]), plait.TooLarge),
    "a number": (lambda log: log.append("t", 5), TypeError),
    "one number": (lambda log: log.append_many("t", [b"x"] * 9000 + [5]), TypeError),
    "one string for many": (lambda log: log.append_many("t", "text"), TypeError),
    "half a character": (lambda log: log.send("t", "\ud800"), plait.Invalid),
    "too few keys": (lambda log: log.append_many("t", [b"a", b"b"], keys=[b"k"]), plait.Invalid),
    "too many keys": (lambda log: log.append_many("t", iter([b"a"]), keys=iter([b"k", b"l"])), plait.Invalid),
    "no such partition": (lambda log: log.append("t", b"x", partition=2), plait.NotFound),
    "negative partition": (lambda log: log.append("t", b"x", partition=-1), plait.Invalid),
    "an offset of which partition": (lambda log: log.append("t", b"x", expect_offset=0), plait.Invalid),
    "a path for a name": (lambda log: log.append("../t", b"x"), plait.Invalid),
    "a reserved name": (lambda log: log.create_topic("t.ordered"), plait.Invalid),
    "a newline in a name": (lambda log: log.send("t\n", b"x"), plait.Invalid),
    "no partitions": (lambda log: log.create_topic("u", partitions=0), plait.Invalid),
    "endless partitions": (lambda log: log.create_topic("u", partitions=1 << 40), plait.TooLarge),
    "a misspelt topic": (lambda log: log.read("tt"), plait.NotFound),
    "a future position": (lambda log: log.record_at(0), plait.NotFound),
}


@pytest.mark.parametrize(("call", "error"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_changes_nothing(log, call, error):
    log.create_topic("t", partitions=2)
    with pytest.raises(error) as raised:
        call(log)
    assert isinstance(raised.value, plait.Error)
    assert log.append("t", b"x") == 0
    assert [topic.name for topic in log.topics()] == ["t"]


@pytest.mark.parametrize("last", [lambda: 5, lambda: len(5)], ids=["yields a number", "raises"])
def test_an_iterator_that_goes_bad_says_what_was_appended(log, last):
    with pytest.raises(plait.PartlyAppended) as raised:
        log.append_many("t", (bytes(1000) if number < 2000 else last() for number in range(2001)))
    assert isinstance(raised.value.__cause__, TypeError)
    assert [p for p in raised.value.positions if p is not None] == [r.position for r in log.read("t")] != []


def test_a_reused_buffer_is_copied(log):
    buffer = bytearray(b"a")
    log.send("t", buffer)
    buffer[0] = ord("b")
    log.append("t", memoryview(buffer))
    assert [record.value for record in log.read("t")] == [b"a", b"b"]


def test_asyncio_has_the_same_calls(log):
    async def main():
        async with plait.aconnect(f"127.0.0.1:1,{log.address}") as client:
            subscription = client.subscribe("t")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(subscription), 0.05)
            positions = await asyncio.gather(*(client.append("t", b"%d" % number) for number in range(1000)))
            assert positions == list(range(1000))
            assert await (await client.send("t", b"1000")) == 1000
            assert await client.append_many("t", [b"1001"]) == [1001]
            assert [int((await anext(subscription)).value) for _ in range(1002)] == list(range(1002))
            reader = client.read_batches("t")
            await client.append("t", b"too late")
            assert sum([len(batch) async for batch in reader]) == 1002
            assert (await client.status()).cut < 20

    asyncio.run(main())
    public = {name for name in vars(plait.AsyncLog) if not name.startswith("_")}
    assert public - {"open"} == {name for name in vars(plait.Log) if not name.startswith("_")}


def test_cancelling_appends_harms_no_others(log):
    async def main():
        async with plait.aconnect(log.address) as client:
            tasks = [asyncio.create_task(client.append("t", b"%d" % number)) for number in range(300)]
            for task in tasks[::3]:
                await asyncio.sleep(0)
                task.cancel()
            return await asyncio.gather(*tasks, return_exceptions=True)

    outcomes = asyncio.run(main())
    stored = {int(record.value): record.position for record in log.read("t")}
    assert all(stored[number] == outcomes[number] for number in range(300) if number % 3)
    assert len(stored) == log.tail()


def test_importing_plait_loads_only_the_client():
    modules = subprocess.check_output(
        [sys.executable, "-c", "import plait, sys; print(*sys.modules)"], text=True
    )
    assert not {"plait.server", "plait.log", "kafka", "rich", "cyclopts"} & set(modules.split())


def test_appends_that_are_gathered_behind_a_great_backlog_still_fit_a_batch():
    inbox, value = Inbox(lambda: None, gather=True), bytes(20_000)
    for _ in range(10_000):  # as from so many tasks, none of which waits for room
        inbox.put_record("t", value, None, None, None, None, None, False)
    assert GATHER_BYTES < max(piece.size for piece in inbox.take(0)) <= MAX_RECORD_BYTES // 4


def test_keys_from_an_iterator_may_share_a_buffer(plait_log):
    def keys():
        buffer = bytearray(1)
        for buffer[0] in b"abc":
            yield buffer

    plait_log.append_many("t", ["1", "2", "3"], keys())
    with plait_log.transaction() as tx:
        tx.append_many("t", ["1", "2", "3"], keys())
    assert [record.key for record in plait_log.read("t")] == [b"a", b"b", b"c"] * 2


@pytest.mark.parametrize("headers", [("id", "42"), ["content-type"], "ab", [5], [("a", "b", "c")]])
def test_headers_that_are_not_pairs_are_refused(plait_log, headers):
    with pytest.raises(plait.WrongType, match="is no pair"):
        plait_log.append("t", "value", headers=headers)
