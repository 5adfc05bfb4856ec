"""Scripts for groups and transactions."""

import asyncio

import pytest

from plait.errors import Unavailable
from plait.log.log import Log
from tests.simulation import topics
from tests.simulation.client import Client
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
