"""Locks, semaphores, elections and latches."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import plait
from tests.servers import wait_until


def waiters(log, name="l"):
    return len(log.describe_object(name).waiters)


@contextmanager
def program(address, code):
    """Its client is `log`, with a short lease."""
    preamble = f"import plait, sys, os\nlog = plait.connect({address!r}, lease=1)\n"
    with subprocess.Popen(
        [sys.executable, "-u", "-c", preamble + code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_lock_goes_to_its_waiters_in_order_with_rising_fences(plait_log, other):
    def hold(client):
        with client.lock("l").hold() as held:
            return held.fence

    with ThreadPoolExecutor(6) as pool:
        with plait_log.lock("l").hold() as first:
            waiting = []
            for client in [plait_log, other, other] * 2:
                waiting.append(pool.submit(hold, client))
                wait_until(lambda: waiters(plait_log) == len(waiting))
        fences = [first.fence, *(future.result() for future in waiting)]
    assert fences == sorted(set(fences))


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_an_attempt_that_times_out_enters_nothing_and_leaves_no_waiter(plait_log, other, timeout):
    with plait_log.lock("l").hold():
        with pytest.raises(TimeoutError, match="lock 'l'"), other.lock("l").hold(timeout):
            pytest.fail("it entered")
        wait_until(lambda: not waiters(other))
    with other.lock("l").hold(timeout=30):
        pass


def test_entering_again_is_an_error_and_not_a_deadlock(plait_log):
    with plait_log.lock("l").hold(), pytest.raises(plait.Invalid, match="already holds"):
        plait_log.lock("l").hold().__enter__()
    two = plait_log.semaphore("s", permits=2)
    with two.hold(), two.hold(), pytest.raises(plait.Invalid, match="already holds"):
        two.hold().__enter__()


def test_a_stale_fence_refuses_every_kind_of_write(plait_log):
    things = plait_log.map("things")

    def in_a_transaction(fence):
        with plait_log.transaction(fence=fence) as tx:
            tx.append("t", b"x")

    writes = [
        lambda fence: things.put("k", plait_log.tail(), fence=fence),
        lambda fence: plait_log.append("t", b"x", fence=fence),
        lambda fence: plait_log.append_many("t", [b"x"], fence=fence),
        lambda fence: plait_log.atomically(lambda tx: tx.append("t", b"x"), fence=fence),
        in_a_transaction,
    ]
    with plait_log.lock("l").hold() as held:
        assert plait_log.append("t", b"x", fence=held).offset == 0
        for write in writes:
            write(held)
        with pytest.raises(plait.Invalid, match="cannot fence"):
            plait_log.namespace("other").map("things").put("k", 1, fence=held)
    before = things.get("k")
    with plait_log.lock("l").hold():
        for write in writes:
            for fence in (held, held.fence):
                with pytest.raises(plait.LockLost):
                    write(fence)
    assert (things.get("k"), len(list(plait_log.read("t")))) == (before, 5)


def test_a_paused_holder_loses_the_lock_is_told_and_cannot_write(plait_log):
    code = """
with log.lock("l").hold() as held:
    print("holding")
    input()
    print(held.lost.wait(30))
    try:
        log.map("m").put("k", "stale", fence=held)
    except plait.LockLost:
        print("refused")
with log.lock("l").hold():
    print("again")
"""
    with program(plait_log.address, code) as paused:
        assert paused.stdout.readline() == "holding\n"
        paused.send_signal(signal.SIGSTOP)
        with plait_log.lock("l").hold(timeout=30) as held:
            plait_log.map("m").put("k", "fresh", fence=held)
        paused.send_signal(signal.SIGCONT)
        assert paused.communicate("\n", 60)[0].split() == ["True", "refused", "again"]
    assert plait_log.map("m").get("k") == "fresh"


def test_a_holder_that_never_looks_is_told_as_it_leaves(server):
    with plait.connect(server.address, lease=1) as log:
        with pytest.raises(plait.LockLost, match="was lost"), log.lock("l").hold() as held:
            server.kill()
            assert held._lost.wait(30)
        server.start()


def test_a_lock_outlasts_a_crash_of_the_server(server):
    with plait.connect(server.address, lease=60) as log, log.lock("l").hold() as held:
        server.kill()
        server.start()
        log.map("m").put("k", 1, fence=held)
        assert [holder.fence for holder in log.describe_object("l").holders] == [held.fence]


def test_a_forked_child_neither_hangs_nor_releases_its_parents_lock(plait_log):
    code = """
log = plait.connect(log.address, lease=60)
with log.lock("l").hold():
    if child := os.fork():
        os.waitpid(child, 0)
        print(len(log.describe_object("l").holders), log.counter("c").get())
if not child:
    with log.lock("its own").hold(30):
        log.counter("c").add(1)
    log.close()
"""
    with program(plait_log.address, code) as process:
        assert process.communicate(timeout=60)[0] == "1 1\n"


def test_the_lease_is_renewed_while_the_event_loop_is_blocked(server):
    async def main():
        async with plait.aconnect(server.address, lease=2) as log, log.lock("l").hold() as held:
            time.sleep(3)
            await log.map("m").put("k", 1, fence=held)
            assert not held.lost.is_set()

    asyncio.run(main())


def test_no_cancellation_leaves_a_lock_held_or_lets_two_in(plait_log):
    async def main():
        chance, inside = random.Random(1), []

        async def work(log):
            async with log.lock("l").hold():
                inside.append(1)
                try:
                    await asyncio.sleep(0.001)
                    assert len(inside) == 1
                finally:
                    inside.pop()

        async with plait.aconnect(plait_log.address) as a, plait.aconnect(plait_log.address) as b:
            for _ in range(60):
                tasks = [asyncio.create_task(work(chance.choice([a, b]))) for _ in range(5)]
                for task in tasks:
                    await asyncio.sleep(chance.choice([0, 0.001, 0.002]))
                    task.cancel()
                outcomes = await asyncio.gather(*tasks, return_exceptions=True)
                assert all(isinstance(outcome, asyncio.CancelledError | None) for outcome in outcomes)
            for log in (a, b):
                async with log.lock("l").hold(30):
                    pass
            found = await a.describe_object("l")
            assert (found.holders, found.waiters) == ([], [])

    asyncio.run(main())


def test_closing_a_client_passes_its_locks_on_at_once(plait_log):
    with plait.connect(plait_log.address, lease=600) as leaving:
        held = leaving.lock("l").hold().__enter__()
    with plait_log.lock("l").hold(0):
        assert held.lost.is_set()


def test_a_semaphore_is_fair_to_a_large_request(plait_log, other):
    def hold_all():
        with other.semaphore("s", 3).hold(permits=3):
            pass

    with ThreadPoolExecutor(1) as pool, plait_log.semaphore("s", 3).hold(permits=2):
        with other.semaphore("s", 3).hold(0):
            pass
        large = pool.submit(hold_all)
        wait_until(lambda: waiters(other, "s"))
        with pytest.raises(TimeoutError):
            other.semaphore("s", 3).hold(0).__enter__()
        with pytest.raises(plait.Conflict, match="3 permits, not 4"):
            other.semaphore("s", 4).hold(0).__enter__()
    large.result()


def test_an_election_names_its_leader(plait_log, other):
    assert other.election("e").leader() is None
    with plait_log.election("e").hold(candidate={"port": 80}):
        assert other.election("e").leader() == {"port": 80}
    with plait_log.election("e").hold():
        assert other.election("e").leader().endswith(f":{os.getpid()}")


def test_a_latch_opens_for_all_at_zero(plait_log, other):
    latch = plait_log.latch("ready", count=2)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(other.latch("ready", 2).wait)
        assert (latch.get(), latch.count_down()) == (2, 1)
        with pytest.raises(TimeoutError, match="did not open"):
            latch.wait(0.05)
        assert not waiting.done()
        assert (latch.count_down(), latch.count_down(), waiting.result(30), latch.wait(0)) == (
            0,
            0,
            None,
            None,
        )


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_on_the_way_in_or_out_leaves_nothing_held(plait_log, other, interrupt):
    def interrupted(*_):
        raise interrupt

    plait_log.queue("q").put("job")
    for begin in (plait_log.lock("l").hold, plait_log.queue("q").take):
        entering = begin(30)
        run = entering._run
        entering._run = lambda work, run=run: interrupted(run(work))  # just after it was granted
        with pytest.raises(interrupt):
            entering.__enter__()
        with pytest.raises(interrupt), (leaving := begin(30)):
            leaving._run = interrupted  # before the client's thread has heard of it
    wait_until(lambda: not any(found.holders for found in other.objects()), 5)


def test_a_number_from_another_namespace_is_no_fence(plait_log):
    with plait_log.namespace("other").lock("l").hold() as theirs, plait_log.lock("l").hold():  # noqa: SIM117
        with pytest.raises(plait.LockLost, match="not given in this namespace"):
            plait_log.append("t", b"x", fence=theirs.fence)


def test_mistakes_that_would_hold_nothing_or_hang_are_named(plait_log, caplog):
    async def main():
        async def helper():
            async with log.lock("l").hold(0):
                pass

        async with plait.aconnect(plait_log.address) as log, log.lock("l").hold():
            with pytest.raises(TimeoutError):
                await asyncio.create_task(helper())

    asyncio.run(main())
    assert "held by the task that started it" in caplog.text
    with pytest.warns(RuntimeWarning, match="never taken"):
        plait_log.lock("l").hold()
    with pytest.raises(TypeError, match="hold"), plait_log.lock("l"):
        pass
    with pytest.raises(plait.Invalid, match="has not begun"):
        plait_log.transaction().append("t", b"x")
