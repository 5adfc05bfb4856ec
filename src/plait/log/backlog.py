"""How much of a compacted topic in this server's files is new, and whether that calls for a sweep."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from plait.log.queries import Bounds
from plait.log.state import State, Topic
from plait.storage.index import keys_of_topic
from plait.storage.store import Store, View
from plait.wire.topics import Compaction

SHARES_AT_A_TIME = 200


@dataclass(slots=True)
class Backlog:
    """Batches that are too young to be compacted count as neither clean nor dirty."""

    partitions: set[int] = field(default_factory=set)  # the keys of those that have batches here
    clean_bytes: int = 0
    dirty_bytes: int = 0
    waited_ms: int = 0  # the age of the oldest dirty batch

    def is_overdue(self, policy: Compaction) -> bool:
        return self.dirty_bytes > 0 and policy.max_lag_ms is not None and self.waited_ms >= policy.max_lag_ms

    def is_ripe(self, policy: Compaction) -> bool:
        dirty = self.dirty_bytes
        return dirty > 0 and dirty >= policy.dirty_ratio * (self.clean_bytes + dirty)


def too_young(policy: Compaction, now_ms: int) -> Bounds:
    return Bounds(appended_ms=now_ms - policy.min_lag_ms if policy.min_lag_ms else 1 << 63)


async def measure(
    state: State, stores: Iterable[Store], topic: Topic, swept: int, young: Bounds, now_ms: int
) -> Backlog:
    """From position `swept` on it is dirty. Only where that part begins and ends is an index read."""
    backlog, new = Backlog(), Bounds(position=swept)

    async def add(view: View) -> None:
        dated = ended = False
        for place in range(view.place_of(topic.first_position), len(view.segments)):
            directory = await view.directory(place)
            dating, ending = not dated, not ended
            for number, key in enumerate(keys_of_topic(directory.keys, topic.number)):
                share, partition = directory.share(key), state.partitions.get(key)
                if not number % SHARES_AT_A_TIME:
                    await asyncio.sleep(0)
                if not (share and partition and share.last.end_offset > partition.start_offset):
                    continue
                backlog.partitions.add(key)
                if not ending:
                    continue
                dirty = share.bytes
                if view.segments[place].start < swept:
                    dirty = await view.bytes_from(place, share, new.passed_by)
                backlog.clean_bytes += share.bytes - dirty
                if dirty and dating:
                    first = next((await view.index(place)).partition_entries(key, new.passed_by))
                    backlog.waited_ms, dated = max(backlog.waited_ms, now_ms - first.appended_ms), True
                excluded = await view.bytes_from(place, share, young.passed_by)
                backlog.dirty_bytes += max(0, dirty - excluded)
                ended |= excluded > 0

    for store in stores:
        with store.view() as view:
            await add(view)
    return backlog
