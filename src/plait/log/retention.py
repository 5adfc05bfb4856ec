"""Works out where partitions should begin, for a trim or a retention policy. A cut then makes it so."""

import asyncio

from plait.log.archive import Archive
from plait.log.queries import Bounds
from plait.log.state import State, Topic
from plait.ordering.changes import TrimTopic


async def trim_before(archive: Archive, topic: Topic, position: int) -> TrimTopic:
    starts = []
    for partition in topic.partitions:
        if start := await archive.new_start(partition, Bounds(position=position)):
            starts.append(start)
        await asyncio.sleep(0)  # a topic can have thousands of partitions
    return TrimTopic(topic.id, starts)


async def expired(state: State, archive: Archive, topic: Topic, now_ms: int, *, by_age: bool) -> TrimTopic:
    """What the topic's policy no longer keeps, in the partitions of which this server is primary.

    A batch goes once it is too old, or once the batches after it fill the size limit without it.
    A hold keeps it all the same.
    """
    policy = topic.retention
    starts = []
    for partition in topic.partitions:
        end = partition.end
        if state.primary_of(partition) != state.me or partition.start_offset == end.offset:
            continue
        bounds = Bounds(
            bytes=-1 if policy.bytes is None else end.bytes - policy.bytes,
            appended_ms=-1 if policy.ms is None else now_ms - policy.ms - 1,
        )
        if (by_age and policy.ms is not None) or bounds.bytes > partition.start_bytes:
            start = await archive.new_start(partition, bounds)
            if start and start.position > topic.held_from:
                start = await archive.new_start(partition, Bounds(position=topic.held_from))
            if start:
                starts.append(start)
            await asyncio.sleep(0)
    return TrimTopic(topic.id, starts, policy)
