"""One record on its way to the log, and the position that it gets."""

from collections.abc import Callable, Generator
from typing import Any

from plait.client.completion import Completion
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
from plait.wire.messages import Stored
from plait.wire.records import RECORD_OVERHEAD_BYTES, Headers

NO_HEADERS: Headers = []
# Adds a record to a batch: its number there, time, key, value and headers.
AddRecord = Callable[[int, int, bytes | None, bytes | None, Headers], object]

_checked_topics: set[str] = set()


def _check_topic(name: str) -> str:
    name = as_topic(name)
    if len(_checked_topics) > 10_000:
        _checked_topics.clear()
    _checked_topics.add(name)
    return name


class Position(int):
    """A record's place in the total order. It is an int, and also knows where the record is kept."""

    partition: int
    offset: int
    shard: int


class Delivery(Completion):
    """What `send` returns: the future position of one record. With asyncio, await it."""

    __slots__ = (
        "_error",
        "_loop_thread",
        "_number",
        "_stored",
        "expect_offset",
        "headers",
        "key",
        "partition",
        "size",
        "timestamp",
        "topic",
        "unreported",
        "value",
    )
    count = 1
    keys = None

    def __init__(
        self,
        loop_thread: int,
        topic: str,
        value: Data | None,
        key: Data | None,
        headers: HeadersLike | None,
        partition: int | None,
        expect_offset: int | None,
        timestamp: int | None,
        unreported: bool,
    ) -> None:
        # This runs for every record, so the usual case makes no calls.
        self._done = False
        self._callbacks = None
        self._error: Exception | None = None
        self._loop_thread = loop_thread
        self.topic = topic if type(topic) is str and topic in _checked_topics else _check_topic(topic)
        self.value = value = value if type(value) is bytes else as_bytes(value)
        self.key = key = key if key is None or type(key) is bytes else as_bytes(key)
        self.partition = partition if partition is None else as_natural("partition", partition)
        self.expect_offset = (
            expect_offset if expect_offset is None else as_natural("expect_offset", expect_offset)
        )
        self.timestamp = timestamp if timestamp is None else as_natural("timestamp", timestamp)
        self.unreported = unreported  # if it fails, and nobody has asked, `flush` must say so
        self.headers, size = as_headers(headers) if headers else (NO_HEADERS, 0)
        size += (len(value) if value else 0) + (len(key) if key else 0)
        if size > MAX_RECORD_BYTES:
            raise too_large(size)
        self.size = size + RECORD_OVERHEAD_BYTES

    def result(self, timeout: float | None = None) -> Position:
        """Wait until the record is durable and ordered, and return its position or raise why not."""
        if not self._done:
            self.block(self._loop_thread, timeout)
        if self._error:
            self.unreported = False
            raise self._error.with_traceback(None)
        stored = self._stored
        position = Position(stored.position + self._number)
        position.partition = self.partition  # type: ignore[assignment]  # it has been placed by now
        position.offset = stored.offset + self._number
        position.shard = stored.shard
        return position

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Wait like `result`, and return the error if there was one."""
        self.block(self._loop_thread, timeout)
        self.unreported = False
        return self._error

    def __await__(self) -> Generator[Any, None, Position]:
        yield from self.wait().__await__()
        return self.result()

    # For the producer

    def write(self, add: AddRecord, number: int, now_ms: int) -> None:
        add(number, now_ms if self.timestamp is None else self.timestamp, self.key, self.value, self.headers)

    def succeed(self, partition: int, stored: Stored, number: int) -> None:
        self.partition = partition
        self._stored = stored
        self._number = number
        self.key = self.value = None  # callers keep futures; they need not keep the records too
        self._done = True
        if self._callbacks:
            self._run_callbacks()

    def fail(self, error: Exception) -> None:
        self._error = error
        self.key = self.value = None
        self.finish()
