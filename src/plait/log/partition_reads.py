"""Reading and searching within one partition. Only that partition's batches are ever read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from plait.errors import Corrupt
from plait.log.state import Partition
from plait.storage.index import Entry, Test
from plait.storage.store import View
from plait.wire import records


class Wanted(NamedTuple):
    partition: Partition
    offset: int
    max_bytes: int


class Timed(NamedTuple):
    """A record found by its time."""

    offset: int
    position: int
    timestamp: int
    leader_epoch: int


async def fetch(
    view: View, wanted: Sequence[Wanted], max_bytes: int, max_batches: int
) -> list[list[memoryview] | Corrupt]:
    """Whole batches for each partition, from the one that holds its offset.

    The very first batch is given whatever its size, so no limit can hide a record.
    """
    plans: defaultdict[int, list[tuple[int, list[Entry]]]] = defaultdict(list)  # by the segment's place
    results: list[list[memoryview] | Corrupt] = [[] for _ in wanted]
    for number, (partition, offset, partition_bytes) in enumerate(wanted):
        if offset >= partition.end_offset or (plans and min(max_bytes, max_batches) <= 0):
            continue
        try:
            place, entries = await _from_offset(view, partition, offset)
        except Corrupt as damage:
            results[number] = damage
            continue
        if offset < partition.start_offset:  # trimmed meanwhile; what was found may begin past the offset
            continue
        taken: list[Entry] = []
        for entry in entries:
            if (plans or taken) and (entry.size > min(partition_bytes, max_bytes) or max_batches <= 0):
                break
            taken.append(entry)
            partition_bytes -= entry.size
            max_bytes -= entry.size
            max_batches -= 1
        if taken:
            plans[place].append((number, taken))

    for place, plan in plans.items():
        outcomes = await view.read_each(place, [entries for _, entries in plan])
        for (number, _), outcome in zip(plan, outcomes, strict=True):
            results[number] = outcome
    return results


async def first_entry(view: View, partition: Partition, test: Test) -> Entry | None:
    """The first kept batch that passes a test which, once passed, all later batches pass."""
    _, entries = await _search(view, partition, _kept_and(partition, test))
    return next(entries, None)


async def entry_at(view: View, partition: Partition, offset: int) -> Entry | None:
    _, entries = await _from_offset(view, partition, offset)
    return next(entries, None)


async def first_at_time(
    view: View, partition: Partition, time_ms: int, below: int | None = None
) -> Timed | None:
    """The first kept record whose time is `time_ms` or later, if its batch lies below position `below`."""
    if partition.peak_timestamp < time_ms:
        return None
    start = partition.start_offset
    place, entries = await _search(
        view, partition, _kept_and(partition, lambda e: e.peak_timestamp >= time_ms)
    )
    # The first batch nearly always has the record. It may not, if the peak came from a removed one.
    while True:
        entry = None
        for entry in entries:
            if below is not None and entry.position >= below:
                return None
            if entry.timestamp >= time_ms:
                [batch] = await view.read(place, [entry])
                for record in records.records(records.uncompressed(batch)):
                    if record.offset >= start and (timestamp := records.timestamp_of(record)) >= time_ms:
                        position = entry.position + record.offset - entry.offset
                        return Timed(record.offset, position, timestamp, entry.leader_epoch)
        if entry is None:
            return None
        place, entries = await _from_offset(view, partition, entry.end_offset)


def _kept_and(partition: Partition, test: Test) -> Test:
    start = partition.start_offset
    return lambda entry: entry.end_offset > start and test(entry)


async def _from_offset(view: View, partition: Partition, offset: int) -> tuple[int, Iterator[Entry]]:
    return await _search(view, partition, lambda entry: entry.offset + entry.count > offset, offset)


async def _search(
    view: View, partition: Partition, test: Test, offset: int = -1
) -> tuple[int, Iterator[Entry]]:
    """The first segment with a batch that passes, and the partition's entries there from that one on.

    A binary search over directories, which begins at the newest because most readers are near the tail.
    Given the `offset` that is sought, it ends as soon as it meets it.
    """
    key = partition.key
    low = view.place_of(max(partition.first_position, partition.removal.below))
    middle = high = view.place_of(partition.end_position - 1)
    found = None
    while low <= high:
        place, share = middle, None
        while place >= low and (share := (await view.directory(place)).share(key)) is None:
            place -= 1
        if share is None or not test(share.last):
            low = middle + 1
        else:
            found, high = place, place - 1
            if share.first_offset <= offset:
                break
        middle = (low + high) // 2
    if found is None:
        return 0, iter(())
    return found, (await view.index(found)).partition_entries(key, test)
