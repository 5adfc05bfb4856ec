"""On a single server, a transaction's only batch shares a cut with its verdict."""

import pytest

import plait
from plait.errors import OutcomeUnknown, UnknownProducer
from plait.log.intake import Intake
from plait.machines.host import Host
from plait.server.connection import Connection
from plait.server.native import NativeFront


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


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_lost_reply_doubles_nothing_and_is_never_taken_for_a_refusal(log, monkeypatch, forgotten):
    serve = NativeFront._append_and_decide

    def forget(*_):
        raise UnknownProducer("forgotten")

    async def hang_up(front, connection, request):
        monkeypatch.setattr(NativeFront, "_append_and_decide", serve)
        await serve(front, connection, request)
        if forgotten:
            monkeypatch.setattr(Intake, "_follows", forget)
        Connection.abort(connection, "a test")

    monkeypatch.setattr(NativeFront, "_append_and_decide", hang_up)
    if forgotten:
        with pytest.raises(OutcomeUnknown):
            pay(log, "second")
    else:
        assert log.record_at(*pay(log, "second")).value == b"second"
    assert outcome(log) == (2, ["first", "second"])
