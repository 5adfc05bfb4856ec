"""Reading stored batches, each checked against its index entry."""

from collections.abc import Sequence
from contextlib import closing
from itertools import chain, islice

from plait.errors import Corrupt, Error
from plait.runtime.seams import Disk
from plait.storage.blocks import unreadable
from plait.storage.index import Entry
from plait.storage.segments import Segment

# Batches closer than this are fetched in one read. It spans the framing between two blocks.
MAX_GAP_BYTES = 256

Batches = list[memoryview] | Error


def read_batches(disk: Disk, segment: Segment, lists: Sequence[Sequence[Entry]]) -> list[Batches]:
    """For each list, its batches up to the first damaged one; or the damage, if that comes first."""
    try:
        batches = iter(_read(disk, segment, list(chain.from_iterable(lists))))
    except OSError as error:
        return [unreadable(segment.name, error)] * len(lists)
    return [_check(segment, entries, list(islice(batches, len(entries)))) for entries in lists]


def _check(
    segment: Segment, entries: Sequence[Entry], batches: list[memoryview]
) -> list[memoryview] | Corrupt:
    for good, (entry, batch) in enumerate(zip(entries, batches, strict=True)):
        if not entry.matches(batch):
            return batches[:good] or Corrupt(
                f"positions {entry.position} to {entry.position + entry.count - 1} are damaged"
                f" ({segment.name}, byte {entry.location})"
            )
    return batches


def _read(disk: Disk, segment: Segment, entries: Sequence[Entry]) -> list[memoryview]:
    locations = [entry.location for entry in entries]
    extents: list[list[int]] = []
    end = -MAX_GAP_BYTES - 1
    for number in sorted(range(len(entries)), key=locations.__getitem__):
        if locations[number] > end + MAX_GAP_BYTES:
            extents.append([])
        extents[-1].append(number)
        end = locations[number] + entries[number].size

    batches = [memoryview(b"")] * len(entries)
    with closing(disk.open(segment.name)) as file:
        for numbers in extents:
            start = locations[numbers[0]]
            data = memoryview(file.read(start, locations[numbers[-1]] + entries[numbers[-1]].size - start))
            for number in numbers:
                at = locations[number] - start
                batches[number] = data[at : at + entries[number].size]
    return batches
