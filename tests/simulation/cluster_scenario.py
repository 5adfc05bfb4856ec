"""A cluster's run: found it, work under change and faults, heal, and require that it comes to rest."""

import asyncio
from contextlib import suppress

from plait.errors import Conflict, NotFound
from tests.simulation import knobs, topics
from tests.simulation.client import Client
from tests.simulation.cluster import Cluster
from tests.simulation.cluster_faults import ClusterFaults
from tests.simulation.history import require
from tests.simulation.operations import Operations
from tests.simulation.reclaiming import remove_all_but_the_kept, require_gone
from tests.simulation.waiting import PATIENT_TIMEOUT_SECONDS, as_client, eventually, insist
from tests.simulation.work import Work
from tests.simulation.workloads import create_topics, require_no_failure
from tests.simulation.world import World

WORK_SECONDS = {"calm": [1.5, 3], "damage": [1.5, 3], "recover": [2, 3], "faults": [2, 3, 4, 7]}
SETTLE_SECONDS = 40
IDLE_SECONDS = 1.2  # longer than the sequencer's beacon
SPARE_KEYS = 10
HARMLESS_PROBLEMS = ("there is no spare server", "the clock of")


async def run(world: World, mode: str, work: Work) -> None:
    random = world.random("scenario")
    size = random.choice([3, 3, 4] if mode == "damage" else [2, 3, 3, 3, 4, 5])
    replicas = min(size, random.choice([2, 2, 3] if mode == "damage" else [1, 2, 2, 2, 3]))
    limits = knobs.small_cluster_limits(random)
    if mode == "calm" or work.NEEDS_PRODUCERS_KEPT:  # a forgotten producer's retry must fail
        limits = knobs.keeping_producers(limits)
    cluster = Cluster(world, limits, replicas, zones=random.randint(1, 3))
    from_single = mode in ("calm", "faults") and random.random() < 0.25
    if from_single:
        world.add_server(limits)
    else:
        await cluster.start(size)
    await as_client(world, create_topics)

    until = world.now + random.choice(WORK_SECONDS[mode]) + from_single + work.EXTRA_SECONDS
    timeouts = [PATIENT_TIMEOUT_SECONDS] if mode == "calm" else [0.5, 2, 8]
    work.start(2, until, timeouts)
    if from_single:
        await asyncio.sleep(0.5)
        await _grow_from_single(world, cluster, size)
    faults = ClusterFaults(world, work.actors)
    await TROUBLES[mode](world, cluster, faults, until)
    await work.finish()
    if mode == "calm":
        require_no_failure(world)
    await cluster.until_whole()
    await as_client(world, work.conclude)
    await as_client(world, lambda client: after_healing(world, cluster, client))
    for server in world.servers:
        server.verify()


async def _grow_from_single(world: World, cluster: Cluster, size: int) -> None:
    [founder] = world.servers
    cluster.enlist(founder)
    await founder.restart()
    await eventually(lambda: cluster.is_up(founder), "a single server did not found its cluster")
    await cluster.start(size - 1)
    world.seen["single server made a member"] += 1


async def _reconfigure(world: World, cluster: Cluster, faults: ClusterFaults, until: float) -> None:
    async def operate(client: Client) -> None:
        operations = Operations(world, cluster, client)
        await operations.perform(operations.planned(), until)

    await as_client(world, operate)


async def _fail(world: World, cluster: Cluster, faults: ClusterFaults, until: float) -> None:
    async def operate(client: Client) -> None:
        operations = Operations(world, cluster, client)
        await operations.perform([*operations.planned(), operations.lose_server], until)

    world.network.unreliable = True
    world.etcd.doubt_chance = world.random("doubt").choice([0, 0.03])
    injecting = asyncio.create_task(faults.inject(faults.some(), until))
    if world.random("operator").random() < 0.5:
        await as_client(world, operate)
    await injecting
    world.etcd.doubt_chance = 0


async def _lose_etcd(world: World, cluster: Cluster, faults: ClusterFaults, until: float) -> None:
    random = world.random("backup")
    await asyncio.sleep(random.uniform(0, 0.5))
    backup = random.choice([{}, dict(world.etcd.data)])
    await as_client(world, lambda client: client.log.add_shard())  # so the backup is old for every server
    cut = cluster.state.head.cut
    await eventually(lambda: all(s.log.state.head.cut >= cut for s in world.servers), "a server lags")
    await asyncio.sleep(random.uniform(0, 1))
    world.etcd.replace(backup)
    # A crash now could lose the last cuts, which a server writes down a little after etcd does.
    kinds = [faults.reset, faults.doubt_etcd, faults.restart, faults.slow_disk]
    injecting = asyncio.create_task(faults.inject(random.sample(kinds, 2), until))
    await asyncio.sleep(random.uniform(0, 1.5))
    await as_client(world, lambda client: insist(client.log.recover, Conflict))
    await injecting


async def _damage(world: World, cluster: Cluster, faults: ClusterFaults, until: float) -> None:
    await asyncio.sleep((until - world.now) * world.random("damage").uniform(0.5, 0.9))
    server, inode, closed = faults.damage()
    await faults.inject([faults.crash, faults.restart, faults.remove_index, faults.reset], until)
    if closed:
        await eventually(
            lambda: server.refused or inode not in server.drive.files.values(),
            "a damaged segment is not mended",
            SETTLE_SECONDS,
        )
    await server.restart()
    await eventually(lambda: server.refused or cluster.is_up(server), "a damaged server stays out")
    if server.refused:
        await as_client(world, lambda client: Operations(world, cluster, client).remove(server))
        cluster.add()


TROUBLES = {"calm": _reconfigure, "faults": _fail, "recover": _lose_etcd, "damage": _damage}


async def after_healing(world: World, cluster: Cluster, client: Client) -> None:
    await cluster.until_whole()
    for topic in topics.ALL:
        write = await client.append(topic)
        require(write.outcome == "stored", "an append failed after the faults had ended", write)
    while (await client.read()).outcome != "complete":  # retention may overtake it
        pass
    await _require_full_strength(world, cluster, client)
    await _require_small_etcd(world, cluster, client)
    await remove_all_but_the_kept(world, client)
    for topic in topics.ALL:
        with suppress(NotFound):
            await client.remove(topic)
    await require_gone(world, topics.ALL)
    await _require_rest(world)
    machines = bool(cluster.state.topics)  # whose records stay
    await eventually(
        lambda: machines or not any(server.holds_records() for server in world.servers),
        "removed records stay on disk",
        SETTLE_SECONDS,
    )


async def _require_full_strength(world: World, cluster: Cluster, client: Client) -> None:
    deadline = world.now + SETTLE_SECONDS
    while problems := [
        problem
        for problem in (await client.log.status()).problems
        if not problem.message.startswith(HARMLESS_PROBLEMS)
    ]:
        require(world.now < deadline, "a healed cluster has problems", *problems)
        await asyncio.sleep(0.3)
    for write in world.history.writes.values():
        if write.outcome == "stored" and write.topic in topics.KEPT:
            copies = sum(server.damaged or server.has_stored(write.value) for server in world.servers)
            require(copies >= cluster.replicas, "a record is short of copies", write, copies)


async def _require_small_etcd(world: World, cluster: Cluster, client: Client) -> None:
    """What a failed pruning left goes with the next, so this keeps the cuts coming."""
    etcd, deadline = world.etcd, world.now + SETTLE_SECONDS
    while max(len(etcd.data), etcd.revisions) > cluster.limits.prune_cuts + SPARE_KEYS:
        require(world.now < deadline, "etcd stays large", len(etcd.data), etcd.revisions)
        await client.append(topics.TRIMMED)
        await asyncio.sleep(0.1)


async def _require_rest(world: World) -> None:
    deadline, before = world.now + SETTLE_SECONDS, None
    while before != world.etcd.data:
        require(world.now < deadline, "an idle cluster goes on committing cuts")
        before = dict(world.etcd.data)
        await asyncio.sleep(IDLE_SECONDS)
