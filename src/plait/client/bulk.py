"""`append_many`: cuts the input into slices of a batch's size, and gathers their positions.

The work for each record is done by C loops over whole slices.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count, islice, repeat
from operator import add
from typing import cast

from plait.client.completion import Completion
from plait.client.inbox import Inbox
from plait.client.slices import Column, Slice, Writer, sizes
from plait.client.values import MAX_RECORD_BYTES, Data, as_bytes, as_natural, as_topic, too_large
from plait.errors import Invalid, OutcomeUnknown, PartlyAppended, WrongType
from plait.transport.channel import Closed
from plait.wire import uniform
from plait.wire.messages import Stored
from plait.wire.records import RECORD_OVERHEAD_BYTES

SLICE_BYTES = 1 << 20
SLICE_RECORDS = 8192


class Bulk(Completion):
    """One call of `append_many`. It is done when `feed` has ended and every slice has its outcome."""

    __slots__ = ("_bad_input", "_open", "_partition", "_positions", "_topic", "_writer", "stopped_by")

    def __init__(self, topic: str, partition: int | None, writer: Writer | None = None) -> None:
        super().__init__()
        self._writer = writer
        self._topic = as_topic(topic)
        self._partition = partition if partition is None else as_natural("partition", partition)
        self._positions: list[int | None] = []
        self._open: set[object] = {self}  # a set, because both threads change it
        self._bad_input: Exception | None = None
        self.stopped_by: Exception | None = None  # of a slice; no more are sent after it

    def feed(
        self, inbox: Inbox, values: Iterable[Data | None], keys: Iterable[Data | None] | None
    ) -> Iterator[Completion]:
        """Put the records in the inbox, yielding what to wait for whenever it is full.

        A list is checked whole before any of it is sent. Any other iterable is read as there is room.
        """
        piece = None
        try:
            for some_values, some_keys in _lists(values, keys):
                for piece in list(self._cut(some_values, some_keys)):
                    if self.stopped_by:
                        return
                    self._open.add(piece)
                    inbox.put(piece)
                    if room := inbox.room:
                        yield room
        except Exception as error:  # the caller's iterator may raise anything
            self._bad_input = error  # the slices before it still go
            if isinstance(error, Closed):
                self._open.discard(piece)
        finally:
            self._close(self)

    def result(self) -> list[int]:
        positions, error = self._positions, self.stopped_by or self._bad_input
        if error is None:
            return cast(list[int], positions)
        if stored := len(positions) - positions.count(None):
            message = f"{stored} record(s) were appended before this: {error}"
            raise PartlyAppended(message, positions) from error
        raise error

    def split(self, whole: Slice, pieces: Iterable[Slice]) -> None:
        self._open.update(pieces)
        self._close(whole)

    def succeed(self, piece: Slice, partition: int, stored: Stored, number: int) -> None:
        slots, first = piece.slots, stored.position + number
        if isinstance(slots, range):
            self._positions[slots.start : slots.stop] = range(first, first + len(slots))
        else:
            deque(map(self._positions.__setitem__, slots, count(first)), maxlen=0)
        self._close(piece)

    def fail(self, piece: Slice, error: Exception) -> None:
        if self.stopped_by is None or isinstance(error, OutcomeUnknown):
            self.stopped_by = error
        self._close(piece)

    def _close(self, piece: object) -> None:
        self._open.discard(piece)
        if not self._open:
            self.finish()

    def _cut(self, values: Sequence[Data | None], keys: Sequence[Data | None] | None) -> Iterator[Slice]:
        for at in range(0, len(values), SLICE_RECORDS):
            given = values[at : at + SLICE_RECORDS]
            alike = uniform.alike(given)
            some_values = cast(Column, alike) or _column(given)
            some_keys = _column(keys[at : at + SLICE_RECORDS]) if keys is not None else None
            first = len(self._positions)
            self._positions += [None] * len(some_values)
            slots = range(first, len(self._positions))
            whole = Slice(
                self, self._topic, self._partition, some_values, some_keys, slots, self._writer, bool(alike)
            )
            if whole.size <= SLICE_BYTES + RECORD_OVERHEAD_BYTES * len(some_values):
                yield whole
                continue
            lengths = list(map(add, sizes(some_values), sizes(some_keys) if some_keys else repeat(0)))
            if (largest := max(lengths)) > MAX_RECORD_BYTES:
                raise too_large(largest, f"record {first + lengths.index(largest)}")
            ends = [0, *accumulate(lengths)]
            start = 0
            while start < len(lengths):
                stop = max(start + 1, bisect_right(ends, ends[start] + SLICE_BYTES) - 1)
                part = slice(start, stop)
                yield Slice(
                    self,
                    self._topic,
                    self._partition,
                    some_values[part],
                    some_keys and some_keys[part],
                    slots[part],
                    self._writer,
                )
                start = stop


def columns(
    values: Iterable[Data | None], keys: Iterable[Data | None] | None, max_bytes: int
) -> tuple[Column, Column]:
    """All the values and keys; or, of an iterator, enough of them to pass `max_bytes`."""
    all_values: Column = []
    all_keys: Column = []
    for some_values, some_keys in _lists(values, keys):
        all_values += (column := _column(some_values))
        all_keys += repeat(None, len(column)) if some_keys is None else _column(some_keys)
        if (max_bytes := max_bytes - sum(sizes(column)) - RECORD_OVERHEAD_BYTES * len(column)) < 0:
            break
    return all_values, all_keys


def _column(items: Sequence[Data | None]) -> Column:
    if set(map(type, items)) <= {bytes}:
        return cast(Column, items if type(items) is list else list(items))  # a slice, so a copy already
    return list(map(as_bytes, items))


def _lists(
    values: Iterable[Data | None], keys: Iterable[Data | None] | None
) -> Iterator[tuple[Sequence[Data | None], Sequence[Data | None] | None]]:
    if isinstance(values, Data) or isinstance(keys, Data):
        raise WrongType("append_many takes a list or an iterator of records, not a single one")
    mismatch = Invalid("append_many needs exactly as many keys as values")
    if isinstance(values, list | tuple) and isinstance(keys, list | tuple | None):
        if keys is not None and len(keys) != len(values):
            raise mismatch
        yield values, keys
        return
    key_stream = iter(keys) if keys is not None else None
    some: list[Data | None] = []
    size = 0

    def with_keys() -> tuple[list[Data | None], Sequence[Data | None] | None]:
        """Like a value, each key is copied before the next is asked for, which may reuse its buffer."""
        some_keys = list(map(as_bytes, islice(key_stream, len(some)))) if key_stream else None
        if some_keys is not None and len(some_keys) < len(some):
            raise mismatch
        return some, some_keys

    for value in values:
        plain = value if type(value) is bytes else as_bytes(value)
        some.append(plain)
        size += RECORD_OVERHEAD_BYTES + (len(plain) if plain else 0)
        if size >= SLICE_BYTES:
            yield with_keys()
            some, size = [], 0
    last = with_keys()
    if key_stream and list(islice(key_stream, 1)):
        raise mismatch
    yield last
