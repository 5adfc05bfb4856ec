"""What a server holds in memory must go with the thing that it describes."""

import asyncio
import gc
import weakref
from functools import partial

import pytest

from plait.machines.coordinator.machine import Coordinator
from plait.machines.objects.namespace import Namespace
from plait.storage.index import ClosedIndex
from tests.simulation import replays, topics
from tests.simulation.stage import play, play_alone
from tests.simulation.waiting import eventually, insist


def holdings(server):
    return server.log._local.holdings


def stale_indexes(server):
    live = {(store, segment) for store in holdings(server).stores() for segment in store.segments}
    return [key for key in holdings(server).main.cache._parts if key[:2] not in live]


def test_the_indexes_of_rewritten_segments_and_of_spent_copies_leave_the_cache():
    async def script(world, cluster, client):
        for _ in range(60):
            await client.append(topics.TRIMMED)
        lost = next(server for server in world.servers if len(holdings(server).main.segments) > 1)
        lost.crash(power=True)
        world.retire(lost)
        await eventually(lambda: any(holdings(s).annexes for s in world.servers), "no shard is copied")
        await eventually(cluster.is_at_full_strength, "a shard stays short")
        await asyncio.sleep(3)  # the rewrite looks at each copy
        await client.remove(topics.TRIMMED)
        await eventually(lambda: not any(holdings(s).annexes for s in world.servers), "a copy stays")
        await asyncio.sleep(10)
        assert not any(map(stale_indexes, world.servers))

    play(script, servers=4, copy_after_seconds=0.3, index_cache_bytes=1 << 30)


def test_the_sequencer_forgets_the_falls_of_runs_that_have_ended():
    async def script(world, cluster, client):
        await eventually(cluster.is_at_full_strength, "a shard stays short")
        sequencer, other = sorted(world.servers, key=lambda s: s.log.state.me != s.log.state.sequencer)[:2]
        for _ in range(6):
            other.crash()
            await asyncio.sleep(3)
        planner = sequencer.log.order._sequencing._planner
        assert 0 < len(planner._falls.keys() | planner._unfit_at.keys()) <= 3

    play(script)


def test_an_index_stays_in_the_cache_only_while_it_is_read():
    async def script(world, server, client):
        def cached():
            return [p for p in holdings(server).main.cache._parts.values() if isinstance(p, ClosedIndex)]

        while len(holdings(server).main.segments) < 3:
            await client.append(topics.KEPT[0])
        await asyncio.sleep(10)  # the rewrite comes to rest
        await client.read(position=0)
        first = cached()
        for _ in range(5):
            await asyncio.sleep(1.5)
            await client.read(position=0)
        assert first and set(first) == set(cached())
        await asyncio.sleep(4.1)
        assert not cached()
        assert (await client.read(position=0)).outcome == "complete"

    play_alone(script, index_cache_bytes=1 << 30, index_idle_seconds=2)


@pytest.mark.parametrize("kind", [Namespace, Coordinator])
def test_a_machine_that_moves_away_is_freed_without_the_garbage_collector(kind, monkeypatch):
    monkeypatch.setattr(replays, "watch", lambda *_: None)  # it makes cycles of its own
    made, make = [], kind.__init__
    monkeypatch.setattr(
        kind, "__init__", lambda new, *given: made.append(weakref.ref(new)) or make(new, *given)
    )

    async def script(world, cluster, client):
        async def use():
            await client.log.map("table").put("key", "value")
            await client.log.groups()

        await use()
        for server in list(cluster.state.servers)[:2] * 2:
            await insist(partial(client.log.drain_server, server))
            await asyncio.sleep(3)
            await use()
            await insist(partial(client.log.undrain_server, server))
        await asyncio.sleep(5)
        world.scheduler.tasks[:] = [task for task in world.scheduler.tasks if not task.cancelled()]
        assert len(made) > 2 and sum(machine() is not None for machine in made) == 1

    gc.disable()
    try:
        play(script)
    finally:
        gc.enable()
