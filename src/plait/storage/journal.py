"""The journal's open segment: one block and one sync for each group commit."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from plait.errors import Corrupt
from plait.runtime.seams import Buffer, Disk, is_out_of_space
from plait.storage.blocks import (
    BLOCK_HEADER_BYTES,
    FILE_HEADER_BYTES,
    Block,
    BlockFile,
    DamagedHeader,
    Kind,
    NewFile,
    write_file,
)
from plait.storage.limits import Limits
from plait.storage.segments import Segment

MARK_NAME = "synced"
RESERVED_SHARE = 16
MAX_FILE_BYTES = 1 << 31  # an index row has 32 bits for a location
# The first sync of newly allocated space must also write the file's metadata, which can take as long again.
# So small commits write zeros ahead of themselves, and most then only overwrite. Where the disk's
# bandwidth is the limit, commits grow until they are no longer small.
SMALL_COMMIT_BYTES = 128 << 10
ZEROED_AHEAD_BYTES, ZEROED_AHEAD_COMMITS = 128 << 10, 16  # whichever is more
_MARK = struct.Struct("<QQ")


class DiskFull(Exception):
    """There was no room. Nothing of the write can ever be read, and a later one may succeed."""


class DamagedJournal(Corrupt):
    """The open segment has lost something that was synced."""


class running_out_of_space:
    """Turns a lack of space into DiskFull. Never put a journal's sync inside: that must stop the server."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and is_out_of_space(error):
            raise DiskFull from error


class Mark(NamedTuple):
    """The journal is known to be synced at least this far.

    The mark is written after each sync and before the acknowledgement, but is itself synced only now
    and then. So it is exact after a crash of the process, and may lag after a loss of power.
    """

    segment: int = 0
    end: int = 0

    @classmethod
    def read(cls, disk: Disk) -> "Mark | None":
        """None if its file must be made anew. The journal can do without it."""
        try:
            with closing(BlockFile.open(disk, MARK_NAME, Kind.MARK)) as file:
                block = file.read(FILE_HEADER_BYTES)
        except (FileNotFoundError, DamagedHeader):
            return None
        return cls(*_MARK.unpack(block.trailer)) if block else cls()


def recover_blocks(file: BlockFile, segment: Segment, mark: Mark | None) -> Iterator[Block]:
    """The blocks of the newest segment. What follows them is a torn tail, or else this raises Corrupt.

    A block is written only once the one before it is synced, so only the last can be torn:

        the mark is past the good blocks     damage: synced data is gone
        another block follows the bad one    damage: the bad one was synced
        the mark's file is gone              damage, unless nothing follows
        none of these                        a torn tail, which was never acknowledged
    """
    end = FILE_HEADER_BYTES
    for block in file.blocks():
        yield block
        end = block.end
    if mark is None:
        mark = Mark(segment.last, end + file.has_bytes_after(end))
    if mark.segment > segment.last:
        raise Corrupt(f"journal segment {mark.segment} is missing, and it held acknowledged records")
    if end == FILE_HEADER_BYTES or mark > (segment.last, end) or file.has_block_after(end):
        raise DamagedJournal(
            f"{file.name} is damaged or cut short at byte {end}, where it was already synced"
        )


def create_segment(
    disk: Disk, segment: Segment, salt: int, blocks: Sequence[tuple[Sequence[Buffer], bytes]], limits: Limits
) -> list[int]:
    """Make a journal segment with these blocks, the first a checkpoint, and return where each ends."""
    size = sum(BLOCK_HEADER_BYTES + sum(map(len, body)) + len(trailer) for body, trailer in blocks)
    ends = []
    with running_out_of_space():
        new = NewFile(disk, segment.name, Kind.JOURNAL, salt)
    with closing(new):
        with running_out_of_space():
            new.allocate(new.size + size + limits.journal_reserve_bytes)
            for body, trailer in blocks:
                new.append(body, trailer)
                ends.append(new.size)
        new.publish()
    return ends


class Journal:
    """Appends to the newest segment. Any OSError from here is final: a failed sync is never retried."""

    def __init__(self, disk: Disk, segment: Segment, end: int, limits: Limits) -> None:
        self._disk = disk
        self._limits = limits
        self._number = segment.last
        self._blocks = BlockFile.open(disk, segment.name, Kind.JOURNAL, write=True)
        self._mark = BlockFile.open(disk, MARK_NAME, Kind.MARK, write=True)
        self._allocated = self._blocks.file.size()
        self._zeroed = self.end = end

    @classmethod
    def resume(cls, disk: Disk, segment: Segment, end: int, mark: Mark | None, limits: Limits) -> "Journal":
        """Make what recovery read durable, and wipe what it did not, before anything is served."""
        if mark is None:
            write_file(disk, MARK_NAME, Kind.MARK, 0, [_MARK.pack(0, 0)])
        journal = cls(disk, segment, end, limits)
        file = journal._blocks.file
        # After a failed sync, the cache can show bytes that the disk lacks. Only a new write cures that.
        synced = mark.end if mark and mark.segment == segment.last else 0
        for at in range(synced or journal._blocks.require(FILE_HEADER_BYTES).end, end, limits.block_bytes):
            file.write(at, [file.read(at, min(limits.block_bytes, end - at))])
        # The reserve is overwritten and kept, since a full disk would not give it back.
        journal._allocated = min(journal._allocated, end + limits.journal_reserve_bytes)
        file.write(end, [bytes(journal._allocated - end)])
        file.truncate(journal._allocated)
        file.sync()
        disk.sync_names()
        journal._mark.raise_version(Kind.MARK)  # the segment may be older than what is now added to it
        journal._write_mark()
        return journal

    def append(self, body: Sequence[Buffer], trailer: bytes, size: int) -> None:
        """Write and sync one block. Only a block with no records may use the reserve."""
        size += len(trailer)
        self._make_room(size, records=bool(body))
        with running_out_of_space():  # copy-on-write file systems can, even in allocated space
            if size <= SMALL_COMMIT_BYTES:  # first, so that a failure leaves no block behind
                self._zero_beyond(self.end + BLOCK_HEADER_BYTES + size, size)
            end = self._blocks.write(self.end, body, trailer)
        self._blocks.file.sync()
        self.end = end
        self._write_mark()

    def has_room(self, size: int) -> bool:
        try:
            self._make_room(size, records=True)
        except DiskFull:
            return False
        return True

    def _make_room(self, size: int, *, records: bool) -> None:
        """Allocate ahead, which also spares most syncs a change of the file's size."""
        limits = self._limits
        needed = self.end + BLOCK_HEADER_BYTES + size + (limits.journal_reserve_bytes if records else 0)
        if needed <= self._allocated:
            return
        spare = self.spare_bytes() if records else needed - self._allocated
        step = min(max(self.end // 8, limits.journal_reserve_bytes), limits.journal_growth_bytes)
        target = min(needed + step, self._allocated + spare)
        if target < needed or target > MAX_FILE_BYTES:
            raise DiskFull
        with running_out_of_space():
            self._blocks.file.allocate(target)
        self._allocated = target

    def _zero_beyond(self, at: int, size: int) -> None:
        if at > self._zeroed:
            self._zeroed = min(at + max(ZEROED_AHEAD_BYTES, ZEROED_AHEAD_COMMITS * size), self._allocated)
            self._blocks.file.write(at, [bytes(self._zeroed - at)])

    def spare_bytes(self) -> int:
        """Free space that records may take. The rest is left for the rewrite, which gives space back."""
        free, total = self._disk.space()
        return free - min(self._limits.disk_reserve_bytes, total // RESERVED_SHARE)

    def sync_mark(self) -> None:
        self._mark.file.sync()

    def seal(self) -> None:
        """Give back the unused space of a segment that has a successor."""
        self._blocks.file.truncate(self.end)
        self._blocks.file.sync()
        self._blocks.close()
        self._mark.close()

    def _write_mark(self) -> None:
        try:
            self._mark.write(FILE_HEADER_BYTES, (), _MARK.pack(self._number, self.end))
        except OSError as error:
            if not is_out_of_space(error):  # a mark that lags is still true
                raise
