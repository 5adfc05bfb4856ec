"""Random faults. Each lasts until the cluster is healed, and the seed decides which come, and when."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import plait
from tests.cluster.nemesis.cluster import ETCD_HOSTS, Node, hosts
from tests.cluster.nemesis.network import CLIENTS
from tests.cluster.nemesis.stage import Stage

Fault = Callable[[Stage, Node], Awaitable[None]]


async def kill(stage: Stage, victim: Node) -> None:
    victim.kill()


async def kill_and_restart(stage: Stage, victim: Node) -> None:
    victim.kill()
    victim.revive()


async def kill_every_server(stage: Stage, victim: Node) -> None:
    for server in stage.cluster.servers:
        server.kill()


async def pause(stage: Stage, victim: Node) -> None:
    victim.pause()


async def restart_gracefully(stage: Stage, victim: Node) -> None:
    await victim.stop()
    victim.revive()


async def isolate(stage: Stage, victim: Node) -> None:
    """Its clients still reach it, so that it has the chance to mislead them."""
    stage.cluster.network.split([victim.host], [*hosts(*stage.cluster.others(victim)), *ETCD_HOSTS])


async def cut_from_peers(stage: Stage, victim: Node) -> None:
    stage.cluster.network.split([victim.host], hosts(*stage.cluster.others(victim)))


async def cut_from_etcd(stage: Stage, victim: Node) -> None:
    stage.cluster.network.split([victim.host], ETCD_HOSTS)


async def cut_from_clients(stage: Stage, victim: Node) -> None:
    """Requests arrive and replies do not, so the clients must send again what was stored."""
    stage.cluster.network.block([victim.host], [CLIENTS])


async def cut_one_way(stage: Stage, victim: Node) -> None:
    others = [*hosts(*stage.cluster.others(victim)), *ETCD_HOSTS]
    ends = [[victim.host], stage.random.sample(others, stage.random.randint(1, len(others)))]
    stage.cluster.network.block(*stage.random.sample(ends, 2))


async def split_in_halves(stage: Stage, victim: Node) -> None:
    """etcd is split too, so only one side has its quorum."""
    near, *far = stage.random.sample(hosts(*stage.cluster.others(victim)), len(stage.cluster.servers) - 1)
    etcd, cut = stage.random.sample(ETCD_HOSTS, 3), stage.random.randint(1, 2)
    stage.cluster.network.split([victim.host, near, *etcd[:cut]], [*far, *etcd[cut:]])


async def split_with_a_bridge(stage: Stage, victim: Node) -> None:
    """One server still reaches both sides."""
    _, *far = stage.random.sample(hosts(*stage.cluster.others(victim)), len(stage.cluster.servers) - 1)
    stage.cluster.network.split([victim.host], far)


async def kill_etcd_members(stage: Stage, victim: Node) -> None:
    for node in stage.random.sample(stage.cluster.etcd, stage.random.choice([1, 1, 2, 3])):
        node.kill()


async def pause_etcd_member(stage: Stage, victim: Node) -> None:
    stage.random.choice(stage.cluster.etcd).pause()


async def change_shards(stage: Stage, victim: Node) -> None:
    adding, which = stage.random.random() < 0.5, stage.random.random()
    with suppress(plait.Unavailable, plait.OutcomeUnknown, plait.Conflict):
        if adding:
            await stage.admin.add_shard()
        elif shards := [shard for shard in await stage.admin.shards() if shard.state == "open"]:
            await stage.admin.finalize_shard(shards[int(which * len(shards))].id)


FAULTS = (
    *(kill, kill_and_restart, kill_every_server, pause, restart_gracefully),
    *(isolate, cut_from_peers, cut_from_etcd, cut_from_clients, cut_one_way, split_in_halves),
    *(split_with_a_bridge, kill_etcd_members, pause_etcd_member, change_shards),
)


async def torment(
    stage: Stage,
    seconds: float,
    kinds: Sequence[Fault],
    find_favourite: Callable[[], Awaitable[Node | None]],
    revive_clients: Callable[[], None] = lambda: None,
) -> None:
    """Rounds of one to three faults at once. Some rounds begin before the last one's damage is repaired."""
    random, loop = stage.random, asyncio.get_running_loop()
    deadline, deck = loop.time() + seconds, []
    while loop.time() < deadline:
        favourite = await find_favourite()
        for _ in range(random.randint(1, 3)):
            deck = deck or random.sample(kinds, len(kinds))  # so that a short run has all kinds
            fault, victim = deck.pop(), random.choice(stage.cluster.servers)
            if random.random() < 0.4 and favourite:
                victim = favourite
            stage.say(f"{fault.__name__}, aimed at {victim.host}{', the favourite' * (victim is favourite)}")
            await fault(stage, victim)
            await asyncio.sleep(random.uniform(0, 0.7))
        await asyncio.sleep(random.choice([0.2, 1, 2, 5]))
        stage.say("healing")
        revive_clients()
        if random.random() < 0.5:
            await stage.heal()
            stage.say("whole again")
        else:
            stage.cluster.heal()
        await asyncio.sleep(random.uniform(0.3, 1.5))
