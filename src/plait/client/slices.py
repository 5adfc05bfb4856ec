"""Records on their way to the log. They travel as columns, so that the work on them is done by C loops."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count, repeat
from operator import iadd, length_hint
from typing import Protocol, TypeVar, cast

from plait.wire import uniform
from plait.wire.batch import BYTES_BEFORE_LENGTH_ENDS, MAGIC, TRANSACTIONAL, BatchHeader, write_header
from plait.wire.messages import OutgoingBatch, Stored
from plait.wire.records import RECORD_OVERHEAD_BYTES, Headers, new_builder

NO_HEADERS: Headers = []
Column = list[bytes | None]
T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Writer:
    """The producer and epoch of one transaction's batches."""

    producer: int
    epoch: int
    done: bool = False
    # The first of its failures. Later ones may only follow from it, since the lane then counts from 0 again.
    failure: Exception | None = None
    in_doubt: OutgoingBatch | None = None  # its only batch, as it was first sent, with its verdict


class Owner(Protocol):
    """The call or calls that a slice belongs to."""

    @property
    def stopped_by(self) -> Exception | None:
        """If set, slices that have not been sent fail with it."""

    def split(self, whole: "Slice", pieces: Iterable["Slice"]) -> None: ...

    def succeed(self, piece: "Slice", partition: int, stored: Stored, number: int) -> None:
        """The piece's first record was this `number` in the stored batch."""

    def fail(self, piece: "Slice", error: Exception) -> None: ...


class Slice:
    """`slots` number its records for the owner. Only a lone record has headers, a time or a condition.

    With `alike`, its values have passed `uniform.alike`.
    """

    __slots__ = (
        "alike",
        "expect_offset",
        "headers",
        "keys",
        "owner",
        "partition",
        "size",
        "slots",
        "timestamp",
        "topic",
        "values",
        "writer",
    )

    def __init__(
        self,
        owner: Owner,
        topic: str,
        partition: int | None,
        values: Column,
        keys: Column | None,
        slots: Sequence[int],
        writer: Writer | None = None,
        alike: bool = False,
    ) -> None:
        self.alike = alike
        self.writer = writer
        self.owner = owner
        self.topic = topic
        self.partition = partition
        self.values = values
        self.keys = keys
        self.slots = slots
        size = length_hint(values[0]) * len(values) if alike else _bytes_in(values)
        self.size = size + (_bytes_in(keys) if keys else 0) + RECORD_OVERHEAD_BYTES * len(values)
        self.headers = NO_HEADERS
        self.timestamp: int | None = None
        self.expect_offset: int | None = None

    def scatter(self, partitions: Sequence[int]) -> dict[int, "Slice"]:
        """Split it by the partition of each record."""
        present = dict.fromkeys(partitions)
        if len(present) == 1:
            return {partitions[0]: self}

        def dealt(column: Iterable[T]) -> dict[int, list[T]]:
            """In one pass, since picking rows here and there would miss the CPU's cache for each."""
            hands: dict[int, list[T]] = {partition: [] for partition in present}
            for partition, item in zip(partitions, column, strict=True):
                hands[partition].append(item)
            return hands

        values, slots, keys = dealt(self.values), dealt(self.slots), dealt(self.keys) if self.keys else {}
        pieces = {
            p: Slice(self.owner, self.topic, self.partition, values[p], keys.get(p), slots[p], self.writer)
            for p in present
        }
        self.owner.split(self, pieces.values())
        return pieces


def build_batch(pieces: list[Slice], producer: int, sequence: int, now_ms: int) -> bytearray:
    """`producer` is for slices that belong to no transaction."""
    writer = pieces[0].writer
    producer, epoch, attributes = (
        (writer.producer, writer.epoch, TRANSACTIONAL) if writer else (producer, 0, 0)
    )
    if batch := _build_uniform(pieces):
        length, records = len(batch) - BYTES_BEFORE_LENGTH_ENDS, sum(len(piece.values) for piece in pieces)
        header = BatchHeader(
            0,
            length,
            -1,
            MAGIC,
            0,
            attributes,
            records - 1,
            now_ms,
            now_ms,
            producer,
            epoch,
            sequence,
            records,
        )
        write_header(batch, header)
        return batch
    builder = new_builder(producer, sequence, epoch, transactional=bool(writer))
    add, number = builder.append, 0
    for piece in pieces:
        time_ms = now_ms if piece.timestamp is None else piece.timestamp
        if len(piece.values) == 1:
            add(number, time_ms, piece.keys[0] if piece.keys else None, piece.values[0], piece.headers)
        else:
            keys = piece.keys or repeat(None)
            deque(map(add, count(number), repeat(time_ms), keys, piece.values, repeat(NO_HEADERS)), maxlen=0)
        number += len(piece.values)
    return builder.build()


def sizes(column: Column) -> Iterator[int]:
    return map(length_hint, column)  # like len, but 0 for None


def _bytes_in(column: Column) -> int:
    try:
        return sum(map(len, cast(list[bytes], column)))
    except TypeError:
        return sum(sizes(column))


def _build_uniform(pieces: list[Slice]) -> bytearray | None:
    if len(pieces) == 1 and len(pieces[0].values) < uniform.MIN_RECORDS:
        return None
    if any(piece.keys or piece.headers or piece.timestamp is not None for piece in pieces):
        return None
    if len(pieces) == 1 and pieces[0].alike:
        return uniform.build(cast(list[bytes], pieces[0].values))
    values = uniform.alike(reduce(iadd, (piece.values for piece in pieces), list[bytes | None]()))
    return uniform.build(values) if values else None
