"""On a single server, a transaction's only batch shares a cut with its verdict."""

import asyncio

import pytest
from msgspec.structs import replace

import plait
from plait.client.partitioner import partitions_for
from plait.errors import NotNow, OutcomeUnknown
from plait.log.producers import forget_idle
from plait.machines.host import Host
from plait.machines.judge import Judge
from plait.machines.objects.service import ObjectService
from plait.server.connection import Connection
from plait.server.native import NativeFront
from plait.storage.limits import Limits


@pytest.fixture
def log(plait_log):
    plait_log.create_topic("t", partitions=4)
    pay(plait_log, "first")  # from now on it knows where the topic and the machine are
    return plait_log


def pay(log, *values, keys=None):
    def work(tx):
        tx.counter("paid").add(1)
        tx.append_many("t", values, keys)
        return tx

    return log.atomically(work).positions


def outcome(log):
    return log.counter("paid").get(), [record.value.decode() for record in log.read("t")]


def test_it_spares_a_cut_unless_the_records_are_for_several_partitions(log):
    def cuts(keys):
        before = log.status().cut
        positions = pay(log, *keys, keys=keys)
        assert [log.record_at(position).value.decode() for position in positions] == keys
        return log.status().cut - before

    assert (cuts(["a", "a"]), cuts(list("abcdefgh"))) == (3, 4)
    assert {record.partition for record in log.read("t") if record.key == b"a"} == {
        log.append("t", "", key="a").partition
    }


def test_a_fenced_append_knows_its_place(log):
    with log.lock("l").hold() as held:
        position = log.append("t", "x", partition=2, fence=held)
    record = log.record_at(position)
    assert (position.partition, position.offset, record.value) == (2, record.offset, b"x")
    with pytest.raises(plait.LockLost):
        log.append("t", "late", partition=2, fence=held)
    assert outcome(log) == (1, ["first", "x"])


def test_a_batch_that_is_refused_takes_its_verdict_with_it(log):
    log.configure_topic("t", compact=True)
    with pytest.raises(plait.Invalid, match="needs a key"):
        pay(log, "no key")
    assert log.counter("paid").get() == 1


def test_a_topic_that_is_deleted_on_the_way_is_made_anew_and_the_verdict_counts_once(log, monkeypatch):
    store = Host._store

    async def delete_first(host, entry):
        monkeypatch.setattr(Host, "_store", store)
        await host.log.delete_topic(host.log.state.topic("t").id)
        return await store(host, entry)

    monkeypatch.setattr(Host, "_store", delete_first)
    pay(log, "second")
    assert outcome(log) == (2, ["second"])


async def decline(*_):
    """As the server does once it has restarted as a cluster's member."""


async def leave_open(*_):
    """In place of the marker that follows a verdict."""


def lose_a_reply(log, monkeypatch, *, served, then):
    serve = NativeFront._append_and_decide

    async def hang_up(front, connection, request):
        monkeypatch.setattr(NativeFront, "_append_and_decide", serve)
        if served:
            await serve(front, connection, request)
        await asyncio.to_thread(log.append, "other", "so the client learns a later tail")
        then(front._log.state)
        Connection.abort(connection, "a test")

    monkeypatch.setattr(NativeFront, "_append_and_decide", hang_up)


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("declined", [False, True])
def test_a_lost_reply_doubles_nothing_even_if_the_repeat_is_declined(log, monkeypatch, served, declined):
    def then(_):
        if declined:
            monkeypatch.setattr(NativeFront, "_append_and_decide", decline)

    lose_a_reply(log, monkeypatch, served=served, then=then)
    positions = pay(log, "second", "third")
    assert [log.record_at(position).value for position in positions] == [b"second", b"third"]
    assert outcome(log) == (2, ["first", "second", "third"])


@pytest.mark.parametrize("ended", [False, True])
def test_a_repeat_that_the_partition_has_forgotten_is_neither_stored_nor_taken_for_a_refusal(
    log, monkeypatch, ended
):
    settle = Judge.settle
    if not ended:
        monkeypatch.setattr(Judge, "settle", leave_open)
    lose_a_reply(log, monkeypatch, served=True, then=lambda state: forget_idle(state, Limits(producers=0)))
    with pytest.raises(OutcomeUnknown):
        pay(log, "second")
    monkeypatch.setattr(Judge, "settle", settle)
    assert outcome(log) == (2, ["first", "second"])


@pytest.mark.parametrize("results", [[], [None]])
@pytest.mark.parametrize("change", [lambda log: pay(log, "x"), lambda log: log.counter("paid").add(1)])
def test_a_change_whose_reply_makes_no_sense_is_neither_repeated_nor_taken_for_refused(
    log, monkeypatch, change, results
):
    submit = ObjectService._submit

    async def spoil(*arguments):
        monkeypatch.setattr(ObjectService, "_submit", submit)
        return replace(await submit(*arguments), results=results)

    monkeypatch.setattr(ObjectService, "_submit", spoil)
    with pytest.raises(OutcomeUnknown, match="does not fit"):
        change(log)
    assert log.counter("paid").get() == 2


def test_a_declined_repeat_does_not_go_to_a_topic_that_was_made_anew(log, monkeypatch):
    serve, settle = NativeFront._append_and_decide, Judge.settle

    async def make_anew(front, connection, request):
        monkeypatch.setattr(NativeFront, "_append_and_decide", decline)
        await serve(front, connection, request)
        await asyncio.to_thread(log.delete_topic, "t")
        await asyncio.to_thread(log.create_topic, "t", partitions=4)
        await asyncio.to_thread(log.append, "t", "anew")
        Connection.abort(connection, "a test")

    monkeypatch.setattr(Judge, "settle", leave_open)
    monkeypatch.setattr(NativeFront, "_append_and_decide", make_anew)
    with pytest.raises(OutcomeUnknown, match="deleted"):
        pay(log, "second")
    monkeypatch.setattr(Judge, "settle", settle)
    assert outcome(log) == (2, ["anew"])


def test_a_batch_that_was_stored_without_its_verdict_stays_in_its_partition(log, monkeypatch):
    store = Host._store
    moving = next(
        k for k in (b"%d" % n for n in range(99)) if partitions_for([k], 4) != partitions_for([k], 8)
    )

    async def store_the_batch_alone(host, entry):
        monkeypatch.setattr(Host, "_store", store)
        monkeypatch.setattr(NativeFront, "_append_and_decide", decline)
        await store(host, replace(entry, expect_offset=entry.expect_offset + 1))
        await asyncio.to_thread(log.configure_topic, "t", partitions=8)
        return NotNow("the server is stopping", "replicas")

    monkeypatch.setattr(Host, "_store", store_the_batch_alone)
    pay(log, "second", keys=[moving])
    assert outcome(log) == (2, ["first", "second"])
