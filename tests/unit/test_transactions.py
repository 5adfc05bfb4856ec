"""`log.transaction()`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

import plait
from plait.client import transaction
from plait.client.producer import Producer
from plait.errors import OutOfSequence
from plait.wire import messages


def values(log, *topics):
    return [record.value for record in log.read(*topics)]


def test_records_of_every_kind_commit_together_and_get_their_positions(plait_log):
    plait_log.create_topic("spread", 8)
    keys = [b"%d" % n for n in range(3000)]
    with plait_log.transaction() as tx:
        tx.append("a", "first")
        tx.append_many("spread", keys, keys)
        tx.append("a", b"second", key=b"k", headers={"h": b"v"}, timestamp=5)
        tx.append("a", b"third")
        assert plait_log.topics() == [plait_log.describe_topic("spread")]
    by_position = {record.position: record.value for record in plait_log.read()}
    assert [by_position.pop(position) for position in tx.positions] == [b"first", *keys, b"second", b"third"]
    assert (by_position, values(plait_log, "a")) == ({}, [b"first", b"second", b"third"])
    with pytest.raises(plait.Invalid, match="has ended"):
        tx.append("a", b"late")


def test_a_block_that_raises_sends_nothing(plait_log):
    with pytest.raises(ZeroDivisionError), plait_log.transaction() as tx:
        tx.append("a", b"x")
        tx.append("a", 1 / 0)
    with plait_log.transaction():
        pass
    assert plait_log.tail() == 0


@pytest.mark.parametrize(
    ("options", "error"), [({"expect_offset": 9}, plait.Conflict), ({"partition": 9}, plait.NotFound)]
)
def test_one_refused_record_aborts_the_others(plait_log, options, error):
    with pytest.raises(error), plait_log.transaction() as tx:
        tx.append_many("a", [b"x"] * 100)
        tx.append("b", b"y", **options)
    plait_log.append("a", b"after")
    assert values(plait_log) == [b"after"]
    with pytest.raises(plait.Trimmed, match="aborted"):
        plait_log.record_at(0)


def test_a_read_from_a_time_does_not_begin_at_an_aborted_record(plait_log):
    with pytest.raises(plait.Conflict), plait_log.transaction() as tx:
        tx.append("a", b"aborted", timestamp=9000)
        tx.append("b", b"refused", expect_offset=9)
    assert plait_log.append("a", b"too early", timestamp=1000).offset == 1
    start = datetime.fromtimestamp(5, UTC)
    assert not list(plait_log.read("a", start=start))
    plait_log.append("a", b"late enough", timestamp=5000)
    assert [record.value for record in plait_log.read("a", start=start)] == [b"late enough"]


def test_the_error_is_the_first_one_and_not_what_came_of_it(plait_log, monkeypatch):
    async def main():
        async with plait.aconnect(plait_log.address) as log, log.transaction() as tx:
            tx.append("slow", b"x")
            tx.append("quick", b"y")

    def fail_in_reverse(producer, items):
        for item in reversed(items):
            producer._fail([item], plait.Unavailable("the cause") if item.topic == "quick" else later)

    later = OutOfSequence("a consequence")
    monkeypatch.setattr(Producer, "submit", fail_in_reverse)
    with pytest.raises(plait.Unavailable, match="the cause"):
        asyncio.run(main())


def test_records_in_doubt_leave_no_doubt_about_their_transaction(plait_log, monkeypatch):
    def lose(producer, lane, batch, *_):
        batch.in_doubt = True
        producer._fail_lane(lane, plait.Unavailable("the server is away"))

    monkeypatch.setattr(Producer, "_refused", lose)
    words = "^the transaction was aborted, since its records were not confirmed: the server is away$"
    with pytest.raises(plait.Unavailable, match=words), plait_log.transaction() as tx:
        tx.append("a", b"x", expect_offset=9)
    assert values(plait_log) == []


def test_bad_input_is_refused_at_once_and_leaves_the_transaction_whole(plait_log, monkeypatch):
    monkeypatch.setattr(transaction, "MAX_TRANSACTION_BYTES", 20 << 20)
    with plait_log.transaction() as tx:
        for error, append in [
            (plait.Invalid, lambda: tx.append("no good", b"x")),
            (TypeError, lambda: tx.append_many("a", [b"x", 3])),
            (plait.TooLarge, lambda: tx.append("a", bytes(9 << 20))),
            (plait.TooLarge, lambda: tx.append_many("a", iter(lambda: bytes(1 << 20), None))),
        ]:
            with pytest.raises(error):
                append()
        tx.append("a", b"good")
    assert values(plait_log) == [b"good"]


def test_no_reader_ever_sees_half_a_transaction(plait_log):
    def write(writer):
        for n in range(40):
            with plait_log.transaction() as tx:
                for topic in "ab":
                    tx.append(topic, b"%d.%d" % (writer, n))

    for topic in "ab":
        plait_log.create_topic(topic)
    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, writer) for writer in range(4)]
        while not all(writer.done() for writer in writers):
            assert set(values(plait_log, "a")) <= set(values(plait_log, "b"))
    assert [writer.result() for writer in writers] == [None] * 4
    assert sorted(values(plait_log, "a")) == sorted(values(plait_log, "b"))
    assert len(set(values(plait_log))) * 2 == plait_log.tail() == 320


def test_earlier_sends_stay_ahead_of_it(plait_log):
    for _ in range(30):
        plait_log.send("a", bytes(1 << 20))
    with plait_log.transaction() as tx:
        tx.append("a", b"last")
    assert tx.positions == [30]


def test_a_client_that_stops_before_its_commit_holds_up_only_its_own_topics_and_not_for_long(
    plait_log, monkeypatch
):
    monkeypatch.setattr(transaction, "TIMEOUT_SECONDS", 2)
    stopped, go_on = threading.Event(), threading.Event()

    async def write():
        async with plait.aconnect(plait_log.address) as log:
            channel = log._channel()
            call = channel.call

            async def stop_before_end(request, **options):
                if isinstance(request, messages.End):
                    stopped.set()
                    go_on.wait(60)
                return await call(request, **options)

            channel.call = stop_before_end
            async with log.transaction() as tx:
                await tx.append("a", b"undecided")

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(asyncio.run, write())
        assert stopped.wait(30)
        for topic in "ab":
            plait_log.append(topic, b"behind")
        assert values(plait_log, "b") == values(plait_log, "a") == [b"behind"]
        go_on.set()
        with pytest.raises(plait.Unavailable, match="took too long"):
            writing.result()
    assert values(plait_log, "a") == [b"behind"]
