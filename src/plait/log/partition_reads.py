"""Reading and searching one partition in one store. Only that partition's batches are ever read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from plait.errors import Corrupt
from plait.log.queries import Bounds, Stay, Timed
from plait.log.state import Partition
from plait.ordering.changes import NewStart
from plait.storage.index import Entry, Test
from plait.storage.store import View
from plait.wire import records


async def fetch(
    view: View, wanted: Sequence[tuple[Partition, int, int]], max_bytes: int, max_batches: int
) -> list[list[memoryview] | Corrupt]:
    """For each partition, offset and size: whole batches, from the one that holds the offset.

    The very first batch is given whatever its size, so no limit can hide a record.
    """
    plans: defaultdict[int, list[tuple[int, list[Entry]]]] = defaultdict(list)  # by the segment's place
    results: list[list[memoryview] | Corrupt] = [[] for _ in wanted]
    for number, (partition, offset, partition_bytes) in enumerate(wanted):
        if plans and min(max_bytes, max_batches) <= 0:
            break
        try:
            place, entries = await _from_offset(view, partition, offset)
        except Corrupt as damage:
            results[number] = damage
            continue
        taken: list[Entry] = []
        for entry in entries:
            if entry.offset > offset:  # those between were trimmed meanwhile, or are on other servers
                break
            if (plans or taken) and (entry.size > min(partition_bytes, max_bytes) or max_batches <= 0):
                break
            taken.append(entry)
            offset = entry.offset + entry.count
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


async def first_at_time(
    view: View, partition: Partition, stay: Stay, time_ms: int, below: int | None
) -> Timed | None:
    start = max(stay.start, partition.start_offset)
    place, entries = await _search(view, partition, Bounds(offset=start, timestamp=time_ms - 1).passed_by)
    # The first batch nearly always has the record. It may not, if the peak came from a removed one.
    while True:
        entry = None
        for entry in _within(stay, entries):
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


async def new_start(view: View, partition: Partition, stay: Stay, bounds: Bounds) -> NewStart | None:
    start = max(stay.start, partition.start_offset)
    offset = partition.end.offset if stay.end is None else stay.end
    _, entries = await _search(
        view, partition, lambda entry: entry.end_offset > start and bounds.passed_by(entry)
    )
    if kept := next(_within(stay, entries), None):
        offset = kept.offset + max(0, bounds.position - kept.position)
    if offset <= start:
        return None
    last = next((await _from_offset(view, partition, offset - 1))[1], None)
    if last is None or offset <= partition.start_offset:
        return None
    freed = last.size if offset == last.end_offset else 0
    return NewStart(partition.index, offset, last.position + offset - last.offset, last.bytes_before + freed)


def _within(stay: Stay, entries: Iterator[Entry]) -> Iterator[Entry]:
    return takewhile(
        lambda entry: entry.shard == stay.shard and (stay.end is None or entry.offset < stay.end), entries
    )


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
    low = view.place_of(max(partition.end.first_position, partition.removal.below))
    middle = high = view.place_of(partition.end.position - 1)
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
