"""`atomically`."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import plait
from plait.client.objects.space import Space
from plait.errors import NotNow
from plait.log.log import Log
from plait.machines.judge import Judge
from plait.ordering.changes import BeginTransaction, EndTransaction
from tests.servers import wait_until


def test_transfers_keep_the_total_and_each_is_logged_once(plait_log, other):
    plait_log.map("accounts").put_many(dict.fromkeys("abc", 100))
    totals = set()

    def transfer(seed):
        source, target = random.Random(seed).sample("abc", 2)

        def pay(tx):
            accounts = tx.map("accounts")
            totals.add(sum(map(accounts.get, "abc")))
            accounts.put(source, accounts.get(source) - seed)
            accounts.put(target, accounts.get(target) + seed)
            tx.append("transfers", f"{source} {target} {seed}")
            return tx.counter("transfers").add(1)

        return (plait_log if seed % 2 else other).atomically(pay)

    with ThreadPoolExecutor(6) as pool:
        numbers = list(pool.map(transfer, range(40)))
    logged = [record.value.decode().split() for record in plait_log.read("transfers")]
    assert [int(seed) for *_, seed in logged] == sorted(range(40), key=numbers.__getitem__)
    balances = dict.fromkeys("abc", 100)
    for source, target, amount in logged:
        balances[source] -= int(amount)
        balances[target] += int(amount)
    assert (totals, dict(plait_log.map("accounts").items())) == ({300}, balances)


def test_it_reads_its_own_writes(plait_log):
    def work(tx):
        things = tx.map("things")
        things.put("a", 1)
        assert things.delete("old") and things.compare_and_set("a", 1, 2) and not things.put_if_absent("a", 3)
        assert tx.set("s").add("x") and "x" in tx.set("s")
        tx.reference("r").set(things.get_many(["a", "old", "kept"]))
        tx.queue("q").put("job")

    plait_log.map("things").put_many({"old": 0, "kept": 0})
    plait_log.atomically(work)
    assert plait_log.reference("r").get() == dict(plait_log.map("things").items()) == {"a": 2, "kept": 0}
    assert plait_log.queue("q").size() == 1


@pytest.mark.parametrize(
    ("error", "last"),
    [
        (ZeroDivisionError, lambda tx: 1 / 0),
        (plait.Invalid, lambda tx: tx.map("full").put("k", 1)),
        (plait.Invalid, lambda tx: tx.reference("things").set(1)),
        (plait.Conflict, lambda tx: tx.queue("full").put(1)),
        (plait.NotFound, lambda tx: tx.append("t", b"x", partition=5)),
        (plait.TooLarge, lambda tx: tx.map("things").put_many({n: bytes(900_000) for n in range(2)})),
    ],
)
def test_one_failure_leaves_nothing_behind(plait_log, error, last):
    def work(tx):
        tx.map("things").put("k", 1)
        tx.append("t", b"x")
        last(tx)

    plait_log.queue("full", capacity=1).put(0)
    with pytest.raises(error):
        plait_log.atomically(work)
    assert ([found.name for found in plait_log.objects()], list(plait_log.read())) == (["full"], [])


@pytest.mark.parametrize("read", [lambda things: things.get("new"), lambda things: things.size()])
def test_a_key_that_appears_meanwhile_runs_it_again(plait_log, other, read):
    seen = []

    def work(tx):
        seen.append(read(tx.map("things")))
        other.map("things").put("new", 1)
        tx.append("t", str(seen[-1]))

    plait_log.atomically(work)
    assert (len(seen), [record.value for record in plait_log.read()]) == (2, [b"1"])


def test_many_tasks_on_one_key_all_finish(plait_log):
    async def main():
        runs = []

        async def bump(tx):
            runs.append(1)
            await tx.reference("r").set((await tx.reference("r").get() or 0) + 1)

        async with plait.aconnect(plait_log.address) as log:
            await asyncio.gather(*[log.atomically(bump) for _ in range(100)])
            assert await log.reference("r").get() == 100 and len(runs) <= 200

    asyncio.run(main())


def test_tasks_within_one_transaction_see_each_others_writes(plait_log):
    async def twice(tx):
        return await asyncio.gather(tx.counter("n").add(1), tx.counter("n").add(1))

    async def main():
        async with plait.aconnect(plait_log.address) as log:
            assert sorted(await log.atomically(twice)) == [1, 2]

    asyncio.run(main())


def test_a_commit_is_not_reported_as_refused_when_its_marker_is_late(plait_log, monkeypatch):
    async def refuse(*_):
        raise NotNow("the sequencer is away", "sequencer")

    with monkeypatch.context() as outage:
        outage.setattr(Judge, "settle", refuse)
        plait_log.atomically(lambda tx: tx.append("t", b"paid"))
    assert [record.value for record in plait_log.read()] == [b"paid"]


def test_readers_wait_for_the_verdict_but_not_for_its_marker(plait_log, monkeypatch):
    async def refuse(*_, commit):
        raise NotNow("the sequencer is away", "sequencer")

    def pay(tx, value, expected):
        tx.map("m").expect({"paid": expected})
        tx.append("t", value)

    plait_log.create_topic("t")
    reader = plait_log.subscribe("t")
    with monkeypatch.context() as outage:
        outage.setattr(Log, "end", refuse)
        plait_log.atomically(lambda tx: pay(tx, b"paid", None))
        assert reader.poll(10).value == b"paid"
        with pytest.raises(plait.Conflict):
            plait_log.atomically(lambda tx: pay(tx, b"refused", True))
        assert reader.poll(0.2) is None
    assert [record.value for record in plait_log.read()] == [b"paid"]


def test_a_stale_fence_refuses_even_one_that_only_reads(plait_log):
    with pytest.raises(plait.LockLost):
        plait_log.atomically(lambda tx: tx.counter("n").get(), fence=7)


def test_a_forgotten_await_commits_nothing(plait_log):
    async def pay(tx):
        tx.map("accounts").put("a", -5)
        await tx.map("accounts").put("b", 5)

    async def main():
        async with plait.aconnect(plait_log.address) as log:
            with pytest.raises(plait.Invalid, match="did not await"):
                await log.atomically(pay)

    asyncio.run(main())
    assert plait_log.objects() == []


def test_it_commits_only_if_keys_are_as_it_expects_and_reads_none_of_them(plait_log, other, monkeypatch):
    def move(old, new):
        def work(tx):
            tx.map("m").expect({"k": old, "absent": None})
            tx.map("m").put("k", new)
            tx.append("t", new)

        plait_log.atomically(work)

    other.map("m").put("k", "a")
    with monkeypatch.context() as patch:
        patch.delattr(Space, "read")
        move("a", "b")
        for wrong in ("a", None):
            with pytest.raises(plait.Conflict, match="expected"):
                move(wrong, "c")
        with pytest.raises(plait.Conflict, match="expected"):
            plait_log.atomically(lambda tx: tx.map("m").expect({"k": "a"}))
        with pytest.raises(plait.WrongType, match="dict"):
            plait_log.atomically(lambda tx: tx.map("m").expect("k"))
    assert (other.map("m").get("k"), [record.value for record in other.read("t")]) == ("b", [b"b"])


@pytest.mark.parametrize("changed", ["read", "expected"])
def test_it_is_run_again_for_what_it_read_but_not_for_what_it_expected(plait_log, other, changed):
    runs = []

    def work(tx):
        tx.map("m").expect({"expected": None})
        runs.append(tx.map("m").get("read"))
        other.map("m").put(changed, 1)

    with pytest.raises(plait.Conflict) if changed == "expected" else nullcontext():
        plait_log.atomically(work)
    assert runs == {"read": [None, 1], "expected": [None]}[changed]


def test_a_transaction_that_is_begun_ahead_holds_nobody_up_and_is_used_once_or_ends(
    plait_log, other, monkeypatch
):
    calls, call = [], Log._change
    monkeypatch.setattr(
        Log, "_change", lambda log, change, kind: calls.append(change) or call(log, change, kind)
    )

    def changes():
        return [c.commit if isinstance(c, EndTransaction) else c.timeout_ms for c in calls[first:]]

    def append(value, seconds):
        space.atomically(lambda tx: tx.commit_within(seconds) or tx.append("t", value))

    space = plait_log.namespace("n")
    append("a", 100)
    first = len(calls)
    space.begin_ahead(200)
    space.begin_ahead(200)
    wait_until(changes)
    other.append("t", "b")
    assert [record.value for record in other.read("t")] == [b"a", b"b"]
    append("c", 100)
    append("d", 200)
    append("e", 200)
    assert changes() == [200_000, 100_000, True, True, 200_000, True]

    first = len(calls)
    space.begin_ahead(5)
    wait_until(lambda: len(changes()) == 2)
    append("f", 5)
    assert changes() == [5000, True, 5000, True]
    assert b"".join(record.value for record in other.read("t")) == b"abcdef"


def test_a_transaction_that_ends_unused_leaves_its_producer_to_the_next(plait_log, monkeypatch):
    """Or else a job with pauses would crowd other producers out of the server's memory."""
    calls, call = [], Log._change
    monkeypatch.setattr(
        Log, "_change", lambda log, change, kind: calls.append(change) or call(log, change, kind)
    )
    space, writers = plait_log.namespace("n"), plait_log._live().session.writers
    for value in "abc":
        space.atomically(lambda tx, value=value: tx.append("t", value))
        used = writers[:]
        space.begin_ahead(2)
        wait_until(lambda used=used: writers not in ([], used))
    assert len({change.producer for change in calls if isinstance(change, BeginTransaction)}) == 1
    assert b"".join(record.value for record in plait_log.read("t")) == b"abc"
