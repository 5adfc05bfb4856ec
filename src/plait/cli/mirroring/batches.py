"""From the bytes of a fetch to batches that Plait takes. Most go on whole, and still compressed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from plait.errors import Corrupt, Invalid
from plait.wire import batch as b
from plait.wire import records

# Smaller batches are joined, since each costs the server more than a few records do.
WHOLE_BATCH_RECORDS = 16
JOINED_BATCH_BYTES = 1 << 20
_MAGIC_AT = 16  # in every record format


class Batch(NamedTuple):
    data: bytearray
    records: int
    expanded_bytes: int


class Unpacked(NamedTuple):
    batches: list[Batch]
    next_offset: int
    expanded_bytes: int


def unpack(
    data: memoryview, offset: int, end: int, aborted: Iterable[tuple[int, int]], max_bytes: int
) -> Unpacked:
    """The committed records from `offset`, in batches that begin below `end`, up to about `max_bytes`.

    `aborted` has the first offset and the producer of each aborted transaction.
    """
    packer, size = Packer(), 0
    upcoming = sorted(aborted, reverse=True)
    aborting: set[int] = set()
    for header, batch in _split(data):
        if header.base_offset >= end or size >= max_bytes:
            break
        while upcoming and upcoming[-1][0] < header.end_offset:
            aborting.add(upcoming.pop()[1])
        if header.attributes & b.CONTROL:
            aborting.discard(header.producer)
        elif header.count and not (header.attributes & b.TRANSACTIONAL and header.producer in aborting):
            plain = records.uncompressed(batch)
            size += len(plain)
            if header.base_offset >= offset and _may_go_whole(header):
                packer.add_whole(Batch(bytearray(batch), header.count, len(plain)))
            else:
                _repack(plain, offset, packer)
        offset = max(offset, header.end_offset)
    return Unpacked(packer.finish(), offset, size)


def sign(batch: Batch, producer: int, epoch: int, sequence: int) -> None:
    """Make it part of this producer's transaction."""
    header = b.read_header(batch.data)
    header.attributes = header.attributes & b.CODEC_MASK | b.TRANSACTIONAL
    header.base_offset, header.leader_epoch = 0, -1
    header.producer, header.producer_epoch, header.sequence = producer, epoch, sequence
    b.write_header(batch.data, header)


class Packer:
    """Gathers records into batches, in order."""

    def __init__(self) -> None:
        self._batches: list[Batch] = []
        self._builder = records.new_builder()
        self._count = self._size = 0
        self._timed = True

    def add(self, timestamp: int, key: bytes | None, value: bytes | None, headers: records.Headers) -> None:
        size = len(key or b"") + len(value or b"") + records.RECORD_OVERHEAD_BYTES
        if headers:
            size += sum(len(name) + len(data or b"") for name, data in headers)
        timed = timestamp != -1  # the builder cannot begin a batch without a time, and go on with one
        if self._size + size > JOINED_BATCH_BYTES or timed != self._timed:
            self._seal()
        self._builder.append(self._count, timestamp, key, value, headers)
        self._count, self._size, self._timed = self._count + 1, self._size + size, timed

    def add_whole(self, batch: Batch) -> None:
        self._seal()
        self._batches.append(batch)

    def finish(self) -> list[Batch]:
        self._seal()
        return self._batches

    def _seal(self) -> None:
        if self._count:
            data = self._builder.build()
            self._batches.append(Batch(data, self._count, len(data)))
            self._builder, self._count, self._size = records.new_builder(), 0, 0


def _split(data: memoryview) -> Iterator[tuple[b.BatchHeader, memoryview]]:
    """A fetch may end within a batch."""
    at = 0
    while at + _MAGIC_AT < len(data):
        if (magic := data[at + _MAGIC_AT]) != b.MAGIC:
            raise Invalid(f"it is in record format v{magic}, from before Kafka 0.11")
        if at + b.HEADER_BYTES > len(data) or at + (header := b.read_header(data, at)).size > len(data):
            return
        batch = data[at : at + max(header.size, 0)]
        if not b.is_intact(batch, header.base_offset, header.leader_epoch, header.crc):
            raise Corrupt(f"the batch at offset {header.base_offset} does not match its CRC")
        yield header, batch
        at += header.size


def _may_go_whole(header: b.BatchHeader) -> bool:
    """It must be as a producer could have sent it: not compacted, and not timed by the broker."""
    return (
        WHOLE_BATCH_RECORDS <= header.count <= b.MAX_BATCH_RECORDS
        and header.count == header.last_offset_delta + 1
        and not header.attributes & (b.LOG_APPEND_TIME | b.DELETE_HORIZON)
        and header.size <= b.MAX_BATCH_BYTES
    )


def _repack(plain: memoryview, offset: int, packer: Packer) -> None:
    with records.untrusted_records(plain) as found:
        for record in found:
            if record.offset >= offset:
                packer.add(records.timestamp_of(record), record.key, record.value, record.headers)
