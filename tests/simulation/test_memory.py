"""What a server holds in memory must go with the thing that it describes."""

import asyncio

from tests.simulation import topics
from tests.simulation.stage import play
from tests.simulation.waiting import eventually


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
