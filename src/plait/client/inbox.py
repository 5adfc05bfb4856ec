"""Where callers on any thread leave their records. Single records are gathered into slices as they come."""

import os
import threading
import time
from collections.abc import Callable
from threading import get_ident

from plait.client.completion import Completion
from plait.client.delivery import Delivery, Group, Home
from plait.client.slices import Slice
from plait.client.values import (
    MAX_RECORD_BYTES,
    Data,
    HeadersLike,
    as_bytes,
    as_headers,
    as_natural,
    as_topic,
    too_large,
)
from plait.transport.channel import Closed
from plait.wire.records import RECORD_OVERHEAD_BYTES

MAX_BUFFERED_BYTES = 8 << 20
GATHER_BYTES = 64 << 10
MAX_OPEN_SLICES = 256
BACKLOG_SLICES = 10  # behind a backlog, slices grow to this share of it, so that keys split them less finely

_Name = str | tuple[str, int]


class _Gather:
    """The records that join a slice after its first. Only one thread adds them, so it needs no lock.

    Sealing clears `thread` and then copies `values`. A writer that finds `thread` still set after adding a
    record therefore knows that the copy will have it.
    """

    __slots__ = ("first_size", "group", "keys", "limit", "piece", "room", "thread", "values")

    def __init__(self, piece: Slice, limit: int) -> None:
        assert isinstance(piece.owner, Group)
        self.piece = piece
        self.group = piece.owner
        self.thread = get_ident()
        self.values = piece.values[:]
        self.keys = piece.keys and piece.keys[:]
        self.first_size = piece.size
        self.limit = limit
        self.room = limit - piece.size


class Inbox:
    """Each change is one step, so Ctrl-C cannot leave it half made. `wake` is called for each new slice."""

    def __init__(self, wake: Callable[[], None], *, gather: bool) -> None:
        self._wake = wake
        self.home = Home(os.getpid(), get_ident())
        self._gathers = gather
        self._lock = threading.Lock()
        self.slices: list[Slice] = []
        # Those that may still grow. To keep the order, all are by topic or all by topic and partition.
        self._open: dict[_Name, _Gather] = {}
        self._topics: set[str] = set()  # whose names have been checked
        self._buffered_bytes = 0  # of the records without an outcome, but for those of open slices
        self.room: Completion | None = None  # while the buffer is full: what to wait for before the next put
        self.closed = False

    def put_record(
        self,
        topic: str,
        value: Data | None,
        key: Data | None,
        headers: HeadersLike | None,
        partition: int | None,
        expect_offset: int | None,
        timestamp: int | None,
        sent: bool,
    ) -> Delivery:
        # This runs for every record, so the usual case takes no lock and makes no calls of ours.
        plain = not headers and expect_offset is None and timestamp is None
        if plain and type(topic) is str and (partition is None or type(partition) is int):
            if type(value) is not bytes:
                value = as_bytes(value)
            size = RECORD_OVERHEAD_BYTES + len(value) if value else RECORD_OVERHEAD_BYTES
            if key is not None:
                key = key if type(key) is bytes else as_bytes(key) or b""
                size += len(key)
            gather = self._open.get(topic if partition is None else (topic, partition))
            if gather is not None and gather.thread == get_ident() and gather.group.sent is sent:
                if size <= gather.room:
                    gather.room -= size
                    values = gather.values
                    slot = len(values)
                    if key is not None or gather.keys:
                        gather.keys = gather.keys or [None] * slot
                        gather.keys[slot:] = (key,)
                    values.append(value)
                    if gather.thread or self._was_taken_with(gather, slot):
                        return Delivery(gather.group, slot)
                elif get_ident() != self.home.thread:
                    time.sleep(0)  # lets the loop send the full slice now, while this thread fills the next
        piece, delivery = self.lone_slice(
            topic, value, key, headers, partition, expect_offset, timestamp, sent
        )
        self.put(piece, may_grow=plain)
        return delivery

    def lone_slice(
        self,
        topic: str,
        value: Data | None,
        key: Data | None,
        headers: HeadersLike | None,
        partition: int | None,
        expect_offset: int | None,
        timestamp: int | None,
        sent: bool,
    ) -> tuple[Slice, Delivery]:
        if type(topic) is not str or topic not in self._topics:
            topic = as_topic(topic)
            self._topics.add(topic)
        group = Group(self.home, sent)
        partition = partition if partition is None else as_natural("partition", partition)
        keys = None if key is None else [as_bytes(key)]
        piece = Slice(
            group, topic, partition, [value if type(value) is bytes else as_bytes(value)], keys, range(1)
        )
        if headers:
            piece.headers, size = as_headers(headers)
            piece.size += size
        if expect_offset is not None:
            piece.expect_offset = as_natural("expect_offset", expect_offset)
        if timestamp is not None:
            piece.timestamp = as_natural("timestamp", timestamp)
        if (size := piece.size - RECORD_OVERHEAD_BYTES) > MAX_RECORD_BYTES:
            raise too_large(size)
        return piece, Delivery(group, 0)

    def put(self, piece: Slice, *, may_grow: bool = False) -> None:
        name = piece.topic if piece.partition is None else (piece.topic, piece.partition)
        try:
            with self._lock:
                if self.closed:
                    raise Closed
                same_kind = may_grow and type(next(iter(self._open), name)) is type(name)
                same_kind &= len(self._open) < MAX_OPEN_SLICES
                for other in [name] if same_kind else list(self._open):
                    self._seal(other)
                self.slices.append(piece)
                self._buffered_bytes += piece.size
                if may_grow and self._gathers:
                    self._open[name] = _Gather(piece, self._slice_limit())
                if self._buffered_bytes > MAX_BUFFERED_BYTES:
                    self.room = self.room or Completion()
            self._wake()
        except KeyboardInterrupt:  # records that join the slice later count on the loop having been told
            self._wake()
            raise

    def take(self, unsettled_bytes: int) -> list[Slice]:
        """The slices that have come. The taker says how much it still has of those that it took before."""
        with self._lock:
            self._seal_all()
            taken, self.slices = self.slices, []
            self._buffered_bytes = unsettled_bytes + sum(piece.size for piece in taken)
            room = self.room if self._buffered_bytes <= MAX_BUFFERED_BYTES or self.closed else None
            if room:
                self.room = None
        if room:
            room.finish()
        return taken

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._seal_all()

    def _slice_limit(self) -> int:
        share = self._buffered_bytes // BACKLOG_SLICES // (len(self._open) + 1)
        if share <= GATHER_BYTES:
            return GATHER_BYTES
        free = MAX_BUFFERED_BYTES - self._buffered_bytes - sum(other.limit for other in self._open.values())
        return max(GATHER_BYTES, min(share, free))

    def _seal_all(self) -> None:
        for name in list(self._open):
            self._seal(name)

    def _seal(self, name: _Name) -> None:
        """Under the lock. An interrupt may stop it anywhere, and it can then be done again."""
        if gather := self._open.get(name):
            gather.thread = 0
            piece, values = gather.piece, gather.values[:]
            piece.keys = gather.keys and gather.keys[: len(values)]
            piece.values, piece.slots, piece.size = values, range(len(values)), gather.limit - gather.room
            self._buffered_bytes += piece.size - gather.first_size
            del self._open[name]

    def _was_taken_with(self, gather: _Gather, slot: int) -> bool:
        """The slice was sealed just as a record joined it."""
        with self._lock:
            self._seal_all()  # in case that was interrupted
            return slot < len(gather.piece.values)
