"""What a reader offers to those who gather records themselves."""

import asyncio

import pytest

import plait
from plait.client.transaction import Appends
from plait.log.ordered_reads import OrderedReader
from plait.server import pages
from tests.servers import wait_until


def test_a_read_stops_before_its_end(plait_log):
    positions = plait_log.append_many("t", [b"%d" % n for n in range(100)])
    assert [r.position for r in plait_log.read("t", start=positions[3], end=positions[7])] == positions[3:7]
    assert [p for b in plait_log.read_batches("t", end=1 << 40) for p in b.positions] == positions
    assert not list(plait_log.read("t", start=positions[7], end=positions[3]))


def test_polling_gives_up_in_time_and_loses_nothing(plait_log):
    plait_log.append_many("t", [bytes(1000)] * 5000)
    reader, count = plait_log.subscribe_batches("t"), 0
    while reader.behind:
        count += len(reader.poll(30))
    assert count == 5000
    assert reader.poll(0.05) is None
    position = plait_log.append("t", b"more")
    assert reader.poll(30).end == position + 1
    reader.close()
    with pytest.raises(StopIteration):
        reader.poll(30)


@pytest.mark.parametrize("group", [None, "g"])
def test_polling_without_waiting_gets_what_has_come(plait_log, group):
    reader = plait_log.subscribe("t", group=group)
    for value in b"first", b"second":
        plait_log.append("t", value)
        got = []
        wait_until(lambda got=got: got.append(reader.poll(0)) or got[-1])
        assert got[-1].value == value
    assert reader.poll(0) is None


def test_a_batch_splits_by_partition(plait_log):
    plait_log.create_topic("t", partitions=2)
    for n in range(4):
        plait_log.append("t", b"%d" % n, partition=n % 2)
    [batch] = plait_log.read_batches("t")
    values = {place: part.values for place, part in batch.by_partition().items()}
    assert values == {("t", 0): [b"0", b"2"], ("t", 1): [b"1", b"3"]}


def test_a_subscriber_is_not_woken_for_a_transaction_that_is_about_to_commit(plait_log, monkeypatch):
    monkeypatch.setattr(pages, "COMMIT_WAIT_SECONDS", 30)  # however slow this machine is
    plait_log.append("t", b"first")
    reader, page, seen = plait_log.subscribe("t"), OrderedReader.page, []
    assert reader.poll(30).value == b"first"

    async def noted(*given, **options):
        seen.append(await page(*given, **options))
        return seen[-1]

    monkeypatch.setattr(OrderedReader, "page", noted)
    assert reader.poll(0.05) is None
    plait_log.append("other", b"which its cursor has yet to pass")
    with plait_log.transaction() as tx:
        tx.append("t", b"second")
    assert reader.poll(30).value == b"second"
    assert [len(page.spans) for page in seen if page] == [1]


def test_a_commit_that_stalls_holds_readers_up_only_for_its_own_limit(plait_log, monkeypatch):
    send, passed = Appends._send, []

    async def stall(appends, writer):
        positions = await send(appends, writer)
        await asyncio.to_thread(plait_log.append, "t", b"after")
        passed.append(await asyncio.to_thread(plait_log.subscribe("t").poll, 8))
        return positions

    monkeypatch.setattr(Appends, "_send", stall)
    with pytest.raises(plait.Unavailable, match="too long"), plait_log.transaction() as tx:
        tx.commit_within(1)
        tx.append("t", b"never")
    assert passed[0].value == b"after"
