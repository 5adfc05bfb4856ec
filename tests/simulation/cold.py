"""What must hold of the bucket once a run has healed."""

import asyncio

from plait import Status
from plait.storage.segments import cold_numbers
from tests.simulation.client import Client
from tests.simulation.waiting import eventually
from tests.simulation.world import World

TIDY_SECONDS = 30


def orphans(world: World) -> list[str]:
    """The parts that no stub of a present server names."""
    named = {f"{number:016x}" for server in world.servers for number in cold_numbers(server.drive.files)}
    return [key for key in world.bucket.data if "/parts/" in key and key.split("/")[-2] not in named]


async def status_once_the_bucket_is_back(world: World, client: Client) -> Status:
    """A server learns that at its next try."""
    deadline = world.now + TIDY_SECONDS
    while True:
        status = await client.log.status()
        if world.now > deadline or all(problem.layer != "bucket" for problem in status.problems):
            return status
        await asyncio.sleep(0.3)


async def require_tidy_bucket(world: World) -> None:
    """Unless damage keeps a server from starting, or has cost it its claim and so its old folder."""
    if not (world.seen["folder given up"] or any(server.refused for server in world.servers)):
        await eventually(lambda: not orphans(world), "orphans stay in the bucket", TIDY_SECONDS)
