"""Servers that still answer heartbeats but cannot do their work, and failures that come together."""

import asyncio
from unittest.mock import patch

import pytest

from plait.errors import Conflict, NotNow
from plait.log.queries import Ends
from plait.wire.messages import OutgoingBatch
from tests.batches import batch
from tests.simulation import etcd, topics
from tests.simulation.disk import SimulatedDisk
from tests.simulation.stage import play
from tests.simulation.test_compaction import run_on
from tests.simulation.test_stalls import cut_off
from tests.simulation.waiting import insist

NARROW, WIDE = topics.KEPT[:2]


async def append_everywhere(client):
    writes = await asyncio.gather(*(client.append(WIDE, partition=partition) for partition in range(4)))
    assert [write.outcome for write in writes] == ["stored"] * 4


def a_primary_but_not_the_sequencer(state):
    return next(s for s in map(state.primary_of, state.topics[WIDE].partitions) if s != state.sequencer)


def delaying(server, job_name, seconds):
    run = SimulatedDisk.run

    async def delayed(disk, job, *, brief=False):
        if disk is server._disk and getattr(getattr(job, "func", job), "__name__", "") == job_name:
            await asyncio.sleep(seconds)
        return await run(disk, job, brief=brief)

    return patch.object(SimulatedDisk, "run", delayed)


def test_a_primary_that_misses_a_cut_and_has_no_etcd_is_replaced():
    async def script(world, cluster, client):
        await append_everywhere(client)
        number = a_primary_but_not_the_sequencer(cluster.state)
        cut_off(world, cluster.server(number).host.name, etcd.NAME)
        with patch.object(cluster.sequencer.log.order._peers.all[number], "tell"):
            await client.log.trim(WIDE, before=1)
        await append_everywhere(client)
        assert not cluster.state.servers[number].up

    play(script)


def test_an_offset_is_not_judged_by_an_end_that_no_replica_confirms():
    async def script(world, cluster, client):
        await append_everywhere(client)
        topic = cluster.state.topics[WIDE]
        server = next(s for s in world.servers if not s.log.state.knows_end_of(topic.partitions[0]))
        log, ask = server.log, server.log.order.ask

        async def deaf_to_ends(number, query):
            if isinstance(query, Ends):
                raise NotNow("no answer", "replicas")
            return await ask(number, query)

        async def seek():
            with patch.object(log.order, "ask", deaf_to_ends), pytest.raises(NotNow):
                await log.ordered.position_at_offsets({topic.id: {0: 1}}, skip_removed=False)

        await run_on(server, seek())

    play(script)


def test_a_sequencer_whose_disk_hangs_in_a_roll_is_replaced():
    async def script(world, cluster, client):
        old = cluster.sequencer
        with delaying(old, "switch", 1e4):
            old.log._local.scribe.roll()
            await asyncio.sleep(0.5)
            await append_everywhere(client)

    play(script)


def test_a_sequencer_that_restarts_on_a_full_disk_is_replaced():
    async def script(world, cluster, client):
        old = cluster.sequencer
        old.drive.fill(-8 << 20)
        for server in world.servers:
            server.down_until = world.now + (1 if server is old else 3)
            server.crash()
        await append_everywhere(client)

    play(script)


def test_a_slow_disk_sets_off_no_storm_of_new_shards():
    async def script(world, cluster, client):
        await append_everywhere(client)
        opened, until = cluster.state.shards_opened, world.now + 30
        with delaying(cluster.server(a_primary_but_not_the_sequencer(cluster.state)), "append", 3.5):
            while world.now < until:
                await append_everywhere(client)
                await asyncio.sleep(0.5)
        assert cluster.state.shards_opened - opened <= 12

    play(script)


def test_a_kafka_producers_second_batch_cannot_overtake_a_first_that_died_with_its_server():
    async def script(world, cluster, client):
        def primary():
            return cluster.server(cluster.state.primary_of(cluster.state.topics[NARROW].partitions[0]))

        async def produce(sequence):
            done = asyncio.get_running_loop().create_future()
            offered = OutgoingBatch(NARROW, 0, memoryview(batch(b"x", producer=7, sequence=sequence)))
            primary().host.process.call_soon(primary().log.append, [offered], done.set_result)
            return (await done)[0]

        await asyncio.sleep(130)  # so that only the move can make the new primary wary
        old = primary()
        old.down_until = world.now + 10
        old.crash()
        await asyncio.sleep(3)
        # Out of sequence, librdkafka would take a new epoch, and so double what is in doubt elsewhere.
        assert isinstance(await produce(1), NotNow)
        assert [(await produce(sequence)).offset for sequence in (0, 1)] == [0, 1]
        assert isinstance(await produce(3), NotNow)

    play(script)


def test_a_record_survives_the_loss_of_etcd_and_a_crash_of_every_server_at_once():
    async def script(world, cluster, client):
        await asyncio.sleep(2)
        assert (await client.append(NARROW)).outcome == "stored"
        for server in world.servers:
            server.crash()
        world.etcd.replace({})
        await asyncio.sleep(3)
        await insist(client.log.recover, Conflict)
        assert len((await client.read(NARROW)).records) == 1

    with patch("tests.simulation.invariants.watch"):  # the lost cut's number is given again
        play(script)
