"""Starts a server whose open journal segment is damaged, if the others have all that it held.

The damaged segment is closed as it is, and a new one begins from another server's state. From then on it is
like any damaged file: readers get another copy, and it is mended in the background.
"""

import asyncio
import logging
from contextlib import suppress

from plait.cluster.joining import RETRY_SECONDS, fetch_snapshot
from plait.cluster.settings import ClusterSettings
from plait.errors import Corrupt, NotNow, Unavailable
from plait.log import shards
from plait.log.state import State
from plait.ordering.box import Box
from plait.runtime.seams import Disk, Runtime
from plait.storage.incarnations import read_incarnations
from plait.storage.journal import DamagedJournal, DiskFull, create_segment
from plait.storage.limits import Limits
from plait.storage.segments import Segment, survey

SALVAGE_SECONDS = 10.0

logger = logging.getLogger("plait")


async def salvage(
    runtime: Runtime, disk: Disk, settings: ClusterSettings, limits: Limits, damage: DamagedJournal
) -> None:
    """Raises Corrupt, having changed nothing, if records could be lost."""
    incarnations = await disk.run(lambda: read_incarnations(disk))
    if not incarnations:
        raise damage
    store, loop = settings.connect(), asyncio.get_running_loop()
    deadline = loop.time() + SALVAGE_SECONDS
    try:
        while True:
            try:
                state = await _state_without_me(runtime, Box(store), incarnations)
                break
            except Unavailable as obstacle:
                if loop.time() >= deadline:
                    raise Corrupt(f"{damage}; it cannot be mended now, since {obstacle}") from None
                await asyncio.sleep(RETRY_SECONDS)
    finally:
        await store.close()

    def begin_anew() -> None:
        number = survey(disk.names())[0][-1].last + 1
        segment = Segment(number, number, state.head.tail)
        create_segment(disk, segment, runtime.random.getrandbits(64), [((), state.checkpoint())], limits)

    with suppress(DiskFull):
        await disk.run(begin_anew)
        logger.error("%s; its records will be fetched from the other servers", damage)
        return
    raise Corrupt(f"{damage}; it cannot be mended now, since the disk is full")


async def _state_without_me(runtime: Runtime, box: Box, incarnations: list[int]) -> State:
    """The cluster's present state, once nothing in it depends on what this server knew."""
    head = await box.head()
    if head is None:
        raise NotNow("etcd is empty")
    state = State.restore(
        (await fetch_snapshot(runtime, await box.addresses(), head.cluster_id, head.cut))[1]
    )
    me = next((server for server in state.members() if server.incarnation in incarnations), None)
    if me is None:
        raise NotNow("the cluster has no server with this directory")
    state.make_mine(me.token)
    if me.up:
        raise NotNow(f"the cluster still takes server {me.id} to be up")
    for partition in state.partitions.values():
        if partition.shard in state.shards and state.knows_end_of(partition):
            raise NotNow(f"no other server has said where shard {partition.shard} ended")
    for number in shards.holding(state.topics.values()):
        if state.holders(state.shards[number]) == [me.id]:
            raise NotNow(f"no other server has shard {number}")
    return state
