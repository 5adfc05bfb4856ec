"""Reading and searching one partition in one store. Only that partition's batches are ever read."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from plait.errors import Corrupt, Error, Invalid
from plait.log.queries import Bounds, Stay, Timed
from plait.log.state import Partition
from plait.ordering.changes import NewStart
from plait.storage.batches import Batches
from plait.storage.index import Entry, Test
from plait.storage.store import View
from plait.wire import records
from plait.wire.batch import empty_batch

Hidden = Callable[[Entry, memoryview], bool]


async def fetch(
    view: View,
    wanted: Sequence[tuple[Partition, Stay, int]],
    max_bytes: int,
    max_batches: int,
    hidden: Hidden | None,
) -> list[Batches]:
    """For each stay and size: whole batches, from the one that holds the stay's start or else the next.

    The very first batch is given whatever its size, so no limit can hide a record.
    """
    plans: defaultdict[int, list[tuple[int, list[Entry]]]] = defaultdict(list)  # by the segment's place
    results: list[Batches] = [[] for _ in wanted]
    half_bytes, full = max_bytes // 2, False
    for number, (partition, stay, partition_bytes) in enumerate(wanted):
        if plans and (full or min(max_bytes, max_batches) <= 0):
            break
        if stay.end is None:
            raise Invalid("a fetch must say where it ends")
        try:
            place, entries = await _from_offset(view, partition, stay.start)
        except Corrupt as damage:
            results[number] = damage
            continue
        if stay.start < partition.start_offset:  # trimmed meanwhile, which must not pass for a gap
            continue
        taken: list[Entry] = []
        for entry in _within(stay, entries):
            if (plans or taken) and (entry.size > min(partition_bytes, max_bytes) or max_batches <= 0):
                full = max_bytes < min(entry.size, half_bytes)  # not worth a search of each of the others
                break
            taken.append(entry)
            partition_bytes -= entry.size
            max_bytes -= entry.size
            max_batches -= 1
        else:
            if not taken:
                results[number] = [empty_batch(stay.end)]
        if taken:
            plans[place].append((number, taken))

    for place, plan in plans.items():
        outcomes = await view.read_each(place, [entries for _, entries in plan])
        for (number, taken), outcome in zip(plan, outcomes, strict=True):
            if hidden and not isinstance(outcome, Error):
                shown = [
                    batch for entry, batch in zip(taken, outcome, strict=False) if not hidden(entry, batch)
                ]
                if not shown or shown[-1] is not outcome[-1]:
                    shown.append(empty_batch(taken[len(outcome) - 1].end_offset))
                outcome = shown
            results[number] = outcome
    return results


async def first_position(view: View, partition: Partition, stay: Stay) -> int | None:
    entry = await _first_from(view, partition, stay, stay.start)
    return entry.position + max(0, stay.start - entry.offset) if entry else None


async def first_at_time(
    view: View, partition: Partition, stay: Stay, time_ms: int, below: int | None, hidden: Hidden
) -> Timed | None:
    start = max(stay.start, partition.start_offset)
    place, entries = await _search(view, partition, Bounds(offset=start, timestamp=time_ms - 1).passed_by)
    # The first batch nearly always has the record. It may not, if the peak came from a removed or hidden one.
    while True:
        entry = None
        for entry in _within(stay, entries):
            if below is not None and entry.position >= below:
                return None
            if entry.timestamp >= time_ms:
                [batch] = await view.read(place, [entry])
                if hidden(entry, batch):
                    continue
                for record in records.records(records.uncompressed(batch)):
                    if record.offset >= start and (timestamp := records.timestamp_of(record)) >= time_ms:
                        position = entry.position + record.offset - entry.offset
                        return Timed(record.offset, position, timestamp, entry.leader_epoch)
        if entry is None:
            return None
        place, entries = await _from_offset(view, partition, entry.end_offset)


async def new_start(view: View, partition: Partition, stay: Stay, bounds: Bounds) -> NewStart | None:
    start = max(stay.start, partition.start_offset)
    # The partition may have moved since the stay was worked out.
    stint = next((stint for stint in partition.stints if stint.offset > start), None)
    if (stint or partition).shard != stay.shard:
        return None
    ending = stint or replace(partition.end)  # as of now
    stay, offset = replace(stay, end=ending.offset), ending.offset
    _, entries = await _search(
        view, partition, lambda entry: entry.end_offset > start and bounds.passed_by(entry)
    )
    if kept := next(_within(stay, entries), None):
        offset = kept.offset + max(0, bounds.position - kept.position)
    if bounds.offset >= 0:  # even within a batch or a gap
        offset = min(bounds.offset, ending.offset)
    if offset <= start:
        return None
    last = await _first_from(view, partition, stay, offset - 1)
    in_gap = last is None or last.offset >= offset
    if in_gap and max(bounds.offset, bounds.position) < 0 and bounds.passed_in(ending):
        # Retention stops short of it: the gap may be young, and a consumer may be within it.
        last = await _last_before(view, partition, stay, start, offset)
        offset, in_gap = last.end_offset if last else start, False
    if offset <= max(start, partition.start_offset):
        return None
    if last and not in_gap:
        freed = last.size if offset == last.end_offset else 0
        position, bytes_before = last.position + offset - last.offset, last.bytes_before + freed
    else:
        position, bytes_before = (
            (last.position, last.bytes_before) if last else (ending.position, ending.bytes)
        )
    if bounds.position >= 0:
        position = min(position, bounds.position)
    return NewStart(partition.index, offset, position, bytes_before)


async def _first_from(view: View, partition: Partition, stay: Stay, offset: int) -> Entry | None:
    return next(_within(stay, (await _from_offset(view, partition, offset))[1]), None)


async def _last_before(view: View, partition: Partition, stay: Stay, start: int, end: int) -> Entry | None:
    """The last batch between two offsets, by bisection."""
    last, low, middle, high = None, start, start, end
    while low < high:
        entry = await _first_from(view, partition, stay, middle)
        if entry and entry.offset < end:
            last, low = entry, entry.end_offset
        else:
            high = middle
        middle = (low + high) // 2
    return last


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
