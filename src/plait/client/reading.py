"""A read or subscription. Its place is a cursor that moves only when the reader has taken a page."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain
from typing import Any, Generic, NoReturn, TypeVar

from plait.client.records import Record, batches_of
from plait.client.values import as_natural, as_topic
from plait.errors import Error, Invalid, Unavailable
from plait.transport.channel import Channel, Closed
from plait.wire import messages as m

LONG_POLL_MS = 20_000

logger = logging.getLogger("plait")

T = TypeVar("T")
Start = int | datetime | None


def records_of(page: m.Page) -> Iterator[Record]:
    return chain.from_iterable(batches_of(page))


class Reading(Generic[T]):
    def __init__(
        self,
        channel: Callable[[], Channel],
        topics: Sequence[str],
        start: Start,
        *,
        follow: bool,
        skip_removed: bool,
        unpack: Callable[[m.Page], Iterator[T]],
    ) -> None:
        position = time_ms = None
        if isinstance(start, datetime):
            if start.tzinfo is None:
                raise Invalid("start needs a time zone, as in datetime.now(UTC) or start.astimezone()")
            time_ms = round(start.timestamp() * 1000)
        elif start is not None:
            position = as_natural("start", start)
        self._channel = channel
        self._seek = m.Seek(
            list(dict.fromkeys(map(as_topic, topics))), position, time_ms, follow, skip_removed
        )
        self._unpack = unpack
        self.follows = follow
        self._cursor: m.Cursor | None = None
        self._asked: dict[m.Cursor | None, tuple[Channel, asyncio.Task[m.Page | Error]]] = {}
        self.items: Iterator[T] = iter(())
        self.ended = False

    def begin(self) -> None:
        """Fix the end of a read now. On the loop."""
        self._ask(None)

    async def fetch(self) -> m.Page | None:
        """The page at the cursor, or None at the end. It changes nothing, so it is safe to cancel."""
        while not self.ended:
            try:
                task = self._ask(self._cursor)
                await asyncio.wait([task])
                outcome = Closed() if task.cancelled() else task.result()
            except Closed as closed:
                outcome = closed
            if isinstance(outcome, m.Page):
                self._asked = {
                    cursor: asked
                    for cursor, asked in self._asked.items()
                    if cursor in (self._cursor, outcome.next)
                }
                if outcome.spans and not _is_at_end(outcome.next):
                    self._ask(outcome.next)  # travels while the reader works on this one
                return outcome
            self._asked.clear()
            if self.ended or (self.follows and isinstance(outcome, Closed)):
                break
            if not (self.follows and isinstance(outcome, Unavailable)):
                raise outcome
            logger.warning("a subscription is still waiting: %s", outcome)
        return None

    def take(self, page: m.Page | None) -> None:
        """On the reader's thread."""
        if page is None:
            self.ended = True
        else:
            self.items, self._cursor, self.ended = (
                self._unpack(page),
                page.next,
                self.ended or _is_at_end(page.next),
            )

    def stop(self) -> None:
        """On the loop."""
        self.ended, self.items = True, iter(())
        for _, task in self._asked.values():
            task.cancel()

    def _ask(self, cursor: m.Cursor | None) -> asyncio.Task[m.Page | Error]:
        channel = self._channel()
        asked = self._asked.get(cursor)
        if asked is None or asked[0] is not channel:  # a forked child has a channel of its own
            asked = self._asked[cursor] = (channel, channel.spawn(_request(channel, self._seek, cursor)))
        return asked[1]


async def _request(channel: Channel, seek: m.Seek, cursor: m.Cursor | None) -> m.Page | Error:
    wait_ms = LONG_POLL_MS if seek.follow else 0
    try:
        if cursor is None:
            return m.Page([], memoryview(b""), await channel.call(seek))
        return await channel.call(
            m.Read(seek.topics, cursor, wait_ms), timeout=channel.timeout + wait_ms / 1000
        )
    except Error as error:
        return error


def _lost_place() -> NoReturn:
    raise Invalid("the reader was interrupted within a batch; read again from the position after your last")


def _is_at_end(cursor: m.Cursor) -> bool:
    return cursor.end is not None and cursor.position >= cursor.end


class AsyncReader(AsyncIterator[T]):
    """Cancelling a wait for the next item loses nothing, so it can be used with a timeout."""

    def __init__(self, reading: Reading[T]) -> None:
        self._reading = reading
        reading.begin()

    async def __anext__(self) -> T:
        reading = self._reading
        while (item := next(reading.items, None)) is None:
            if reading.ended:
                raise StopAsyncIteration
            reading.take(await reading.fetch())
        return item

    async def aclose(self) -> None:
        self._reading.stop()


class Reader(Iterator[T]):
    def __init__(
        self, reading: Reading[T], run: Callable[[Callable[[], Coroutine[Any, Any, Any]]], Any]
    ) -> None:
        self._reading = reading
        self._run = run
        if not reading.follows:  # a read ends at the tail as of the call
            reading.take(self._fetch())

    def __next__(self) -> T:
        for item in self:
            return item
        raise StopIteration

    def __iter__(self) -> Iterator[T]:
        """After an error, or Ctrl-C while it waits, it can be iterated again and goes on where it was."""
        reading = self._reading
        while True:
            try:
                yield from chain(reading.items)  # leaving the loop must not close what the next one needs
            except KeyboardInterrupt:
                reading.items = iter(_lost_place, None)
                raise
            if reading.ended:
                return
            reading.take(self._fetch())

    def close(self) -> None:
        """End the iteration. Another thread may call it."""

        async def stop() -> None:
            self._reading.stop()

        with suppress(Closed):
            self._run(stop)

    def _fetch(self) -> m.Page | None:
        try:
            page: m.Page | None = self._run(self._reading.fetch)
        except Closed:
            if not self._reading.follows:
                raise
            return None
        return page
