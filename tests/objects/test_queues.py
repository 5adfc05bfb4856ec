"""Queues."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress

import pytest

import plait
from plait.machines.objects.machine import Objects
from tests.objects.test_locks import program, waiters
from tests.servers import wait_until


def drain(queue):
    items = []
    with suppress(TimeoutError):
        while True:
            with queue.take(0) as item:
                items.append(item)
    return items


def test_items_come_in_order_and_a_taker_waits_for_one(plait_log, other):
    def take():
        with other.queue("q").take() as item:
            return item

    jobs = plait_log.queue("q")
    jobs.put_many([None, *range(3)])
    assert (jobs.size(), drain(jobs), jobs.size()) == (4, [None, 0, 1, 2], 0)
    with ThreadPoolExecutor(1) as pool:
        taking = pool.submit(take)
        wait_until(lambda: waiters(plait_log, "q"))
        jobs.put("late")
        assert taking.result(30) == "late"


def test_an_item_that_keeps_failing_becomes_a_dead_letter(plait_log):
    jobs, deliveries = plait_log.queue("q", max_deliveries=3), []
    jobs.put_many([0, 1])
    for _ in range(3):
        take = jobs.take(0)
        with pytest.raises(ZeroDivisionError), take as item:
            deliveries.append(take.deliveries)
            1 / item
    assert (deliveries, drain(jobs), drain(jobs.dead_letters)) == ([1, 2, 3], [1], [0])


def test_a_dead_workers_item_is_delivered_again(plait_log):
    plait_log.queue("q").put("job")
    with program(plait_log.address, "with log.queue('q').take() as item:\n print(item)\n input()") as worker:
        assert worker.stdout.readline() == "job\n"
        assert drain(plait_log.queue("q")) == []
    with plait_log.queue("q").take(30) as item:
        assert item == "job"


def test_a_full_queue_holds_its_writers_back(plait_log, other):
    jobs = plait_log.queue("q", capacity=2)
    jobs.put_many([0, 1])
    with jobs.take(), pytest.raises(TimeoutError, match="no room"):
        other.queue("q").put("refused", timeout=0.05)
    with ThreadPoolExecutor(1) as pool:
        putting = pool.submit(other.queue("q").put_many, range(2, 8))
        for expected in range(1, 8):
            with jobs.take(30) as item:
                assert item == expected and jobs.size() <= 2
    putting.result()


def test_takers_that_give_up_lose_no_item_and_use_up_no_delivery(plait_log):
    async def main():
        taken = []

        async def worker(jobs, timeout):
            while len(taken) < 300:
                with suppress(TimeoutError):
                    async with jobs.take(timeout) as item:
                        taken.append(item)

        async def writer(jobs):
            for n in range(300):
                await jobs.put(n)

        async with plait.aconnect(plait_log.address) as a, plait.aconnect(plait_log.address) as b:
            workers = [worker(a.queue("q"), timeout) for timeout in (1e-6, 1e-4, 1e-3, 0.01)]
            await asyncio.gather(writer(b.queue("q", max_deliveries=1)), *workers)
        assert sorted(taken) == list(range(300))

    asyncio.run(asyncio.wait_for(main(), 60))


def test_blocked_writers_do_not_all_try_for_each_free_place(plait_log, monkeypatch):
    tries, fits = [], Objects._fits
    monkeypatch.setattr(Objects, "_fits", lambda *args: tries.append(1) or fits(*args))

    async def main():
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(plait.aconnect(plait_log.address)) for _ in range(8)]
            puts = asyncio.gather(*(clients[n % 8].queue("q", capacity=1).put(n) for n in range(64)))
            for _ in range(64):
                async with clients[0].queue("q").take(30):
                    pass
            await puts

    asyncio.run(main())
    assert len(tries) < 3 * 64


def test_a_capacity_holds_even_if_the_queue_is_past_it(plait_log, other):
    plait_log.queue("q").put_many(range(3))
    for jobs in (plait_log.queue("q", capacity=2), other.queue("q")):
        with pytest.raises(TimeoutError):
            jobs.put("more", timeout=0.05)


def test_an_item_that_went_to_a_dead_worker_is_no_dead_letter(plait_log):
    jobs = plait_log.queue("q", max_deliveries=1)
    jobs.put("first")
    drain(jobs)
    with program(plait_log.address, "log.queue('q').take().__enter__()"):
        wait_until(lambda: waiters(plait_log, "q"))
    jobs.put("job")
    with jobs.take(30) as item:
        assert item == "job"
