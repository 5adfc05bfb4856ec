"""Runs: segments whose batches are sorted by partition. Each block's trailer holds its index rows."""

import heapq
import struct
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from plait.errors import Corrupt, Error
from plait.runtime.seams import Disk
from plait.storage.blocks import BLOCK_HEADER_BYTES, TEMPORARY_SUFFIX, BlockFile, Kind, NewFile
from plait.storage.index import ROW, Entry, OpenIndex, pack_row, unpack_rows
from plait.storage.journal import DiskFull, running_out_of_space
from plait.storage.segments import Segment
from plait.storage.store import Store
from plait.wire.batch import read_header

# Unsynced pages of a run would otherwise pile up and hold back the journal's syncs.
FLUSH_BYTES = 8 << 20
_POSITION = struct.Struct("<q")


class Writer(Protocol):
    """Of a run or a cold segment."""

    batches: int

    @property
    def size(self) -> int: ...

    async def put(self, batches: Sequence[tuple[Entry, memoryview]]) -> None: ...


class RunWriter:
    def __init__(self, disk: Disk, segment: Segment, salt: int) -> None:
        self.batches = 0
        self.file = NewFile(disk, segment.name, Kind.RUN, salt)
        self._rows = bytearray()
        self._flushed = 0
        self._disk = disk

    @property
    def size(self) -> int:
        return self.file.size

    async def put(self, batches: Sequence[tuple[Entry, memoryview]]) -> None:
        if batches:
            await self._disk.run(partial(self.add, *zip(*batches, strict=True)))

    def add(self, entries: Sequence[Entry], batches: Sequence[memoryview]) -> None:
        location = self.file.size + BLOCK_HEADER_BYTES
        rows = bytearray()
        for entry in entries:
            rows += pack_row(replace(entry, location=location))
            location += entry.size
        self.file.append(batches, rows)
        self._rows += rows
        self.batches += len(entries)
        if self.file.size - self._flushed >= FLUSH_BYTES:
            self.file.flush()
            self._flushed = self.file.size

    def finish(self) -> tuple[bytes, bytes]:
        """End the run with an empty block, which shows that it is whole. Returns its index."""
        self.file.append((), b"")
        self.file.flush()
        return _index(self._rows).encode(self.file.size)


async def write_run(
    store: Store, run: Segment, salt: int, fill: Callable[[RunWriter], Awaitable[None]]
) -> None:
    """Publish a run and its index in the store's directory. After an Error or DiskFull, nothing is left."""
    disk = store.disk
    with running_out_of_space():
        writer = await disk.run(partial(RunWriter, disk, run, salt))
    try:
        with running_out_of_space():
            await fill(writer)
            index = await disk.run(writer.finish)
    except (DiskFull, Error):
        await disk.run(writer.file.close)
        raise
    await disk.run(writer.file.publish)
    await disk.run(partial(store.save_index, run, index))


async def write_segment(
    store: Store,
    run: Segment,
    salt: int,
    stays: Callable[[int], bool],
    fill: Callable[[Writer], Awaitable[None]],
) -> None:
    """`write_run`, or the same for a cold segment, whose stub also keeps each partition that `stays`."""
    try:
        if run.cold:
            assert store.tier
            await store.tier.write(store.disk, run, salt, stays, fill)
        else:
            await write_run(store, run, salt, fill)
    except (DiskFull, Error):
        # Its writer passes over a failure to remove it. Until the next start it would keep removed records,
        # here or in the bucket, so a second failure stops the server, as any other of the disk does.
        await store.disk.run(partial(store.remove_files, [run.name + TEMPORARY_SUFFIX]))
        raise


def check_run(disk: Disk, segment: Segment) -> tuple[tuple[bytes, bytes], int]:
    """Check a whole run. Returns its index, and how many records its batches have lost to compaction."""
    rows = bytearray()
    end = vacant = 0
    with closing(BlockFile.open(disk, segment.name, Kind.RUN)) as file:
        for block in file.blocks():
            if not block.trailer:
                return _index(rows).encode(block.end), vacant
            rows += block.trailer
            end, body_at = block.end, block.at + BLOCK_HEADER_BYTES
            for entry in unpack_rows(block.trailer):
                vacant += entry.count - read_header(block.body, entry.location - body_at).count
    raise Corrupt(f"{segment.name} is damaged or cut short after byte {end}")


def _index(rows: bytearray) -> OpenIndex:
    """It uses up the rows, so that they are not in memory three times while it is encoded."""
    index = OpenIndex()
    for at in _by_position(rows):
        index.add(Entry(*ROW.unpack_from(rows, at)))
    rows.clear()
    return index


def _by_position(rows: bytearray) -> Iterator[int]:
    """Merges the rising stretches. A sort would make objects for all rows, whose memory Python keeps."""

    def position(at: int) -> int:
        return int(_POSITION.unpack_from(rows, at)[0])

    places = range(0, len(rows), ROW.size)
    heads = [(position(at), at) for at in places if not at or position(at) < position(at - ROW.size)]
    heapq.heapify(heads)
    while heads:
        last, at = heapq.heappop(heads)
        yield at
        if (at := at + ROW.size) < len(rows) and (following := position(at)) >= last:
            heapq.heappush(heads, (following, at))
