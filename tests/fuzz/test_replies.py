"""Spoilt replies, to a client and between servers.

A false claim that makes sense is believed, so results are not judged. But whoever gets one may meet no
bug: a call returns or raises one of Plait's errors, and all is well again once the replies are.
"""

import asyncio
from collections import Counter
from contextlib import aclosing, contextmanager, suppress
from datetime import UTC, datetime
from random import Random
from unittest.mock import patch

import pytest

from plait.available.messages import Pull
from plait.cluster.messages import Heartbeat
from plait.errors import Error
from plait.log.archive import Wanted
from plait.log.queries import Ends, Fetch, Scan, Stretch
from plait.wire import native
from plait.wire.messages import AppendAndDecide, CallMachine, Page
from tests.fuzz.mutations import rounds, spoilt
from tests.simulation import probes, topics
from tests.simulation.client import Client
from tests.simulation.disk import SimulatedDisk
from tests.simulation.stage import play, play_alone
from tests.simulation.test_compaction import run_on
from tests.simulation.waiting import insist

WIDE = topics.KEPT[1]
HEADER_BYTES = 5
ANY_BUT_A_TRACEBACK = {"spoilt reply": ""}
LONG_AGO = datetime.fromtimestamp(1, UTC)


@contextmanager
def spoiling(rng, outcomes, chance_of):
    """Yields how many replies of each kind it has spoilt."""
    decode, kinds = native.decode_reply, Counter()

    def spoil_and_decode(request, frame):
        if rng.random() >= chance_of(request, kinds[kind := type(request)]):
            return decode(request, frame)
        kinds[kind] += 1
        data = bytes(frame[:HEADER_BYTES]) + spoilt(bytes(frame[HEADER_BYTES:]), rng)
        outcomes["refused"] += 1
        reply = decode(request, memoryview(data))
        outcomes.update(refused=-1, taken=1)
        if isinstance(reply, Page | Stretch) and len(reply.data) == len(data := decode(request, frame).data):
            reply.data = data  # on their way to a reader, records are left to TLS
        return reply

    with patch.object(native, "decode_reply", spoil_and_decode):
        yield kinds


async def first_of(records):
    async with aclosing(records):
        return await anext(records)


async def all_of(records):
    return [record async for record in records]


async def fill(log):
    await log.append_many(WIDE, [b"x"] * 4, [b"a", b"b", b"c", b"d"])


async def transact(log):
    async with log.transaction() as transaction:
        transaction.append(WIDE, b"x", key=b"a")
        transaction.append(WIDE, b"x", key=b"b")


async def hold(log):
    async with log.lock("lock").hold(timeout=1):
        pass


async def take(log):
    await log.queue("queue").put(1)
    async with log.queue("queue").take(timeout=1):
        pass


CALLS = [
    lambda log: log.append(WIDE, b"x", key=b"k"),
    fill,
    transact,
    lambda log: all_of(log.read(WIDE)),
    lambda log: all_of(log.read_batches(WIDE, start=LONG_AGO)),
    lambda log: first_of(log.subscribe(WIDE)),
    lambda log: first_of(log.subscribe(WIDE, group=f"at-{asyncio.get_running_loop().time()}")),
    lambda log: log.record_at(3),
    lambda log: log.tail(),
    lambda log: log.status(),
    lambda log: log.topics(),
    lambda log: log.describe_topic(WIDE),
    lambda log: log.groups(),
    lambda log: log.counter("counter").add(1),
    lambda log: log.map("map").put("k", 1),
    lambda log: log.map("map").get("k"),
    hold,
    take,
    lambda log: log.available.counter("counter").add(1),
    lambda log: log.available.set("set").members(),
    lambda log: log.ids("ids").next(),
]


async def wait_in_line(log):
    name = f"at-{asyncio.get_running_loop().time()}"  # an earlier one may still be held

    async def hold_briefly():
        async with log.semaphore(name, 1).hold(timeout=1) as held:
            await log.append(WIDE, b"x", key=b"k", fence=held)

    await asyncio.gather(attempt(hold_briefly()), attempt(hold_briefly()))


async def elect(log):
    async with log.election("election").hold(timeout=1):
        await log.election("election").leader()


async def watch(log):
    changes = await log.map("map").watch()
    await log.map("map").put("k", 2)
    await first_of(changes)


async def read_and_write(tx):
    await tx.counter("counter").add(await tx.map("map").size())
    await tx.map("map").get_many(["k", "l"])
    await all_of(tx.map("map").items())
    await tx.append(WIDE, b"x", key=b"k")


OBJECT_CALLS = [
    lambda log: log.counter("counter").add(1),
    lambda log: log.counter("counter").get(),
    lambda log: log.map("map").put_many({"k": 1, "l": 2}),
    lambda log: log.map("map").get("k"),
    lambda log: log.map("map", near_cache=True).get("k"),
    lambda log: log.map("map").get_many(["k", "l", "m"]),
    lambda log: log.map("map").compare_and_set("k", 1, 2),
    lambda log: log.map("map").delete("m"),
    lambda log: log.map("map").size(),
    lambda log: log.map("map").position(),
    lambda log: log.map("map").changes(0),
    lambda log: all_of(log.map("map").items()),
    lambda log: log.latch("latch", 2).count_down(),
    lambda log: log.latch("latch", 2).wait(1),
    lambda log: log.queue("queue").size(),
    lambda log: log.atomically(read_and_write),
    lambda log: log.objects(),
    lambda log: log.describe_object("map"),
    hold,
    wait_in_line,
    elect,
    take,
    watch,
]


async def attempt(call):
    with suppress(Error, TimeoutError):
        async with asyncio.timeout(1.5):
            await call


@pytest.mark.parametrize("seed", range(rounds(1)))
@patch.dict(probes.EXPECTED_LOGS, ANY_BUT_A_TRACEBACK)
def test_a_client_meets_no_bug_in_spoilt_replies(seed, outcomes):
    async def script(world, cluster, client):
        def chance_of(*_):
            return 0.25 * (asyncio.get_running_loop() is client.host.process)

        await fill(client.log)
        with spoiling(Random(seed), outcomes, chance_of):
            for call in CALLS * 6:
                log = Client(world, client.host, 1).log
                await attempt(call(log))
                await attempt(log.close())

    play(script, servers=2, seed=seed)


@pytest.mark.parametrize("seed", range(rounds(1)))
@patch.dict(probes.EXPECTED_LOGS, ANY_BUT_A_TRACEBACK)
def test_a_client_meets_no_bug_in_spoilt_replies_of_objects(seed, outcomes):
    async def script(world, server, client):
        def chance_of(request, _):
            return 0.6 * isinstance(request, CallMachine | AppendAndDecide)

        with spoiling(Random(seed), outcomes, chance_of):
            for _ in range(10):
                log = Client(world, client.host, 1).log
                for call in OBJECT_CALLS:
                    await attempt(call(log))
                await attempt(log.close())

    play_alone(script, seed=seed)


@pytest.mark.parametrize("seed", range(rounds(1)))
@patch.dict(probes.EXPECTED_LOGS, ANY_BUT_A_TRACEBACK)
def test_a_cluster_outlasts_spoilt_replies(seed, outcomes):
    async def script(world, cluster, client):
        def chance_of(_, so_far):
            return (asyncio.get_running_loop() is not client.host.process) * 10 / (30 + so_far)

        async def ask_archive(server):
            archive = server.log.archive
            for partition in server.log.state.topics[WIDE].partitions:
                await attempt(archive.fetch([Wanted(partition, 0, 5, 1000)], 1000))
                await attempt(archive.first_position(partition, 0))

        await fill(client.log)
        world.network.unreliable = True  # so a new server may be told that it cannot be reached
        with spoiling(rng := Random(seed), outcomes, chance_of) as kinds:
            for turn in range(12):
                server = rng.choice(world.servers)
                log = Client(world, client.host, 2, [server.address]).log
                for call in [*CALLS, lambda log: log.trim(WIDE, before=2), lambda log: log.recover()]:
                    await attempt(call(log))
                await attempt(log.close())
                if server.log and WIDE in server.log.state.topics:
                    await run_on(server, ask_archive(server))
                if turn == 4:
                    cluster.add()
                    await attempt(client.log.drain_server(0))
        assert {Fetch, Scan, Ends, Heartbeat, Pull} <= kinds.keys()
        await cluster.until_whole()
        position = await insist(lambda: client.log.append(topics.KEPT[0], b"x"))
        assert (await client.log.record_at(position)).value == b"x"

    play(script, servers=3, seed=seed)


def test_the_status_outlasts_disks_that_claim_exbibytes():
    async def script(world, cluster, client):
        with patch.object(SimulatedDisk, "space", lambda _: (1 << 63, 1 << 63)):
            assert (await client.log.status()).free_bytes == (1 << 63) - 1

    play(script)
