"""A single server's run: set up, work under faults, heal, and require progress."""

import asyncio

from plait.errors import Corrupt, Unavailable
from tests.simulation import cold, knobs, topics
from tests.simulation.client import Client
from tests.simulation.faults import Faults
from tests.simulation.history import require
from tests.simulation.reclaiming import RECLAIM_SECONDS, remove_all_but_the_kept, require_gone
from tests.simulation.waiting import PATIENT_TIMEOUT_SECONDS, as_client, eventually
from tests.simulation.work import Work
from tests.simulation.workloads import create_topics, require_no_failure
from tests.simulation.world import World

WORK_SECONDS = [1.5, 1.5, 3, 5]
EMPTY_LOG_BYTES = 16 << 10  # a checkpoint, the journal's reserve and its growth, and empty runs


async def run(world: World, mode: str, work: Work) -> None:
    random = world.random("scenario")
    limits = knobs.small_limits(random)
    world.add_server(knobs.keeping_producers(limits) if work.NEEDS_PRODUCERS_KEPT else limits)
    if mode == "faults" and random.random() < 0.3:
        faults = Faults(world, [])
        await faults.inject([faults.trap], world.now + 0.01)  # into the very first start
    await as_client(world, create_topics)

    seconds = random.choice(WORK_SECONDS) + work.EXTRA_SECONDS
    until = world.now + seconds
    timeouts = [PATIENT_TIMEOUT_SECONDS] if mode == "calm" else [0.5, 2, 8]
    work.start(random.randint(2, 3), until, timeouts)

    faults = Faults(world, work.actors)
    if mode == "faults":
        await faults.inject(faults.some(), until)
    elif mode == "damage":
        await asyncio.sleep(seconds * random.uniform(0.3, 0.9))
        faults.damage()
        # No loss of power here: after one, damage to the very last block looks like a torn write.
        await faults.inject([faults.crash, faults.restart, faults.remove_index, faults.reset], until)
    await work.finish()

    if mode == "calm":
        require_no_failure(world)
    if mode == "damage":
        await as_client(world, lambda client: _read_what_is_left(world, client))
    else:
        await as_client(world, work.conclude)
        await as_client(world, lambda client: _after_healing(world, client, empties=not work.USES_MACHINES))
    for server in world.servers:
        server.verify()


async def _after_healing(world: World, client: Client, *, empties: bool) -> None:
    for topic in topics.ALL:
        write = await client.append(topic)
        require(write.outcome == "stored", "an append failed after the faults had ended", write)
    status = await cold.status_once_the_bucket_is_back(world, client)
    require(status.writable and not status.problems, "a healed log has problems", status)
    while (await client.read()).outcome != "complete":  # retention may overtake it
        pass

    await remove_all_but_the_kept(world, client)
    for topic in topics.KEPT:
        await client.log.delete_topic(topic)
    await require_gone(world, topics.ALL)
    await eventually(
        lambda: not empties or all(server.drive.used_bytes() <= EMPTY_LOG_BYTES for server in world.servers),
        "the space of an emptied log does not come back",
        RECLAIM_SECONDS,
    )


async def _read_what_is_left(world: World, client: Client) -> None:
    """Each read is whole and right, as the checkers see to, or it fails aloud."""
    for names in [(), *((topic,) for topic in topics.PARTITIONS)]:
        try:
            await client.read(*names)
        except Corrupt:
            world.seen["read refused on damage"] += 1
        except Unavailable:
            require(
                any(server.refused for server in world.servers), "a damaged log neither serves nor says why"
            )
            return
