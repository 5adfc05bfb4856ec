"""Works out where partitions should begin, for a trim or a retention policy. A cut then makes it so."""

import asyncio
from collections.abc import Callable

from plait.log import partition_reads
from plait.log.state import Partition, State, Topic
from plait.ordering.changes import NewStart, TrimTopic
from plait.storage.index import Entry
from plait.storage.store import Store, View
from plait.wire.topics import Retention


async def trim_before(store: Store, topic: Topic, position: int) -> TrimTopic:
    starts = []
    for partition in topic.partitions:
        with store.view() as view:
            end = partition.end_offset
            kept = await partition_reads.first_entry(
                view, partition, lambda e: e.position + e.count > position
            )
            offset = kept.offset + max(0, position - kept.position) if kept else end
            starts += await _new_start(view, partition, offset)
    return TrimTopic(topic.id, starts)


class Expiry:
    """Finds what the topics' retention policies no longer keep."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._oldest_ms: dict[int, int] = {}  # by partition key: no kept batch was appended earlier

    def forget_deleted(self, state: State) -> None:
        self._oldest_ms = {key: ms for key, ms in self._oldest_ms.items() if key in state.partitions}

    async def expired(self, topic: Topic, now_ms: int) -> TrimTopic:
        policy = topic.retention
        starts = []
        for partition in topic.partitions:
            too_old = policy.ms is not None and self._oldest_ms.get(partition.key, 0) < now_ms - policy.ms
            too_big = policy.bytes is not None and partition.end_bytes - partition.start_bytes > policy.bytes
            if (too_old or too_big) and partition.start_offset < partition.end_offset:
                with self._store.view() as view:
                    end = partition.end_offset
                    kept = await partition_reads.first_entry(
                        view, partition, _keeps(policy, partition, now_ms)
                    )
                    offset = kept.offset if kept else end
                    if kept and offset <= partition.start_offset:
                        self._oldest_ms[partition.key] = kept.appended_ms
                    starts += await _new_start(view, partition, offset)
        return TrimTopic(topic.id, starts, policy)


def _keeps(policy: Retention, partition: Partition, now_ms: int) -> Callable[[Entry], bool]:
    """A batch goes once it is too old, or once the batches after it fill the size limit without it."""
    end_bytes = partition.end_bytes
    return lambda entry: (
        (policy.ms is None or entry.appended_ms >= now_ms - policy.ms)
        and (policy.bytes is None or end_bytes - entry.bytes_before - entry.size < policy.bytes)
    )


async def _new_start(view: View, partition: Partition, offset: int) -> list[NewStart]:
    await asyncio.sleep(0)  # a topic can have thousands of partitions
    last = (
        await partition_reads.entry_at(view, partition, offset - 1)
        if offset > partition.start_offset
        else None
    )
    if last is None or offset <= partition.start_offset:
        return []
    freed = last.size if offset == last.end_offset else 0
    return [
        NewStart(partition.index, offset, last.position + offset - last.offset, last.bytes_before + freed)
    ]
