"""What readers get: records one by one, or many as columns."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, count, islice, repeat

from msgspec import Struct

from plait.wire import records, uniform
from plait.wire.batch import read_header
from plait.wire.messages import Page, Span
from plait.wire.records import RawRecord

# Batches are expanded and decoded only this far ahead of the reader, which keeps them in the CPU's cache.
BATCH_EXPANDED_BYTES = 512 << 10


class Record(Struct, gc=False):
    """`timestamp` is the writer's, in Unix milliseconds, and None if a Kafka producer gave none."""

    position: int
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    header_pairs: Sequence[tuple[str, bytes | None]]  # as written: in order, and with any repeated names
    timestamp: int | None

    @property
    def headers(self) -> dict[str, bytes | None]:
        return dict(self.header_pairs)


class Batch:
    """Records that follow each other in the total order. A column is decoded when it is first used."""

    def __init__(self, parts: list[tuple[Span, memoryview]]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return sum(span.stop - span.skip for span, _ in self._parts)

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(map(_decode, self._parts))

    @cached_property
    def values(self) -> list[bytes | None]:
        values: list[bytes | None] = []
        for part in self._parts:
            values += _uniform_values(*part) or [record.value for record in _raw(part)]
        return values

    @cached_property
    def keys(self) -> list[bytes | None]:
        return [record.key for record in self._raw()]

    @cached_property
    def timestamps(self) -> list[int | None]:
        return [record.timestamp for record in self._raw()]

    @cached_property
    def offsets(self) -> list[int]:
        return [record.offset for record in self._raw()]

    @cached_property
    def positions(self) -> list[int]:
        return list(
            chain.from_iterable(range(s.position + s.skip, s.position + s.stop) for s, _ in self._parts)
        )

    @cached_property
    def topics(self) -> list[str]:
        return list(chain.from_iterable(repeat(s.topic, s.stop - s.skip) for s, _ in self._parts))

    @cached_property
    def partitions(self) -> list[int]:
        return list(chain.from_iterable(repeat(s.partition, s.stop - s.skip) for s, _ in self._parts))

    def next_offsets(self) -> dict[tuple[str, int], int]:
        """By topic and partition, the offset that follows this batch's records."""
        return {(s.topic, s.partition): read_header(plain).base_offset + s.stop for s, plain in self._parts}

    def _raw(self) -> Iterator[RawRecord]:
        return chain.from_iterable(map(_raw, self._parts))


def next_batch(page: Page) -> tuple[Batch, Page]:
    """The first records of a page that has some, and the rest of it."""
    parts: list[tuple[Span, memoryview]] = []
    at = size = 0
    for span in page.spans:
        parts.append((span, records.uncompressed(page.data[at : at + span.size])))
        at += span.size
        size += len(parts[-1][1])
        if size >= BATCH_EXPANDED_BYTES:
            break
    return Batch(parts), Page(page.spans[len(parts) :], page.data[at:], page.next)


def _raw(part: tuple[Span, memoryview]) -> Iterator[RawRecord]:
    span, plain = part
    return islice(records.records(plain), span.skip, span.stop)


def _uniform_values(span: Span, plain: memoryview) -> list[bytes] | None:
    if span.stop - span.skip < uniform.MIN_RECORDS:
        return None
    stored = read_header(plain).count
    size = uniform.value_size(plain, stored)
    return None if size is None else uniform.values(plain, stored, size)[span.skip : span.stop]


def _decode(part: tuple[Span, memoryview]) -> Iterator[Record]:
    span, plain = part
    topic, partition, positions = span.topic, span.partition, count(span.position + span.skip)
    if values := _uniform_values(span, plain):
        header = read_header(plain)
        offsets, timestamp = count(header.base_offset + span.skip), next(_raw(part)).timestamp
        return map(
            Record,
            positions,
            repeat(topic),
            repeat(partition),
            offsets,
            repeat(None),
            values,
            repeat(()),
            repeat(timestamp),
        )
    return (
        Record(position, topic, partition, raw.offset, raw.key, raw.value, tuple(raw.headers), raw.timestamp)
        for position, raw in zip(positions, _raw(part))  # noqa: B905
    )
