"""Waits in virtual time, each of which fails the run if it never ends."""

import asyncio
from collections.abc import Awaitable, Callable

from plait.errors import Error, OutcomeUnknown, Unavailable
from plait.runtime.seams import T
from tests.simulation.client import Client
from tests.simulation.history import require
from tests.simulation.world import World

PATIENT_TIMEOUT_SECONDS = 30
PROGRESS_SECONDS = 120


async def as_client(world: World, script: Callable[[Client], Awaitable[None]]) -> None:
    """Run a script to its end, on a host of its own."""
    host = world.add_host(f"operator-{len(world.hosts)}")

    async def run() -> None:
        client = Client(world, host, PATIENT_TIMEOUT_SECONDS)
        await script(client)
        await client.log.close()

    task = host.spawn(run())
    await eventually(task.done, "a client made no progress", 2 * PROGRESS_SECONDS)
    world.hosts.remove(host)
    task.result()


async def eventually(holds: Callable[[], object], promise: str, seconds: float = PROGRESS_SECONDS) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not holds():
        require(loop.time() < deadline, promise)
        await asyncio.sleep(0.1)


async def insist(call: Callable[[], Awaitable[T]], *also: type[Error]) -> T:
    """As an operator does: try again after an error that may pass."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + PROGRESS_SECONDS / 2
    while True:
        try:
            return await call()
        except (Unavailable, OutcomeUnknown, *also) as error:
            require(loop.time() < deadline, "an operator's call never succeeded", error)
        await asyncio.sleep(0.2)
