"""Scripts for groups and transactions."""

import asyncio

import pytest

from plait.errors import Unavailable
from plait.log.log import Log
from plait.wire.groups import COORDINATOR
from plait.wire.topics import INTERNAL_PREFIX
from tests.simulation import topics
from tests.simulation.client import Client
from tests.simulation.pipeline import PipelineWork, Transformer
from tests.simulation.stage import play
from tests.simulation.waiting import eventually

WIDE = topics.KEPT[1]


@pytest.mark.parametrize("seed", range(3))
def test_an_undecided_record_holds_readers_up_through_every_server(seed, monkeypatch):
    async def script(world, cluster, client):
        async def end_when_told(log, *arguments, **options):
            ending.set()
            await eventually(told.is_set, "the script does not go on")
            return await end(log, *arguments, **options)

        async def append_everywhere():
            for partition in range(topics.PARTITIONS[WIDE]):
                await client.append(WIDE, partition=partition)

        end, ending, told = Log.end, asyncio.Event(), asyncio.Event()
        monkeypatch.setattr(Log, "end", end_when_told)
        await append_everywhere()
        first = await client.tail()
        writes = client.begin_together([(WIDE, None, p) for p in range(topics.PARTITIONS[WIDE])])
        committing = asyncio.create_task(client.commit(writes))
        await eventually(ending.is_set, "the transaction does not get to its end")
        await append_everywhere()
        readers = [Client(world, client.host, 2, [server.address]) for server in world.servers]
        asked = [reader.log.record_at(first + n) for reader in readers for n in range(len(writes))]
        outcomes = await asyncio.gather(*asked, return_exceptions=True)
        assert all(isinstance(outcome, Unavailable) for outcome in outcomes), outcomes
        told.set()
        await committing
        assert len((await client.read(WIDE)).records) == 3 * len(writes)

    play(script, servers=4, seed=seed)


@pytest.mark.parametrize("moves", [False, True])
def test_a_late_copy_of_a_commit_does_not_end_the_next_transaction(moves):
    async def script(world, cluster, client):
        def home():
            state = cluster.state
            return state.primary_of(state.topics[INTERNAL_PREFIX + COORDINATOR].partitions[0])

        worker = Transformer(PipelineWork(world, calm=True), client, client.host, "x", hostile=False)
        await worker.init()
        writes, first = await worker.produce([b"committed"]), home()
        worker._kafka._connections[cluster.server(first).address].transport.stall(20)
        await worker.end(writes, commit=True)
        await worker.produce([b"aborted"])
        for number in (first, 1 - first) if moves else ():  # away and back, so it forgets all but its log
            await client.log.undrain_server(1 - number)
            await client.log.drain_server(number)
            await eventually(lambda n=number: home() == 1 - n, "the coordinator stays")
        await asyncio.sleep(20)
        await worker.end([], commit=False)
        assert len((await client.read()).records) == 1
        assert world.seen["late call refused"]

    play(script, servers=2, replicas=1)
