"""Scripts for situations in a cluster that random seeds seldom reach."""

import asyncio
from unittest.mock import patch

import pytest

from plait.cluster.peers import CALL_SECONDS
from plait.cluster.planner import PRUNE_BYTES
from plait.cluster.sequencing import Sequencing
from plait.errors import Conflict, NotNow
from plait.log.archive import Wanted
from plait.log.holdings import Holdings
from plait.log.queries import Fetch, Inspect
from plait.ordering.box import Box
from plait.ordering.changes import Join, TakeOver
from plait.server.kafka.brokers import Brokers
from plait.server.kafka.inspection import Inspection
from plait.server.server import serve
from plait.wire.kafka.admin_messages import DescribeLogDirsRequest
from plait.wire.kafka.apis import Api
from tests.simulation import topics
from tests.simulation.client import Client
from tests.simulation.cluster_scenario import after_healing
from tests.simulation.etcd import EtcdConnection
from tests.simulation.operations import Operations
from tests.simulation.stage import play
from tests.simulation.waiting import eventually, insist

KEPT = topics.KEPT[0]


def primary_of(cluster, topic):
    state = cluster.state
    return cluster.server(state.primary_of(state.topics[topic].partitions[0]))


def replicas_of(cluster, topic):
    state = cluster.state
    return list(map(cluster.server, state.shards[state.topics[topic].partitions[0].shard].replicas))


def test_a_primary_stops_with_batches_that_no_backup_has():
    async def script(world, cluster, client):
        primary = primary_of(cluster, KEPT)
        await client.append(KEPT)
        world.etcd.has_quorum = False  # so it cannot hand over
        appending = asyncio.create_task(client.append(KEPT))
        await asyncio.sleep(0.2)
        order = primary.log.order
        await primary.restart()
        with pytest.raises(NotNow):  # as a read that was under way would
            await order.ask((order._state.me + 1) % 3, Inspect(0))
        world.etcd.has_quorum = True
        assert (await appending).outcome == "stored"

    play(script)


def test_an_end_that_no_replica_confirms_is_marked_as_stale():
    async def script(world, cluster, client):
        await client.append(KEPT)
        replicas = replicas_of(cluster, KEPT)
        [other] = [server for server in world.servers if server not in replicas]
        log = Client(world, client.host, 20, [other.address]).log
        [known] = (await log.describe_topic(KEPT)).partitions
        for server in replicas:
            server.down_until = asyncio.get_running_loop().time() + 20
            server.crash()
        [last] = (await log.describe_topic(KEPT)).partitions
        assert known.end_offset > last.end_offset and (known.stale, last.stale) == (False, True)
        await log.close()

    play(script)


def test_a_new_home_tells_kafkas_tools_no_size_before_the_hand_over():
    async def sizes(server):
        log = server.log
        ask = Inspection(log, None, Brokers(log.state, None, log.now_ms)).handlers[Api.DescribeLogDirs]
        [folder] = (await ask(DescribeLogDirsRequest(None), None)).results
        return [p.partition_size for topic in folder.topics if topic.name == KEPT for p in topic.partitions]

    async def script(world, cluster, client):
        await client.append(KEPT)
        replicas = replicas_of(cluster, KEPT)
        others = [server for server in world.servers if server not in replicas]
        [size] = await sizes(replicas[0])
        for server in replicas:
            server.down_until = asyncio.get_running_loop().time() + 20
            server.crash()
        await asyncio.sleep(10)
        state = others[0].log.state
        [partition] = state.topics[KEPT].partitions
        assert partition.moving and state.me in state.shards[partition.home].replicas
        assert await sizes(others[0]) == []
        await eventually(lambda: not partition.moving, "the partition is handed over")
        assert await sizes(primary_of(cluster, KEPT)) == [size]

    play(script, servers=4)


def test_a_wide_fetch_waits_only_once_for_a_holder_that_beats_but_does_not_read():
    async def script(world, cluster, client):
        await client.append(KEPT)
        replicas = replicas_of(cluster, KEPT)
        [other] = [server for server in world.servers if server not in replicas]
        stuck, answer, now = replicas[0].log.state, Holdings.answer, asyncio.get_running_loop().time

        async def with_a_stuck_disk(holdings, query):
            if holdings._state is stuck and isinstance(query, Fetch):
                await asyncio.sleep(3 * CALL_SECONDS)
            return await answer(holdings, query)

        wanted, began = Wanted(other.log.state.topics[KEPT].partitions[0], 0, 1, 1 << 20), now()
        with patch.object(Holdings, "answer", with_a_stuck_disk):
            fetching = other.host.spawn(other.log.archive.fetch([wanted] * 5, 1 << 20))
            await eventually(fetching.done, "the fetch ends")
        assert list(map(len, fetching.result())) == [1] * 5
        assert 2 * CALL_SECONDS <= now() - began < 3 * CALL_SECONDS

    play(script, page_batches=8)  # one partition to a page


def test_a_shard_is_added_while_one_of_its_servers_leaves():
    async def script(world, cluster, client):
        world.etcd.latency_seconds = 0.05
        adding = asyncio.gather(*(add_after(client, n / 100) for n in range(20)))
        await client.log.drain_server(1)
        await adding

    async def add_after(client, seconds):
        await asyncio.sleep(seconds)
        await client.log.add_shard()

    play(script)


def test_recovery_works_after_every_server_has_been_restarted():
    async def script(world, cluster, client):
        await client.append(KEPT)
        world.etcd.replace({})
        for server in world.servers:
            await server.restart()
        await insist(client.log.recover, Conflict)
        await after_healing(world, cluster, client)

    play(script)


def test_a_late_delete_from_a_recovery_takes_no_cut_that_is_needed():
    async def script(world, cluster, client):
        await eventually(lambda: cluster.state.pruned_through, "nothing is pruned")
        world.etcd.replace({})
        with patch.object(
            EtcdConnection, "delete", autospec=True, side_effect=EtcdConnection.delete
        ) as delete:
            await client.log.recover()
        await client.append(KEPT)
        assert delete.called
        for call in delete.call_args_list:
            await EtcdConnection.delete(*call.args)
        needed = set(cluster.state.boxed_cuts)
        assert needed <= {
            cut.number for cut in await Box(EtcdConnection(world.etcd, "test")).cuts_after(0, max(needed))
        }

    play(script, prune_cuts=10)


def test_a_server_is_not_taken_for_a_copy_when_its_last_run_joins_late():
    held, consider = [], Sequencing.consider

    def asked():
        return {message.proposal.ticket for _, message in held if isinstance(message.proposal.change, Join)}

    async def script(world, cluster, client):
        server = next(server for server in world.servers if server is not cluster.sequencer)
        with patch.object(Sequencing, "consider", lambda *call: held.append(call)):
            for joins in (1, 2):
                server.crash()
                await eventually(lambda joins=joins: len(asked()) == joins, "it does not ask to join")
            for call in held:
                cluster.sequencer.host.process.call_soon(consider, *call)
        await after_healing(world, cluster, client)

    play(script)


@pytest.mark.parametrize("prune_cuts", [1, 1000])
def test_a_start_after_a_removal_is_refused_whether_cuts_or_a_snapshot_tell_of_it(prune_cuts):
    ends = []

    async def noting_its_end(*arguments):
        try:
            await serve(*arguments)
        except Conflict as end:
            ends.append(type(end))
            raise

    async def script(world, cluster, client):
        await eventually(cluster.is_at_full_strength, "a shard stays short")
        server = world.servers[0]
        number, server.dismissed, server.down_until = server.log.state.me, True, world.now + 30
        server.crash()
        await insist(lambda: client.log.remove_server(number), Conflict)
        for _ in range(20):
            await client.append(topics.KEPT[0])
        await eventually(lambda: ends, "it goes on", 60)
        assert ends == [Conflict]  # Removed would have it exit with status 0

    with patch("tests.simulation.server.serve", noting_its_end):
        play(script, prune_cuts=prune_cuts)


def test_a_removed_server_does_not_become_the_sequencer():
    async def script(world, cluster, client):
        number = next(number for number in cluster.state.servers if number != cluster.state.sequencer)
        await client.log.drain_server(number)
        await Operations(world, cluster, client).remove(cluster.server(number))
        sequencer = cluster.sequencer
        sequencer.host.spawn(sequencer.log.order.propose(TakeOver(number)))  # as its last cut might
        await asyncio.sleep(1)
        await after_healing(world, cluster, client)

    play(script)


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_only_server_that_is_up_does_not_take_the_last_cuts_with_it(replicas):
    async def script(world, cluster, client):
        alone, number = cluster.sequencer, cluster.state.sequencer
        await client.log.drain_server(number)
        others = [server for server in world.servers if server is not alone]
        for server in others:
            server.down_until = world.now + 12
            server.crash()
        await asyncio.sleep(10)  # its beacons are enough to prune
        if replicas == 1:
            with pytest.raises(Conflict, match="latest cuts"):
                await client.log.remove_server(number)
        else:
            alone.crash(power=True)
            world.retire(alone)
        await cluster.until_whole()
        assert (await client.append(KEPT)).outcome == "stored"

    play(script, replicas=replicas, prune_cuts=4)


def test_large_cuts_leave_etcd_long_before_there_are_many():
    """Each move of a partition puts the state of its producers into a cut."""

    async def script(world, cluster, client):
        for _ in range(100):
            writer = Client(world, client.host, timeout=30)
            await writer.append(KEPT, partition=0)
            await writer.log.close()
        largest, sizes = 0, {}
        while sum(sizes.values()) < 3 * PRUNE_BYTES:
            await client.log.finalize_shard(cluster.state.topics[KEPT].partitions[0].shard)
            await client.append(KEPT, partition=0)
            await asyncio.sleep(0.1)
            sizes |= {key: len(value) for key, value in world.etcd.data.items()}
            largest = max(largest, sum(map(len, world.etcd.data.values())))
        assert len(sizes) < cluster.limits.prune_cuts
        assert largest < 1.5 * PRUNE_BYTES

    play(script, prune_cuts=10_000)


def test_what_was_written_in_one_zone_is_copied_once_to_another_that_comes():
    async def script(world, cluster, client):
        await client.append(KEPT)
        others = [cluster.add("other") for _ in range(2)]
        [value] = world.history.writes
        await eventually(lambda: any(s.has_stored(value) for s in others), "both copies stay in one zone")
        others.append(cluster.add("third"))  # two copies need only two zones
        await asyncio.sleep(10)
        assert sum(server.has_stored(value) for server in others) == 1

    play(script, servers=2)
