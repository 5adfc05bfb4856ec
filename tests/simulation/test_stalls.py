"""A stall names its layer and its servers, and a brief pause is no stall."""

import asyncio
from itertools import permutations
from unittest.mock import patch

import pytest

from plait.errors import Unavailable
from plait.wire.topics import Pin
from tests.simulation import etcd, topics
from tests.simulation.client import Client
from tests.simulation.cluster_scenario import after_healing
from tests.simulation.stage import play

NOTICE_SECONDS = 5
KEPT = topics.KEPT[0]


def cut_off(world, *names):
    world.network.blocked |= set(permutations(names, 2))


def client_of(world, server):
    """An impatient one, that reaches no other server."""
    host = world.add_host("asker")
    for other in world.servers:
        if other is not server:
            cut_off(world, host.name, other.host.name)
    return Client(world, host, timeout=4, addresses=[server.address])


async def stall_seen_from(world, server, naming=None):
    """The first problem in its status, once an append has been refused for the same layer."""
    await asyncio.sleep(NOTICE_SECONDS)
    client = client_of(world, server)
    status = await client.log.status()
    with pytest.raises(Unavailable, match=naming) as refusal:
        await client.log.append(KEPT, b"never stored")
    await client.log.close()
    assert not status.writable
    assert refusal.value.layer == status.problems[0].layer, refusal.value
    return status.problems[0]


def test_replicas_that_cannot_reach_each_other():
    async def script(world, cluster, client):
        cut_off(world, *(server.host.name for server in world.servers))
        sequencer = cluster.sequencer
        problem = await stall_seen_from(world, sequencer)
        assert problem.layer == "replicas"
        assert all(str(server.address) in problem.message for server in world.servers)
        world.network.blocked.clear()
        await after_healing(world, cluster, client)

    play(script, servers=2)


def test_a_server_that_cannot_reach_the_sequencer():
    async def script(world, cluster, client):
        sequencer = cluster.sequencer
        number = next(number for number in cluster.state.servers if number != cluster.state.sequencer)
        await client.log.configure_topic(KEPT, pin=Pin((number,)))
        cut_off(world, sequencer.host.name, cluster.server(number).host.name)
        problem = await stall_seen_from(world, cluster.server(number))
        assert problem.layer == "sequencer"
        assert (
            f"cannot reach the sequencer, server {cluster.state.sequencer} ({sequencer.address})"
            in problem.message
        )
        assert cluster.sequencer is sequencer
        world.network.blocked.clear()
        await after_healing(world, cluster, client)

    play(script)


@pytest.mark.parametrize("asked", range(3))
def test_etcd_without_a_quorum(asked):
    async def script(world, cluster, client):
        world.etcd.has_quorum = False
        problem = await stall_seen_from(world, world.servers[asked])
        assert problem.layer == "consensus"
        assert "no quorum" in problem.message
        world.etcd.has_quorum = True
        await after_healing(world, cluster, client)

    play(script)


def test_a_refusal_names_the_same_cause_as_the_status_if_this_server_knows_less_than_the_sequencer():
    async def time_out(*_):
        await asyncio.sleep(etcd.CALL_SECONDS)
        raise Unavailable("no etcd endpoint is reachable", "consensus")

    async def script(world, cluster, client):
        server = next(server for server in world.servers if server is not cluster.sequencer)
        world.etcd.has_quorum = False
        with patch.object(server.log.order._follower._box, "head", time_out):
            problem = await stall_seen_from(world, server, naming="no quorum")
        assert "no quorum" in problem.message
        world.etcd.has_quorum = True
        await after_healing(world, cluster, client)

    play(script)


@pytest.mark.parametrize("during", [1, 2])
def test_a_reader_learns_the_cause_although_a_slow_read_of_etcd_follows_the_first_failure(during):
    async def script(world, cluster, client):
        server, reads = world.servers[0], []
        asker = client_of(world, server)
        await asker.log.tail()

        async def time_out(*_):
            reads.append(None)
            await asyncio.sleep(etcd.CALL_SECONDS if len(reads) == 1 else 5)
            raise Unavailable("etcd has no quorum", "consensus")

        with patch.object(server.log.order._follower._box, "head", time_out):
            while len(reads) < during:
                await asyncio.sleep(0.01)
            with pytest.raises(Unavailable, match="no quorum"):
                await asker.log.tail()
        await asker.log.close()
        await after_healing(world, cluster, client)

    play(script)


@pytest.mark.parametrize("seed", range(3))
def test_etcd_that_answers_reads_and_refuses_writes(seed):
    async def script(world, cluster, client):
        world.etcd.is_full = True
        waiting = asyncio.create_task(client.append(KEPT))
        home = cluster.state.primary_of(cluster.state.topics[KEPT].partitions[0])
        problem = await stall_seen_from(world, cluster.server(home))
        assert problem.layer == "consensus" and "out of space" in problem.message
        assert world.seen["etcd is full"] < 10
        cluster.sequencer.crash()
        await asyncio.sleep(NOTICE_SECONDS)  # the others try in vain to take over
        world.etcd.is_full = False
        await waiting
        await after_healing(world, cluster, client)

    play(script, seed=seed)


def test_a_slow_disk_is_not_taken_for_a_dead_server():
    async def script(world, cluster, client):
        slow = world.servers[1]
        shards = set(cluster.state.open_shards)
        usual, slow.drive.latency_seconds = slow.drive.latency_seconds, 1e3
        appending = asyncio.create_task(client.append(KEPT))
        await asyncio.sleep(2)
        slow.drive.latency_seconds = usual  # the write that has begun still hangs
        overview = world.servers[0].log.order.overview()
        [problem] = [p for p in overview.warnings if "slow, not down" in p.message]
        assert problem.layer == "replicas"
        assert str(slow.address) in problem.message
        assert set(cluster.state.open_shards) == shards
        assert (await appending).outcome == "stored"  # on other servers

    play(script)


def test_a_sequencer_that_loses_etcd_is_replaced():
    async def script(world, cluster, client):
        old = cluster.sequencer
        cut_off(world, old.host.name, etcd.NAME)
        assert (await client.append(KEPT)).outcome == "stored"
        assert cluster.sequencer is not old

    play(script)


@pytest.mark.parametrize("seed", range(3))
def test_a_pause_under_a_second_finalizes_nothing(seed):
    async def script(world, cluster, client):
        await asyncio.sleep(1)
        before = set(cluster.state.open_shards), cluster.sequencer
        for paused in [*([server] for server in world.servers), world.servers]:
            for server in paused:
                server.host.process.pause()
            appending = asyncio.create_task(client.append_many(topics.KEPT[1], [b"a", b"b", b"c", b"d"]))
            await asyncio.sleep(0.95)
            for server in paused:
                server.host.process.resume()
            await appending
            await asyncio.sleep(0.3)
        assert (set(cluster.state.open_shards), cluster.sequencer) == before
        assert all(write.outcome == "stored" for write in world.history.writes.values())

    play(script, seed=seed)
