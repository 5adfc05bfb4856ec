"""The header of Kafka's record batch v2, the one record format on the wire and on disk."""

import struct
from collections.abc import Iterator

import msgspec
from google_crc32c import value as crc32c

from plait.errors import Corrupt, Invalid, TooLarge

MAX_BATCH_BYTES = 8 << 20
MAX_EXPANDED_BATCH_BYTES = 16 << 20
MAX_BATCH_RECORDS = 1 << 20

MAGIC = 2
NO_PRODUCER = -1
SEQUENCE_MODULUS = 1 << 31
CODEC_MASK = 0x07
LOG_APPEND_TIME = 0x08
TRANSACTIONAL = 0x10
CONTROL = 0x20
DELETE_HORIZON = 0x40

_HEADER = struct.Struct(">qiibIhiqqqhii")
HEADER_BYTES = _HEADER.size
# Base offset, length, leader epoch, magic and CRC: the fields that the CRC does not cover.
_PREFIX = struct.Struct(">qiibI")
_STAMP = struct.Struct(">qii")
STAMP_BYTES = _STAMP.size
BYTES_BEFORE_LENGTH_ENDS = 12
_EXTENT = struct.Struct(">23xi30xi")
_MAGIC_AT = 16
_CRC = struct.Struct(">I")
_CRC_AT = 17


class BatchHeader(msgspec.Struct, gc=False):
    base_offset: int
    length: int
    leader_epoch: int
    magic: int
    crc: int
    attributes: int
    last_offset_delta: int
    first_timestamp: int
    max_timestamp: int
    producer: int
    producer_epoch: int
    sequence: int
    count: int

    @property
    def size(self) -> int:
        return self.length + BYTES_BEFORE_LENGTH_ENDS

    @property
    def end_offset(self) -> int:
        """Compaction can leave fewer records than offsets."""
        return self.base_offset + self.last_offset_delta + 1


def read_header(data: bytes | bytearray | memoryview, at: int = 0) -> BatchHeader:
    return BatchHeader(*_HEADER.unpack_from(data, at))


def batches_in(data: memoryview) -> Iterator[tuple[BatchHeader, memoryview]]:
    """Those that lie end to end. Raises Corrupt where there is no whole one."""
    at = 0
    while at < len(data):
        header = read_header(data, at) if at + HEADER_BYTES <= len(data) else None
        if not (header and HEADER_BYTES <= (size := header.size) <= len(data) - at):
            raise Corrupt(f"there is no whole batch at byte {at} of {len(data)}")
        yield header, data[at : at + size]
        at += size


def are_whole(data: memoryview) -> bool:
    """Whether these are batches end to end, and each matches its CRC."""
    try:
        return all(header.crc == crc32c(batch[_PREFIX.size :]) for header, batch in batches_in(data))
    except Corrupt:
        return False


def is_dense(batch: memoryview) -> bool:
    """Whether it has a record for each of its offsets."""
    last_offset_delta, count = _EXTENT.unpack_from(batch)
    return bool(count > last_offset_delta)


def write_header(batch: bytearray, header: BatchHeader) -> None:
    """Overwrite the batch's header, and give both the CRC that now fits."""
    _HEADER.pack_into(batch, 0, *msgspec.structs.astuple(header))
    header.crc = crc32c(memoryview(batch)[_PREFIX.size :])
    _CRC.pack_into(batch, _CRC_AT, header.crc)


def empty_batch(end_offset: int) -> memoryview:
    """A batch without records, which carries a Kafka consumer over a gap, to this offset."""
    batch, length = bytearray(HEADER_BYTES), HEADER_BYTES - BYTES_BEFORE_LENGTH_ENDS
    write_header(
        batch, BatchHeader(end_offset - 1, length, -1, MAGIC, 0, 0, 0, -1, -1, NO_PRODUCER, -1, -1, 0)
    )
    return memoryview(batch)


def check_header(batch: memoryview) -> BatchHeader:
    """Check that a producer's bytes are exactly one batch with the right CRC.

    Only a wrong CRC raises Corrupt, since Kafka's producers answer that by sending the batch again.
    """
    size = len(batch)
    if size > MAX_BATCH_BYTES:
        raise TooLarge(f"the batch has {size} bytes; the limit is {MAX_BATCH_BYTES}")
    if size > _MAGIC_AT and batch[_MAGIC_AT] != MAGIC:
        raise Invalid(f"the batch is in record format v{batch[_MAGIC_AT]}; only v{MAGIC} is accepted")
    if size < HEADER_BYTES:
        raise Invalid(f"the batch is cut short: {size} bytes cannot hold its header")
    header = BatchHeader(*_HEADER.unpack_from(batch))
    if header.length + BYTES_BEFORE_LENGTH_ENDS != size:
        raise Invalid(f"expected exactly one batch, but it declares {header.size} bytes and {size} came")
    if header.crc != crc32c(batch[_PREFIX.size :]):
        raise Corrupt("the batch does not match its CRC")
    if header.count > MAX_BATCH_RECORDS:
        raise TooLarge(f"the batch declares {header.count} records; the limit is {MAX_BATCH_RECORDS}")
    if header.count < 1 or header.last_offset_delta != header.count - 1:
        raise Invalid(
            f"the batch declares {header.count} records, and a last offset of {header.last_offset_delta}"
        )
    if header.attributes & (CONTROL | DELETE_HORIZON | LOG_APPEND_TIME):
        raise Invalid("the batch is marked as control, compacted or server-timed, which only a server may do")
    numbered = header.producer != NO_PRODUCER or header.attributes & TRANSACTIONAL
    if numbered and min(header.producer, header.producer_epoch, header.sequence) < 0:
        raise Invalid("the batch has a negative producer id, epoch or sequence")
    return header


def stamp(header: BatchHeader, offset: int, leader_epoch: int) -> bytes:
    """What a batch's first STAMP_BYTES become when it is stored."""
    return _STAMP.pack(offset, header.length, leader_epoch)


def is_intact(batch: memoryview, offset: int, leader_epoch: int, crc: int) -> bool:
    """Whether a stored batch is, to the bit, the one that was stamped with these values."""
    expected = (offset, len(batch) - BYTES_BEFORE_LENGTH_ENDS, leader_epoch, MAGIC, crc)
    return (
        len(batch) >= HEADER_BYTES
        and _PREFIX.unpack_from(batch) == expected
        and crc32c(batch[_PREFIX.size :]) == crc
    )
