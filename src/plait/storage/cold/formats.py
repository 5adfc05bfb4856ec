"""A cold segment's parts, which are objects, and its stub, which is a local file with its index.

A part holds a range of positions, sorted by partition. So a reader in the total order needs one part at a
time, and a reader of one partition needs one range of each.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from plait.runtime.seams import Buffer, Disk
from plait.storage.blocks import (
    BLOCK_HEADER_BYTES,
    FILE_HEADER_BYTES,
    BlockFile,
    Kind,
    NewFile,
    decode_file,
    encode_file,
    unreadable,
)
from plait.storage.index import ROW, Directory, Entry, pack_row, unpack_rows
from plait.storage.segments import Segment
from plait.wire import compression

# A location counts the bytes of all parts, end to end. From this one on, it counts those of the stub.
IN_STUB = 1 << 31
_FOOTER = struct.Struct("<q")  # where the stub's pointer is
_FOOTER_BYTES = BLOCK_HEADER_BYTES + _FOOTER.size
_MAX_INDEX_BYTES = 1 << 30

Batch = tuple[Entry, memoryview]


class Pointer(msgspec.Struct, frozen=True, gc=False):
    """Where a cold segment's parts are, and how much they hold."""

    folder: str
    starts: bytes  # the location of each part, as u32
    size: int
    records: int

    def part_at(self, location: int) -> tuple[int, int]:
        """Its number, and the location where it begins."""
        starts = memoryview(self.starts).cast("I")
        part = bisect_right(starts, location) - 1
        return part, starts[part]


def parts_folder(folder: str, number: int | None = None) -> str:
    """Of all a server's cold segments, or of one."""
    return f"{folder}/parts" if number is None else f"{folder}/parts/{number:016x}"


def part_key(folder: str, segment: Segment, part: int) -> str:
    return f"{parts_folder(folder, segment.cold)}/{part:05}"


def encode_part(
    segment: Segment, part: int, start: int, batches: Sequence[Batch], *, last: bool
) -> tuple[bytes, list[Entry]]:
    """The object, and the entries as it places them, in position order. An empty block ends the last."""
    location = start + FILE_HEADER_BYTES + BLOCK_HEADER_BYTES
    entries, body = [], []
    for entry, batch in sorted(batches, key=lambda pair: pair[0].key):
        entries.append(replace(entry, location=location))
        body.append(batch)
        location += entry.size
    blocks: list[tuple[Sequence[Buffer], Buffer]] = [(body, b"".join(map(pack_row, entries)))]
    if last:
        blocks.append(((), b""))
    return encode_file(Kind.PART, segment.cold + part, blocks), sorted(entries, key=attrgetter("position"))


def decode_part(segment: Segment, part: int, key: str, data: bytes) -> tuple[list[Batch], bool]:
    """Its batches in position order, and whether it is the last."""
    block, *end = decode_file(f"the object {key}", Kind.PART, segment.cold + part, data)
    batches, at = [], 0
    for entry in unpack_rows(block.trailer):
        batches.append((entry, block.body[at : at + entry.size]))
        at += entry.size
    return sorted(batches, key=lambda pair: pair[0].position), bool(end)


def finish_stub(stub: NewFile, pointer: Pointer, index: tuple[bytes, bytes]) -> None:
    """Blocks. It follows the batches that the stub itself holds."""
    at, (directory, rest) = stub.size, index
    size = Directory(directory).batches * ROW.size
    # Byte by byte, the columns are so regular that they shrink to about a tenth.
    columns = [rest[byte : size : ROW.size] for byte in range(ROW.size)]
    stub.append((), msgspec.msgpack.encode(pointer))
    stub.append((), compression.shrink(directory))
    stub.append((), compression.shrink(b"".join([*columns, rest[size:]])))
    stub.append((), _FOOTER.pack(at))
    stub.flush()


def read_pointer(disk: Disk, segment: Segment) -> Pointer:
    with _open_stub(disk, segment) as (file, at):
        return msgspec.msgpack.decode(file.require(at).trailer, type=Pointer)


def read_stub_index(disk: Disk, segment: Segment, parts: int) -> list[bytes]:
    """The first `parts` of what `OpenIndex.encode` gave."""
    with _open_stub(disk, segment) as (file, at):
        block = file.require(file.require(at).end)
        directory = _expand(block.trailer)
        if parts == 1:
            return [directory]
        columns = _expand(file.require(block.end).trailer)
    rows, rest = Directory(directory).batches, bytearray(columns)
    for byte in range(ROW.size):
        rest[byte : rows * ROW.size : ROW.size] = columns[byte * rows : (byte + 1) * rows]
    return [directory, bytes(rest)]


def check_stub(disk: Disk, segment: Segment) -> int:
    """Check every block, and return the file's size."""
    with _open_stub(disk, segment) as (file, _):
        at = FILE_HEADER_BYTES
        while at < file.file.size():
            at = file.require(at).end
    return at


@contextmanager
def _open_stub(disk: Disk, segment: Segment) -> Iterator[tuple[BlockFile, int]]:
    try:
        with closing(BlockFile.open(disk, segment.name, Kind.STUB)) as file:
            footer = file.require(max(0, file.file.size() - _FOOTER_BYTES)).trailer
            yield file, _FOOTER.unpack(footer)[0]
    except OSError as error:
        raise unreadable(segment.name, error) from error


def _expand(data: memoryview) -> bytes:
    return compression.expand(compression.ZSTD, data, _MAX_INDEX_BYTES)
