"""One run: set up, work under faults, heal, require progress, and judge the history."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal, NamedTuple

from plait.errors import Corrupt, NotFound, Unavailable
from tests.simulation import checkers, knobs, probes, topics
from tests.simulation.client import VALUE_PATTERN, Client
from tests.simulation.faults import Faults
from tests.simulation.history import require
from tests.simulation.workloads import Workload, create_topics, keep_fetching
from tests.simulation.world import World

WORK_SECONDS = [1.5, 1.5, 3, 5]
PATIENT_TIMEOUT_SECONDS = 30
PROGRESS_SECONDS = 120
RECLAIM_SECONDS = 30
EMPTY_LOG_BYTES = 16 << 10  # a checkpoint, the journal's reserve and its growth, and empty runs

Mode = Literal["faults", "calm", "damage"]


class Result(NamedTuple):
    digest: str
    seen: Counter[str]


def mode_of(seed: int) -> Mode:
    return {0: "calm", 1: "damage", 2: "damage"}.get(seed % 10, "faults")


def simulate(seed: int) -> Result:
    """Raises if the seed breaks a promise."""
    with judged(seed) as world:
        world.run(_scenario(world, mode_of(seed)))
    return Result(world.history.digest(), +world.seen)


@contextmanager
def judged(seed: int) -> Iterator[World]:
    """A world whose history is checked when the block ends."""
    world = World(seed)
    with ExitStack() as stack:
        knobs.shrink_constants(world.random("constants"), stack)
        probes.watch(world, stack)
        stack.callback(world.scheduler.close)
        try:
            yield world
        finally:  # these come first, since they are the likely cause of any other failure
            errors = world.scheduler.unhandled()
            require(not errors, "\n".join(errors[:3]))
            checkers.check(world.history)


async def as_client(world: World, script: Callable[[Client], Awaitable[None]]) -> None:
    """Run a script to its end, on a host of its own."""
    host = world.add_host(f"operator-{len(world.hosts)}")

    async def run() -> None:
        client = Client(world, host, PATIENT_TIMEOUT_SECONDS)
        await script(client)
        await client.log.close()

    task = host.spawn(run())
    await eventually(task.done, "a client made no progress", PROGRESS_SECONDS)
    world.hosts.remove(host)
    task.result()


async def eventually(holds: Callable[[], object], promise: str, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not holds():
        require(loop.time() < deadline, promise)
        await asyncio.sleep(0.1)


async def _scenario(world: World, mode: Mode) -> None:
    random = world.random("scenario")
    world.add_server(knobs.small_limits(random))
    if mode == "faults" and random.random() < 0.3:
        faults = Faults(world, [])
        await faults.inject([faults.trap], world.now + 0.01)  # into the very first start
    await as_client(world, create_topics)

    seconds = random.choice(WORK_SECONDS)
    until = world.now + seconds
    timeouts = [PATIENT_TIMEOUT_SECONDS] if mode == "calm" else [0.5, 2, 8]
    hosts = [world.add_host(f"client-{number}") for number in range(random.randint(2, 3))]
    workloads = [Workload(world, host, until, timeouts) for host in hosts]
    for workload in workloads:
        workload.start()
    for server in world.servers:
        world.outside.create_task(keep_fetching(world, server, until))

    faults = Faults(world, workloads)
    if mode == "faults":
        await faults.inject(faults.some(), until)
    elif mode == "damage":
        await asyncio.sleep(seconds * random.uniform(0.3, 0.9))
        faults.damage()
        # No loss of power here: after one, damage to the very last block looks like a torn write.
        await faults.inject([faults.crash, faults.restart, faults.remove_index, faults.reset], until)
    await eventually(lambda: all(w.task.done() for w in workloads), "a client is stuck", PROGRESS_SECONDS)

    if mode == "calm":
        failed = [write for write in world.history.writes.values() if write.error not in (None, "Conflict")]
        require(not failed and not world.seen["call failed"], "a call failed without a fault", *failed[:3])
    if mode == "damage":
        await as_client(world, lambda client: _read_what_is_left(world, client))
    else:
        await as_client(world, lambda client: _after_healing(world, client))
    for server in world.servers:
        server.verify()


async def _after_healing(world: World, client: Client) -> None:
    for topic in topics.ALL:
        write = await client.append(topic)
        require(write.outcome == "stored", "an append failed after the faults had ended", write)
    status = await client.log.status()
    require(status.writable and not status.problems, "a healed log has problems", status)
    while (await client.read()).outcome != "complete":  # retention may overtake it
        pass

    await client.remove(topics.TRIMMED, await client.tail())
    for topic in (topics.AGED, topics.CAPPED, topics.DELETED):
        with suppress(NotFound):
            await client.remove(topic)
    await eventually(lambda: not _removed_values(world), "removed records stay on disk", RECLAIM_SECONDS)
    require((await client.read(*topics.KEPT, position=0)).outcome == "complete", "kept records are gone")

    for topic in topics.KEPT:
        await client.log.delete_topic(topic)
    await eventually(
        lambda: all(server.drive.used_bytes() <= EMPTY_LOG_BYTES for server in world.servers),
        "the space of an emptied log does not come back",
        RECLAIM_SECONDS,
    )


def _removed_values(world: World) -> list[bytes]:
    files = [inode.cache for server in world.servers for inode in server.drive.files.values()]
    values = [value for content in files for value in re.findall(VALUE_PATTERN, bytes(content))]
    return [value for value in values if world.history.writes[value].topic not in topics.KEPT]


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
