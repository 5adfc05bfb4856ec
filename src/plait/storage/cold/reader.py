"""Reads a cold segment's batches, each checked against its index entry."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from itertools import count, groupby
from operator import attrgetter

from msgspec.structs import replace

from plait.errors import Corrupt, Error
from plait.runtime.bucket import Bucket, BucketError, MissingObject
from plait.runtime.seams import Disk
from plait.storage.batches import Batches, read_batches
from plait.storage.cold.downloads import Downloads
from plait.storage.cold.formats import IN_STUB, Batch, Pointer, decode_part, part_key
from plait.storage.index import Entry
from plait.storage.segments import Segment

# Batches closer than this come in one request: the bytes between cost less time than another would.
MAX_GAP_BYTES = 1 << 20


async def read_cold(
    downloads: Downloads,
    disk: Disk,
    pointer: Pointer,
    segment: Segment,
    lists: Sequence[Sequence[Entry]],
    *,
    patient: bool,
) -> list[Batches]:
    """For each list, its batches up to the first that cannot be had; or the reason, if that comes first."""
    entries = sorted((entry for some in lists for entry in some), key=attrgetter("location"))
    found: dict[int, memoryview | Error] = {}  # by position

    async def download(extent: list[Entry]) -> None:
        first, last = extent[0].location, extent[-1].location + extent[-1].size
        part, start = pointer.part_at(first)
        key = part_key(pointer.folder, segment, part)
        try:
            data = await downloads.read(key, first - start, last - start, patient=patient)
        except (BucketError, MissingObject) as error:
            failure = error if isinstance(error, BucketError) else missing(segment, error)
            found.update((entry.position, failure) for entry in extent)
            return
        for entry in extent:  # copied, or a small batch would keep the whole range in memory
            batch = memoryview(data[entry.location - first :][: entry.size].tobytes())
            if entry.matches(batch):
                found[entry.position] = batch
            else:
                downloads.forget(key)
                found[entry.position] = Corrupt(
                    f"positions {entry.position} to {entry.position + entry.count - 1} are damaged"
                    f" ({segment.name}, in the object {key})"
                )

    if local := [[replace(e, location=e.location - IN_STUB)] for e in entries if e.location >= IN_STUB]:
        outcomes = await disk.run(partial(read_batches, disk, segment, local))
        for [entry], outcome in zip(local, outcomes, strict=True):
            found[entry.position] = outcome if isinstance(outcome, Error) else outcome[0]
    await asyncio.gather(*map(download, _extents(pointer, entries[: len(entries) - len(local)])))
    return [_up_to_failure([found[entry.position] for entry in some]) for some in lists]


async def read_parts(bucket: Bucket, folder: str, segment: Segment) -> AsyncIterator[list[Batch]]:
    """All of a segment, without its stub. Raises Corrupt or BucketError."""
    for part in count():
        key = part_key(folder, segment, part)
        try:
            batches, last = decode_part(segment, part, key, await bucket.get(key))
        except MissingObject as error:
            raise missing(segment, error) from None
        yield batches
        if last:
            return


def missing(segment: Segment, reason: object) -> Corrupt:
    return Corrupt(f"{segment.name} is damaged: {reason}")


def _extents(pointer: Pointer, entries: list[Entry]) -> Iterator[list[Entry]]:
    for _, in_part in groupby(entries, key=lambda entry: pointer.part_at(entry.location)):
        extent: list[Entry] = []
        for entry in in_part:
            if extent and entry.location > extent[-1].location + extent[-1].size + MAX_GAP_BYTES:
                yield extent
                extent = []
            extent.append(entry)
        yield extent


def _up_to_failure(outcomes: list[memoryview | Error]) -> Batches:
    batches: list[memoryview] = []
    for outcome in outcomes:
        if isinstance(outcome, Error):
            return batches or outcome
        batches.append(outcome)
    return batches
