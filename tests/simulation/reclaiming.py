"""Space really comes back: judged by the bytes in the files, and not by what their indexes list."""

import asyncio
import re
from collections.abc import Collection
from contextlib import suppress

from plait.errors import NotFound
from tests.simulation import topics
from tests.simulation.client import VALUE_PATTERN, Client
from tests.simulation.history import require
from tests.simulation.world import World

RECLAIM_SECONDS = 40


async def remove_all_but_the_kept(world: World, client: Client) -> None:
    await client.remove(topics.TRIMMED, await client.tail())
    for topic in (topics.AGED, topics.CAPPED, topics.DELETED):
        with suppress(NotFound):
            await client.remove(topic)
    await require_gone(world, set(topics.ALL).difference(topics.KEPT))
    require((await client.read(*topics.KEPT, position=0)).outcome == "complete", "kept records are gone")


async def require_gone(world: World, removed: Collection[str]) -> None:
    """Also those that were written and then refused, or never ordered."""
    deadline = world.now + RECLAIM_SECONDS
    while left := _on_disk(world, removed):
        require(world.now < deadline, "removed records stay on disk", *left[:3])
        await asyncio.sleep(0.2)


def _on_disk(world: World, names: Collection[str]) -> list[tuple]:
    writes = world.history.writes
    files = [
        (str(server.address), name, bytes(inode.cache))
        for server in world.servers
        for name, inode in server.drive.files.items()
    ]
    if not world.seen["folder given up"]:  # a server that has lost its claim leaves its old folder alone
        files += [("the bucket", key, data) for key, data in world.bucket.data.items()]
    return [
        (where, name, writes[value])
        for where, name, content in files
        for value in re.findall(VALUE_PATTERN, content)
        if value in writes and writes[value].topic in names  # damage can make up a value
    ]
