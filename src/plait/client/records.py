"""What readers get: records one by one, or many as columns."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, count, islice, repeat

from msgspec import Struct

from plait.wire import records
from plait.wire.messages import Page, Span
from plait.wire.records import Headers, RawRecord

# Compressed batches are expanded only this far ahead of the reader.
BATCH_EXPANDED_BYTES = 4 << 20


class Record(Struct, gc=False):
    """`timestamp` is the writer's, in Unix milliseconds, and None if a Kafka producer gave none."""

    position: int
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    header_pairs: Headers  # as written: in order, and with any repeated names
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
        return [record.value for record in self._raw()]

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

    def _raw(self) -> Iterator[RawRecord]:
        return chain.from_iterable(map(_raw, self._parts))


def batches_of(page: Page) -> Iterator[Batch]:
    parts: list[tuple[Span, memoryview]] = []
    at = size = 0
    for span in page.spans:
        plain = records.uncompressed(page.data[at : at + span.size])
        parts.append((span, plain))
        at += span.size
        size += len(plain)
        if size >= BATCH_EXPANDED_BYTES:
            yield Batch(parts)
            parts, size = [], 0
    if parts:
        yield Batch(parts)


def _raw(part: tuple[Span, memoryview]) -> Iterator[RawRecord]:
    span, plain = part
    return islice(records.records(plain), span.skip, span.stop)


def _decode(part: tuple[Span, memoryview]) -> list[Record]:
    span = part[0]
    topic, partition = span.topic, span.partition
    return [
        Record(position, topic, partition, raw.offset, raw.key, raw.value, raw.headers, raw.timestamp)
        for position, raw in zip(count(span.position + span.skip), _raw(part))
    ]
