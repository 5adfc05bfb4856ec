"""Where callers on any thread leave their records. Single records are gathered into slices as they come."""

import os
import threading
from collections.abc import Callable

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


class Inbox:
    """Each change is one step, so Ctrl-C cannot leave it half made. `wake` is called for each new slice."""

    def __init__(self, wake: Callable[[], None], *, gather: bool) -> None:
        self._wake = wake
        self.home = Home(os.getpid(), threading.get_ident())
        self._gather_bytes = GATHER_BYTES if gather else 0
        self._lock = threading.Lock()
        self.slices: list[Slice] = []
        # Those that may still grow. To keep the order, all are by topic or all by topic and partition.
        self._open: dict[str | tuple[str, int], Slice] = {}
        self._topics: set[str] = set()  # whose names have been checked
        self.buffered_bytes = 0  # of all records without an outcome, as of the last `take`, and since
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
        # This runs for every record, so the usual case makes no calls.
        if type(value) is not bytes:
            value = as_bytes(value)
        size = RECORD_OVERHEAD_BYTES + len(value) if value else RECORD_OVERHEAD_BYTES
        if key is not None:
            key = key if type(key) is bytes else as_bytes(key) or b""
            size += len(key)
        plain = not headers and expect_offset is None and timestamp is None
        if plain and type(topic) is str and (partition is None or type(partition) is int):
            with self._lock:
                piece = self._open.get(topic if partition is None else (topic, partition))
                if piece and piece.size + size <= self._gather_bytes and (group := piece.owner).sent is sent:  # type: ignore[attr-defined]
                    slot = len(piece.values)
                    if key is not None or piece.keys:
                        piece.keys = piece.keys or [None] * slot
                        piece.keys[slot:] = (key,)
                    piece.values.append(value)
                    piece.size += size
                    self.buffered_bytes += size
                    return Delivery(group, slot)  # type: ignore[arg-type]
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
                if not may_grow or type(next(iter(self._open), name)) is not type(name):
                    self._open.clear()
                self._open.pop(name, None)
                self.slices.append(piece)
                if may_grow:
                    self._open[name] = piece
                self.buffered_bytes += piece.size
                if self.buffered_bytes > MAX_BUFFERED_BYTES:
                    self.room = self.room or Completion()
            self._wake()
        except KeyboardInterrupt:  # records that join the slice later count on the loop having been told
            self._wake()
            raise

    def take(self, unsettled_bytes: int) -> list[Slice]:
        """The slices that have come. The taker says how much it still has of those that it took before."""
        with self._lock:
            taken, self.slices = self.slices, []
            self._open.clear()
            self.buffered_bytes = unsettled_bytes + sum(piece.size for piece in taken)
            room = self.room if self.buffered_bytes <= MAX_BUFFERED_BYTES or self.closed else None
            if room:
                self.room = None
        for piece in taken:
            if len(piece.slots) < len(piece.values):
                piece.slots = range(len(piece.values))
            if piece.keys:
                del piece.keys[len(piece.values) :]  # one whose value an interrupt kept out
        if room:
            room.finish()
        return taken

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._open.clear()
