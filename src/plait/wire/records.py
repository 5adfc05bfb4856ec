"""The records inside a batch. This is the one adapter to aiokafka's compiled builder and parser."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from aiokafka.errors import CorruptRecordException
from aiokafka.record._crecords.default_records import (
    DefaultRecord,
    DefaultRecordBatch,
    DefaultRecordBatchBuilder,
)

from plait.errors import Corrupt, Invalid
from plait.wire import compression, uniform
from plait.wire.batch import (
    BYTES_BEFORE_LENGTH_ENDS,
    CODEC_MASK,
    HEADER_BYTES,
    MAGIC,
    MAX_EXPANDED_BATCH_BYTES,
    NO_PRODUCER,
    BatchHeader,
    check_header,
    read_header,
    write_header,
)

RawRecord = DefaultRecord
BatchBuilder = DefaultRecordBatchBuilder
Headers = list[tuple[str, bytes | None]]

# The most that a record adds to its key and value, and a header to its name and value.
RECORD_OVERHEAD_BYTES = 32
HEADER_OVERHEAD_BYTES = 10

_ATTRIBUTES_LOW_BYTE = 22
# The parser reads a number before it checks for the end, so a hostile batch needs room behind it.
_SLACK = bytes(32)
_parse: Any = DefaultRecordBatch  # takes any buffer, though its stub says bytes
_key = attrgetter("key")


def new_builder(
    producer: int = NO_PRODUCER, sequence: int = -1, epoch: int = -1, *, transactional: bool = False
) -> BatchBuilder:
    return DefaultRecordBatchBuilder(MAGIC, 0, transactional, producer, epoch, sequence, 1 << 31)


def uncompressed(batch: memoryview) -> memoryview:
    """The batch in a form that `records` can read. Its length and CRC fields may no longer fit."""
    attributes = batch[_ATTRIBUTES_LOW_BYTE]
    if not attributes & CODEC_MASK:
        return batch
    body = compression.expand(attributes & CODEC_MASK, batch[HEADER_BYTES:], MAX_EXPANDED_BATCH_BYTES)
    plain = bytearray().join((batch[:HEADER_BYTES], body))
    plain[_ATTRIBUTES_LOW_BYTE] &= ~CODEC_MASK
    return memoryview(plain)


def expansion_limit(batch: memoryview) -> int:
    """The most bytes that checking this batch may produce."""
    compressed = len(batch) >= HEADER_BYTES and batch[_ATTRIBUTES_LOW_BYTE] & CODEC_MASK
    return MAX_EXPANDED_BATCH_BYTES if compressed else len(batch)


def records(plain: memoryview) -> Iterator[RawRecord]:
    """The records of an uncompressed batch that has passed `check_batch`."""
    parsed: Iterator[RawRecord] = _parse(plain)
    return parsed


def check_batch(batch: memoryview, *, keyed: bool = False) -> tuple[BatchHeader, memoryview, int]:
    """Refuse any batch that a reader could not take apart, or if `keyed` that has a record without a key.

    Returns its header, the batch to store, and its size without compression. As in Kafka, the highest time in
    the header is put right: a search by time goes by it, and some producers leave it out or get it wrong.
    """
    header = check_header(batch)
    latest = header.max_timestamp
    try:
        plain = uncompressed(batch)
        if uniform.value_size(plain, header.count, latest_ms=latest - header.first_timestamp) is None:
            latest = _check_records(header, plain)
    except Corrupt as error:  # it matches its CRC, so to send it again would not help
        raise Invalid(str(error)) from None
    if keyed and None in map(_key, records(plain)):
        raise Invalid("the topic is compacted, so every record needs a key")
    if latest != header.max_timestamp:
        header.max_timestamp, mended = latest, bytearray(batch)
        write_header(mended, header)
        batch = memoryview(mended)
    return header, batch, len(plain)


@contextmanager
def untrusted_records(plain: memoryview) -> Iterator[Iterator[RawRecord]]:
    """Those of any uncompressed batch. If they turn out to be malformed, the block raises Corrupt."""
    try:
        yield _parse(memoryview(b"".join((plain, _SLACK)))[: len(plain)])
    except (CorruptRecordException, ValueError, OverflowError, MemoryError, SystemError) as error:
        reason = error.args[0] if isinstance(error, CorruptRecordException) else "a malformed field"
        declared = read_header(plain).count
        raise Corrupt(f"the batch does not hold the {declared} records it declares: {reason}") from None


def _check_records(header: BatchHeader, plain: memoryview) -> int:
    """Returns their highest time."""
    latest = -1
    with untrusted_records(plain) as found:
        for offset, record in enumerate(found, header.base_offset):
            if record.offset != offset:
                break
            if (time_ms := record.timestamp) is not None and time_ms > latest:
                latest = time_ms
        else:
            return latest
    raise Invalid("the batch's records are not numbered 0, 1, 2 and so on")


def thinned(batch: memoryview, plain: memoryview, kept: Sequence[bool]) -> memoryview:
    """The batch with only some of its records, each to the byte as it was. It spans the same offsets."""
    data, pieces = bytes(plain), []
    at = HEADER_BYTES
    for keep in kept:
        start, zigzag, shift = at, 0, 0
        while (byte := data[at]) & 0x80:  # a record begins with its length
            zigzag, shift, at = zigzag | (byte & 0x7F) << shift, shift + 7, at + 1
        at += 1 + ((zigzag | byte << shift) >> 1)
        if keep:
            pieces.append(data[start:at])
    header, body = read_header(batch), b"".join(pieces)
    if codec := header.attributes & CODEC_MASK:
        compressed = compression.compress(codec, body)
        if len(compressed) < len(body):
            body = compressed
        else:
            header.attributes &= ~CODEC_MASK
    header.count, header.length = len(pieces), HEADER_BYTES + len(body) - BYTES_BEFORE_LENGTH_ENDS
    result = bytearray(HEADER_BYTES) + body
    write_header(result, header)
    return memoryview(result)


def timestamp_of(record: RawRecord) -> int:
    timestamp: int | None = record.timestamp
    return -1 if timestamp is None else timestamp
