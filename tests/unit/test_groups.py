"""`subscribe(group=)`, and the calls that manage groups."""

import asyncio
import gc
from datetime import UTC, datetime
from itertools import islice

import pytest

import plait
from plait.client import group_reading
from plait.client.assignors import ranges, round_robin
from plait.client.membership import Membership
from plait.log.ordered_reads import OrderedReader
from tests.servers import wait_until


@pytest.fixture
def log(plait_log):
    plait_log.create_topic("t", 4)
    for n in range(20):
        plait_log.append("t", b"%d" % n, partition=n * 7 % 4, timestamp=1000 * n)
    return plait_log


def take(log, count, **options):
    with log.subscribe("t", group="g", **options) as records:
        return [int(record.value) for record in islice(records, count)]


def test_a_member_that_cannot_commit_as_it_leaves_says_why(log, monkeypatch, caplog):
    monkeypatch.setattr(group_reading, "LEAVE_SECONDS", 0.01)
    monkeypatch.setattr(Membership, "commit", lambda *_: asyncio.sleep(60))
    take(log, 1)
    assert "group g may repeat some records: no answer" in caplog.messages


def test_a_member_reads_in_total_order_and_the_next_goes_on(log):
    assert take(log, 7) + take(log, 6) == list(range(13))
    group = log.describe_group("g")
    assert (group.state, group.members, group.lag) == ("Empty", [], 7)
    with log.subscribe_batches("t", group="g") as batches:
        assert next(batches).values == [b"%d" % n for n in range(13, 20)]
    assert log.describe_group("g").lag == 0


def test_the_record_in_hand_at_an_exception_comes_again(log):
    with pytest.raises(ZeroDivisionError), log.subscribe("t", group="g") as records:
        for record in records:
            1 / (int(record.value) - 5)
    assert take(log, 1) == [5]


def test_a_reader_that_is_dropped_or_outlives_its_client_leaves_the_group(log):
    for record in log.subscribe("t", group="g"):
        if record.value == b"3":
            break
    gc.collect()
    wait_until(lambda: not log.describe_group("g").members, seconds=5)
    with plait.connect(log.address) as other:
        records = other.subscribe("t", group="g")
        assert [record.value for record in islice(records, 2)] == [b"3", b"4"]
    assert (log.describe_group("g").members, list(records), take(log, 1)) == ([], [], [4])


def test_start_is_only_for_partitions_that_the_group_has_never_read(log):
    assert take(log, 2, start=10) + take(log, 2, start=0) == [10, 11, 12, 13]


def test_a_group_is_reset_and_deleted_only_while_it_is_empty(log):
    with log.subscribe("t", group="g") as records:
        next(records)
        for change in (lambda: log.reset_group("g", "t", to=0), lambda: log.delete_group("g")):
            with pytest.raises(plait.Conflict, match="stop them first"):
                change()
    log.reset_group("g", "t", to=datetime.fromtimestamp(14.5, UTC))
    assert take(log, 5) == [15, 16, 17, 18, 19]
    log.reset_group("g", to=3)
    assert take(log, 2) == [3, 4]
    log.delete_group("g")
    with pytest.raises(plait.NotFound, match="no group 'g'"):
        log.describe_group("g")


def test_a_group_behind_a_trim_is_told(log):
    take(log, 8)
    log.trim("t", before=15)
    with pytest.raises(plait.Trimmed):
        take(log, 1)
    assert take(log, 1, skip_removed=True) == [15]


def test_members_that_come_and_go_read_each_record_once(log):
    async def main():
        seen = []

        async def member(client):
            async with client.subscribe("t", "later", group="g") as records:
                async for record in records:
                    seen.append(record.position)

        async def write_until(shares):
            while (
                sorted(sum(map(len, m.partitions.values())) for g in await client.groups() for m in g.members)
                != shares
            ):
                await client.append_many("t", [b"x"] * 20, [b"%d" % n for n in range(20)])
                await asyncio.sleep(0.01)

        async with plait.aconnect(log.address) as client:
            members = [asyncio.create_task(member(client))]
            await write_until([4])
            members.append(asyncio.create_task(member(client)))
            await write_until([2, 2])
            await client.append("later", b"its topic is new")
            await write_until([2, 3])
            members[0].cancel()
            await write_until([5])
            expected = [record.position async for record in client.read()]
            while len(seen) < len(expected):
                await asyncio.sleep(0.01)
        await members[1]
        assert sorted(seen) == expected

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_subscription_that_cannot_work_is_refused_at_once(log):
    for topics, group in [((), "g"), (("t",), ""), (("t",), 3)]:
        with pytest.raises(plait.Invalid):
            log.subscribe(*topics, group=group)


def test_partitions_are_shared_out_as_kafkas_clients_do():
    wishes, counts = {"x": ["a", "b"], "y": ["a", "b"], "z": ["b"]}, {"a": 3, "b": 2}
    assert ranges(wishes, counts) == {"x": {"a": [0, 1], "b": [0]}, "y": {"a": [2], "b": [1]}, "z": {}}
    assert round_robin(wishes, counts) == {"x": {"a": [0, 2]}, "y": {"a": [1], "b": [0]}, "z": {"b": [1]}}


def test_a_topic_that_is_made_anew_is_read_from_its_beginning(log):
    def make_anew():
        log.delete_topic("t")
        log.create_topic("t", 4)
        return log.append_many("t", [b"new"] * 10, partition=0)

    take(log, 20)
    with log.subscribe("t", group="g") as records:
        log.append("t", b"old", partition=0)
        next(records)
        positions = make_anew()
        assert [record.position for record in islice(records, 10)] == positions
        positions = make_anew()  # before the old offsets are committed
    with log.subscribe("t", group="g") as records:
        assert next(records).position == positions[0]


def test_a_start_behind_a_trim_is_an_error(log):
    log.trim("t", before=10)
    with pytest.raises(plait.Trimmed):
        take(log, 1, start=5)
    assert take(log, 1, start=5, skip_removed=True) == [10]


def test_a_group_passes_aborted_records_at_the_end(log):
    with pytest.raises(plait.Conflict), log.transaction() as tx:
        tx.append("t", b"aborted", partition=0)
        tx.append("t", b"refused", partition=1, expect_offset=99)
    with log.subscribe("t", group="g") as records:
        list(islice(records, 20))
        wait_until(lambda: records.poll(0.05) or not log.describe_group("g").lag)
    log.trim("t", before=log.tail())
    log.append("t", b"99", partition=0)
    assert take(log, 1) == [99]


def test_a_member_stays_one_while_it_looks_for_its_place(log, monkeypatch):
    async def slowly(*arguments, **options):
        await asyncio.sleep(4)
        return await find(*arguments, **options)

    find = OrderedReader.position_at_offsets
    monkeypatch.setattr(OrderedReader, "position_at_offsets", slowly)
    monkeypatch.setattr("plait.client.membership.SESSION_MS", 2500)
    assert take(log, 7) == list(range(7))
    assert log.describe_group("g").lag == 13
