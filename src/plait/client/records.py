"""What readers get: records one by one, or many as columns."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, count, islice, repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from plait.wire import records, uniform
from plait.wire.batch import is_dense, read_header
from plait.wire.messages import Page, Span
from plait.wire.records import RawRecord

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

# Batches are expanded and decoded only this far ahead of the reader, which keeps them in the CPU's cache.
BATCH_EXPANDED_BYTES = 512 << 10
# Beside the fields of a decoded value, the record's own have these names.
OWN_COLUMNS = frozenset(
    [
        "_position",
        "_topic",
        "_partition",
        "_offset",
        "_timestamp",
        "_key",
        "_headers",
        "_tombstone",
        "_misfit",
    ]
)
_value = attrgetter("value")


def column_name(field: str) -> str:
    """A field that is named like one of the record's own, bar any `_` at its end, gets one more there."""
    return field + "_" if field.rstrip("_") in OWN_COLUMNS else field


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


class _Part(Struct, gc=False):
    """A span's records. `numbers` are their distances from the batch's first offset and position."""

    span: Span
    plain: memoryview
    skipped: int  # stored records that come before them
    numbers: Sequence[int]


class Batch:
    """Records that follow each other in the total order. A column is decoded when it is first used."""

    def __init__(self, parts: list[_Part]) -> None:
        self._parts = parts

    def __copy__(self) -> "Batch":
        return Batch(self._parts)

    def __len__(self) -> int:
        return sum(len(part.numbers) for part in self._parts)

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(map(_decode, self._parts))

    @cached_property
    def values(self) -> list[bytes | None]:
        values: list[bytes | None] = []
        for part in self._parts:
            values += _uniform_values(part) or map(_value, _raw(part))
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
        return list(chain.from_iterable(map(_positions, self._parts)))

    @cached_property
    def topics(self) -> list[str]:
        return list(chain.from_iterable(repeat(p.span.topic, len(p.numbers)) for p in self._parts))

    @cached_property
    def partitions(self) -> list[int]:
        return list(chain.from_iterable(repeat(p.span.partition, len(p.numbers)) for p in self._parts))

    def to_polars(
        self, schema: Mapping[str, Any] | None = None, *, keep_misfits: bool = False
    ) -> "pl.DataFrame":
        """A row for each record. With `schema`, the values are JSON objects, and its fields become columns.

        A value that does not fit raises Invalid, unless `keep_misfits`, which puts it in a column of its own.
        """
        from plait.client import frames  # Polars is an extra, and slow to import

        if schema is None:
            return frames.raw_frame(self)
        return frames.decoded_frame(self, frames.decoder_for(schema), keep_misfits=keep_misfits)

    def to_arrow(self, schema: Mapping[str, Any] | None = None, *, keep_misfits: bool = False) -> "pa.Table":
        """`to_polars`, as a table of PyArrow's."""
        return self.to_polars(schema, keep_misfits=keep_misfits).to_arrow()

    def places(self) -> list[tuple[str, int, int]]:
        """Topics and partitions, each with the number of records in a row that it has."""
        return [(p.span.topic, p.span.partition, len(p.numbers)) for p in self._parts if p.numbers]

    def envelopes(self) -> tuple[list[int], list[int | None], list[bytes | None], list[Any]]:
        """The offsets, timestamps, keys and header pairs, in one pass."""
        offsets: list[int] = []
        timestamps: list[int | None] = []
        keys: list[bytes | None] = []
        headers: list[Any] = []
        for part in self._parts:
            if _uniform_size(part) is None:
                raw = list(_raw(part))
                offsets += [record.offset for record in raw]
                timestamps += [record.timestamp for record in raw]
                keys += [record.key for record in raw]
                headers += [record.headers for record in raw]
            else:
                first, size = next(_raw(part)), len(part.numbers)
                offsets += range(first.offset, first.offset + size)
                timestamps += [first.timestamp] * size
                keys += [None] * size
                headers += [()] * size
        return offsets, timestamps, keys, headers

    def next_offsets(self) -> dict[tuple[str, int], int]:
        """By topic and partition, the offset that follows this batch's records."""
        return {
            (p.span.topic, p.span.partition): read_header(p.plain).base_offset + p.span.stop
            for p in self._parts
        }

    def by_partition(self) -> dict[tuple[str, int], "Batch"]:
        """Its records, by topic and partition. Nothing is decoded."""
        parts: dict[tuple[str, int], list[_Part]] = {}
        for part in self._parts:
            if part.numbers:
                parts.setdefault((part.span.topic, part.span.partition), []).append(part)
        return {place: Batch(some) for place, some in parts.items()}

    @property
    def start(self) -> int:
        """The position of its first record."""
        first = next(part for part in self._parts if part.numbers)
        return first.span.position + first.numbers[0]

    @property
    def end(self) -> int:
        """The position just past its last record."""
        last = next(part for part in reversed(self._parts) if part.numbers)
        return last.span.position + last.numbers[-1] + 1

    def _raw(self) -> Iterator[RawRecord]:
        return chain.from_iterable(map(_raw, self._parts))


def next_batch(page: Page) -> tuple[Batch, Page]:
    """The first records of a page, and the rest of it. Compaction may have left none in its spans."""
    parts: list[_Part] = []
    at = size = 0
    for span in page.spans:
        parts.append(_part(span, records.uncompressed(page.data[at : at + span.size])))
        at += span.size
        size += len(parts[-1].plain)
        if size >= BATCH_EXPANDED_BYTES:
            break
    return Batch(parts), Page(page.spans[len(parts) :], page.data[at:], page.next, page.more)


def _part(span: Span, plain: memoryview) -> _Part:
    if is_dense(plain):
        return _Part(span, plain, span.skip, range(span.skip, span.stop))
    base = read_header(plain).base_offset
    numbers = [record.offset - base for record in records.records(plain)]
    skipped = bisect_left(numbers, span.skip)
    return _Part(span, plain, skipped, numbers[skipped : bisect_left(numbers, span.stop)])


def _positions(part: _Part) -> Iterable[int]:
    first, numbers = part.span.position, part.numbers
    if isinstance(numbers, range):
        return range(first + numbers.start, first + numbers.stop)
    return map(first.__add__, numbers)


def _raw(part: _Part) -> Iterator[RawRecord]:
    return islice(records.records(part.plain), part.skipped, part.skipped + len(part.numbers))


def _uniform_size(part: _Part) -> int | None:
    """None unless its records are numbered from 0, without a gap, and alike but for their values."""
    if len(part.numbers) < uniform.MIN_RECORDS:
        return None
    return uniform.value_size(part.plain, read_header(part.plain).count)


def _uniform_values(part: _Part) -> list[bytes] | None:
    if (size := _uniform_size(part)) is None:
        return None
    return uniform.values(part.plain, read_header(part.plain).count, size)[part.span.skip : part.span.stop]


def _decode(part: _Part) -> Iterable[Record]:
    span, plain = part.span, part.plain
    topic, partition, positions = span.topic, span.partition, _positions(part)
    if values := _uniform_values(part):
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
    return [
        Record(position, topic, partition, raw.offset, raw.key, raw.value, tuple(raw.headers), raw.timestamp)
        for position, raw in zip(positions, _raw(part))  # noqa: B905
    ]
