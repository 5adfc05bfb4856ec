"""A segment's index: a row for each batch in position order, and a directory of its partitions.

Along one partition every column that is searched only rises, so a single binary search finds a batch
by offset, position, record time, append time, size or leader epoch.
"""

import struct
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, compress, starmap

from msgspec import Struct
from msgspec.structs import astuple

from plait.errors import Corrupt
from plait.runtime.seams import Buffer, Disk
from plait.storage.blocks import FILE_HEADER_BYTES, BlockFile, DamagedHeader, Kind, write_file
from plait.storage.segments import Segment
from plait.wire.batch import is_intact

assert sys.byteorder == "little", "index files are read as arrays of little-endian numbers"

PARTITION_BITS = 20


class Entry(Struct, gc=False):
    """One stored batch. Compaction changes only its location, size and CRC."""

    position: int
    key: int  # the topic's number and the partition's index: see `partition_key`
    offset: int
    timestamp: int  # the latest of its records' own times
    peak_timestamp: int  # the same over all the partition's batches up to this one
    appended_ms: int
    bytes_before: int  # the size of all the partition's earlier batches, as they were appended
    location: int
    size: int
    count: int  # of its offsets, and so of its positions
    shard: int
    leader_epoch: int
    crc: int

    @property
    def end_offset(self) -> int:
        return self.offset + self.count

    def matches(self, batch: memoryview) -> bool:
        """Whether this is its batch, whole and undamaged."""
        return len(batch) == self.size and is_intact(batch, self.offset, self.leader_epoch, self.crc)


Test = Callable[[Entry], bool]

ROW = struct.Struct("<7q6I")
_WORDS_PER_ROW = ROW.size // 8
_SIZE_COLUMN = 15  # in 32-bit numbers
# A partition's key; its place in the list of row numbers; its bytes; its first offset; its last row.
# Strays come first, as shares without rows whose keys are inverted.
_SHARE = struct.Struct("<qIIqq" + ROW.format[1:])
_WORDS_PER_SHARE = _SHARE.size // 8
_SUMMARY = struct.Struct("<qq")  # the data file's size, and its number of batches


def partition_key(topic: int, partition: int) -> int:
    return topic << PARTITION_BITS | partition


def keys_of_topic(keys: Sequence[int], topic: int) -> Sequence[int]:
    """Among sorted keys."""
    return keys[bisect_left(keys, partition_key(topic, 0)) : bisect_left(keys, partition_key(topic + 1, 0))]


def pack_row(entry: Entry) -> bytes:
    return ROW.pack(*astuple(entry))


def unpack_rows(rows: Buffer) -> Iterator[Entry]:
    return starmap(Entry, ROW.iter_unpack(rows))


def size_of_batches(rows: bytes) -> int | None:
    """None unless the rows are whole."""
    return None if len(rows) % ROW.size else sum(memoryview(rows).cast("I")[_SIZE_COLUMN :: ROW.size // 4])


class Share(Struct, gc=False):
    """What one partition has in one segment."""

    start: int
    stop: int
    bytes: int
    first_offset: int
    last: Entry


class Stray(Struct, frozen=True, gc=False):
    """A partition's batches that are in a journal segment, but not in its index.

    They are void, or were written again in the next. They must go once the partition begins at `offset`.
    """

    key: int
    offset: int
    bytes: int


class Directory:
    """The partitions of a closed segment. It is small, so searches across segments read only this."""

    def __init__(self, data: Buffer) -> None:
        self.file_bytes: int
        self.file_bytes, self.batches = _SUMMARY.unpack_from(data)
        rows = memoryview(data)[_SUMMARY.size :]
        keys = rows.cast("q")[::_WORDS_PER_SHARE]
        strays = bisect_left(keys, 0)
        self._strays, self._shares = rows[: strays * _SHARE.size], rows[strays * _SHARE.size :]
        self.keys: Sequence[int] = keys[strays:]
        self.memory_bytes = len(data)

    @property
    def strays(self) -> Collection[Stray]:
        return [Stray(~key, offset, size) for key, _, _, size, offset, *_ in _SHARE.iter_unpack(self._strays)]

    def agrees_with(self, other: "Directory") -> bool:
        """But for strays, which an index need not list."""
        return (self.file_bytes, self.batches, self._shares) == (
            other.file_bytes,
            other.batches,
            other._shares,
        )

    def share(self, key: int) -> Share | None:
        place = bisect_left(self.keys, key)
        if place == len(self.keys) or self.keys[place] != key:
            return None
        _, start, stop, size, first_offset, *last = _SHARE.unpack_from(self._shares, place * _SHARE.size)
        return Share(start, stop, size, first_offset, Entry(*last))

    def has_topic(self, topic: int) -> bool:
        return len(keys_of_topic(self.keys, topic)) > 0


class Index:
    """The searches that open and closed indexes share."""

    _rows: bytearray | memoryview

    def __len__(self) -> int:
        return len(self._rows) // ROW.size

    def entry(self, row: int) -> Entry:
        return Entry(*ROW.unpack_from(self._rows, row * ROW.size))

    def rows_of(self, key: int) -> Sequence[int]:
        raise NotImplementedError

    def partition_entries(self, key: int, test: Test | None = None) -> Iterator[Entry]:
        """A partition's entries, from the first that passes `test`. All later ones must pass too."""
        rows = self.rows_of(key)
        first = bisect_left(rows, True, key=lambda row: test(self.entry(row))) if test else 0
        return map(self.entry, map(rows.__getitem__, range(first, len(rows))))

    def ordered_entries(self, position: int, topics: Collection[int] | None) -> Iterator[Entry]:
        """Entries in position order, from the one that holds `position` or else the next."""
        with memoryview(self._rows) as view:  # released at once: an open index must stay free to grow
            words = view.cast("q")
            first = bisect_right(words[::_WORDS_PER_ROW], position)
            if first and (before := self.entry(first - 1)).position + before.count > position:
                first -= 1
            keys = array(
                "q", words[first * _WORDS_PER_ROW + 1 :: _WORDS_PER_ROW].tobytes() if topics else b""
            )
            del words
        rows: Iterator[int] | range = range(first, len(self))
        if topics is not None:
            rows = compress(rows, map(topics.__contains__, map(PARTITION_BITS.__rrshift__, keys)))
        return map(self.entry, rows)


class OpenIndex(Index):
    """An index in memory, to which entries are added in position order."""

    def __init__(self) -> None:
        self._rows: bytearray = bytearray()
        self._partitions: dict[int, array[int]] = {}
        self._strays: dict[int, Stray] = {}
        self.stray_bytes = 0

    @property
    def strays(self) -> Collection[Stray]:
        return list(self._strays.values())

    def add_stray(self, stray: Stray) -> None:
        _merge(self._strays, stray)
        self.stray_bytes += stray.bytes

    @property
    def keys(self) -> Sequence[int]:
        return sorted(self._partitions)

    def keys_from(self, row: int) -> list[int]:
        return array("q", self._rows[row * ROW.size :])[1::_WORDS_PER_ROW].tolist()

    def add(self, entry: Entry) -> None:
        rows = self._partitions.get(entry.key)
        if rows is None:
            rows = self._partitions[entry.key] = array("I")
        rows.append(len(self._rows) // ROW.size)
        self._rows += ROW.pack(*astuple(entry))

    def rows_of(self, key: int) -> Sequence[int]:
        return self._partitions.get(key, ())

    def share(self, key: int) -> Share | None:
        rows = self._partitions.get(key)
        if not rows:
            return None
        first, last = self.entry(rows[0]), self.entry(rows[-1])
        return Share(0, len(rows), last.bytes_before + last.size - first.bytes_before, first.offset, last)

    def has_topic(self, topic: int) -> bool:
        return True  # not worth knowing: a scan of the open segment stays in memory

    def encode(self, file_bytes: int, carried: Iterable[Stray] = ()) -> tuple[bytes, bytes]:
        """The directory, and the rows followed by each partition's row numbers."""
        directory = [_SUMMARY.pack(file_bytes, len(self))]
        strays = dict(self._strays)
        for stray in carried:
            _merge(strays, stray)
        for key, stray in sorted(strays.items(), reverse=True):
            directory.append(_SHARE.pack(~key, 0, 0, stray.bytes, stray.offset, *ROW.unpack(bytes(ROW.size))))
        keys = self.keys
        sizes = array("I", self._rows)[_SIZE_COLUMN :: ROW.size // 4]
        start = 0
        for key in keys:
            share = self.share(key)
            assert share
            stop = start + share.stop
            size = sum(map(sizes.__getitem__, self._partitions[key]))  # a run may have gaps
            directory.append(_SHARE.pack(key, start, stop, size, share.first_offset, *astuple(share.last)))
            start = stop
        return b"".join(directory), b"".join(
            chain([self._rows], (self._partitions[key].tobytes() for key in keys))
        )


class ClosedIndex(Index):
    def __init__(self, directory: Directory, data: Buffer) -> None:
        self._directory = directory
        rows_bytes = directory.batches * ROW.size
        self._rows = memoryview(data)[:rows_bytes]
        self._row_numbers = memoryview(data)[rows_bytes:].cast("I")
        self.memory_bytes = len(data) + directory.memory_bytes

    def rows_of(self, key: int) -> Sequence[int]:
        share = self._directory.share(key)
        return self._row_numbers[share.start : share.stop] if share else ()


def write_index(disk: Disk, segment: Segment, parts: tuple[bytes, bytes]) -> None:
    write_file(disk, segment.index_name, Kind.INDEX, _salt(disk, segment), parts)


def read_index(disk: Disk, segment: Segment, parts: int) -> list[memoryview]:
    """The first `parts` of what `OpenIndex.encode` gave."""
    with closing(BlockFile.open(disk, segment.index_name, Kind.INDEX)) as file:
        with suppress(DamagedHeader):  # the index alone can find the batches, and each is checked
            if file.salt != _salt(disk, segment):
                raise Corrupt(f"{file.name} belongs to another data file")
        blocks = [file.require(FILE_HEADER_BYTES)]
        while len(blocks) < parts:
            blocks.append(file.require(blocks[-1].end))
    return [block.trailer for block in blocks]


def _merge(strays: dict[int, Stray], new: Stray) -> None:
    old = strays.get(new.key)
    strays[new.key] = Stray(new.key, min(old.offset, new.offset), old.bytes + new.bytes) if old else new


def _salt(disk: Disk, segment: Segment) -> int:
    with closing(BlockFile.open(disk, segment.name, segment.kind)) as data:
        return data.salt
