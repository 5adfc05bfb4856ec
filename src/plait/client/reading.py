"""A read or subscription. Its place is one immutable value, which moves on when its items are used up."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain
from operator import length_hint
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from plait.client.records import Batch, Record, next_batch
from plait.client.values import as_natural, as_place, as_topic
from plait.errors import Error, Unavailable
from plait.transport.channel import Channel, Closed
from plait.wire import messages as m

if TYPE_CHECKING:
    import polars as pl

LONG_POLL_MS = 20_000
UNDECIDED_WAIT_MS = 200  # at a time, for a read that an open transaction holds up
# After a small page that came this soon, a blocking subscriber waits as long for the next on its own thread.
LIVELY_MS, LIVELY_BYTES = 20, 64 << 10

logger = logging.getLogger("plait")

T = TypeVar("T")
Start = int | datetime | None
Run = Callable[[Callable[[], Coroutine[Any, Any, Any]]], Any]  # does work on the client's loop, and waits
Listen = Callable[[m.Read, float], m.Page | None]  # asks on this thread, for at most so many seconds
_NO_DATA = memoryview(b"")


def as_records(batch: Batch) -> Iterable[Record]:
    return batch


def as_batches(batch: Batch) -> Iterable[Batch]:
    return (batch,) if batch else ()


def as_frames(schema: Mapping[str, Any] | None, keep_misfits: bool) -> Callable[[Batch], Iterable[Any]]:
    Batch([]).to_polars(schema)  # a bad schema or a missing extra fails now, with records or without
    return lambda batch: [some.to_polars(schema, keep_misfits=keep_misfits) for some in as_batches(batch)]


def one_frame(
    frames: Iterable["pl.DataFrame"], schema: Mapping[str, Any] | None, keep_misfits: bool
) -> "pl.DataFrame":
    whole = Batch([]).to_polars(schema, keep_misfits=keep_misfits)
    for frame in frames:
        whole.vstack(frame, in_place=True)
    return whole


class Place(NamedTuple, Generic[T]):
    """`items` runs over a list, so threads or tasks can share it, and an interrupt loses nothing."""

    items: Iterator[T]
    rest: m.Page | None  # what is left of the page after them; None before the first
    ended: bool = False

    @property
    def needs_page(self) -> bool:
        return not (self.ended or (self.rest and self.rest.spans))


class Reading(Generic[T]):
    def __init__(
        self,
        channel: Callable[[], Channel],
        topics: Sequence[str],
        start: Start,
        *,
        follow: bool,
        skip_removed: bool,
        unpack: Callable[[Batch], Iterable[T]],
        end: int | None = None,
    ) -> None:
        position, time_ms = (None, None) if start is None else as_place("start", start)
        self._channel = channel
        self._seek = m.Seek(
            list(dict.fromkeys(map(as_topic, topics))), position, time_ms, follow, skip_removed
        )
        self._end = None if end is None else as_natural("end", end)
        self._unpack = unpack
        self._asked: dict[m.Cursor | None, tuple[Channel, asyncio.Task[m.Page | Error]]] = {}
        self._moving = threading.RLock()
        self.follows = follow
        self.place: Place[T] = Place(iter(()), None)

    def begin(self) -> None:
        """Fix the end of a read now. On the loop."""
        self._ask(None)

    async def fetch(self, place: Place[T]) -> m.Page | None:
        """The page after a place, or None if the reading has been closed. It is safe to cancel."""
        cursor = place.rest.next if place.rest else None
        while self.place is place:
            try:
                task = self._ask(cursor)
                if not task.done():  # a wait, however short, would lose to a timeout of 0
                    await asyncio.wait([task])
                outcome = Closed() if task.cancelled() else task.result()
            except Closed as closed:
                outcome = closed
            if self.place is not place:
                break
            if isinstance(outcome, m.Page):
                # A page that has not moved the cursor must be asked for anew.
                kept = () if outcome.next == cursor else (cursor, outcome.next)
                self._asked = {at: asked for at, asked in self._asked.items() if at in kept}
                if outcome.more and not _is_at_end(outcome.next):
                    self._ask(outcome.next)  # travels while the reader works on this one
                return outcome
            self._asked.pop(cursor, None)
            if self.follows and isinstance(outcome, Closed):
                break
            if not (self.follows and isinstance(outcome, Unavailable)):
                raise outcome
            logger.warning("a subscription is still waiting: %s", outcome)
        return None

    def brief_wait(self, place: Place[T]) -> m.Read | None:
        """A request for the page after a place, unless the loop has made one."""
        if place.rest is None or place.rest.more or place.rest.next in self._asked:
            return None
        return m.Read(self._seek.topics, place.rest.next, LIVELY_MS)

    def move_on(self, place: Place[T], page: m.Page | None) -> None:
        """From a place whose items are used up, unless someone else already has. On the reader's thread."""
        with self._moving:
            if self.place is place:
                items: Iterator[T] = iter(())
                if page and page.spans:
                    batch, page = next_batch(page)
                    items = self._deal(batch)
                ended = page is None or (not page.spans and _is_at_end(page.next))
                self.place = Place(items, page, ended)

    def stop(self) -> None:
        """On the loop."""
        with self._moving:
            unread, self.place = self.place.items, Place(iter(()), None, ended=True)
        list(unread)  # a loop that is running over them ends too
        self._forget_requests()

    def _deal(self, batch: Batch) -> Iterator[T]:
        return iter(list(self._unpack(batch)))

    def _forget_requests(self) -> None:
        asked, self._asked = self._asked, {}
        for _, task in asked.values():
            task.cancel()

    def _ask(self, cursor: m.Cursor | None) -> asyncio.Task[m.Page | Error]:
        channel = self._channel()
        asked = self._asked.get(cursor)
        if asked is None or asked[0] is not channel:  # a forked child has a channel of its own
            request = _request(channel, self._seek, self._end, cursor)
            asked = self._asked[cursor] = (channel, channel.spawn(request))
        return asked[1]


async def _request(
    channel: Channel, seek: m.Seek, end: int | None, cursor: m.Cursor | None
) -> m.Page | Error:
    try:
        if cursor is None:
            first = await channel.call(seek)
            if end is not None and first.end is not None:
                first = replace(first, end=min(end, first.end), soft_end=False)
            return m.Page([], _NO_DATA, first, more=True)
        wait_ms = LONG_POLL_MS if seek.follow else UNDECIDED_WAIT_MS
        request = m.Read(seek.topics, cursor, wait_ms, seek.starts)
        return await channel.call(request, waits=LONG_POLL_MS / 1000 if seek.follow else 0)
    except Error as error:
        return error


def _is_at_end(cursor: m.Cursor) -> bool:
    return cursor.end is not None and cursor.position >= cursor.end


class AsyncReader(AsyncIterator[T]):
    """Cancelling a wait for the next item loses nothing, so it can be used with a timeout."""

    def __init__(self, reading: Reading[T]) -> None:
        self._reading = reading
        reading.begin()

    async def __anext__(self) -> T:
        reading = self._reading
        while (item := next((place := reading.place).items, None)) is None:
            if place.ended:
                raise StopAsyncIteration
            reading.move_on(place, await reading.fetch(place) if place.needs_page else place.rest)
        return item

    async def aclose(self) -> None:
        self._reading.stop()


class Reader(Iterator[T]):
    """After an error or Ctrl-C it can be iterated again, and goes on where it was."""

    def __init__(self, reading: Reading[T], run: Run, listen: Listen | None = None) -> None:
        self._reading = reading
        self._run = run
        self._listen = listen
        self._lively = False
        if not reading.follows:  # a read ends at the tail as of the call
            self._move_on(reading.place)

    def __next__(self) -> T:
        return next(iter(self))

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self._runs())

    @property
    def behind(self) -> bool:
        """Whether the log had more for it when it last heard, or it has yet to hear."""
        place = self._reading.place
        unread = place.rest is None or bool(place.rest.spans) or place.rest.more
        return length_hint(place.items) > 0 or (unread and not place.ended)

    def poll(self, timeout: float) -> T | None:
        """The next item, or None if there is none within `timeout` seconds. Past the end, StopIteration."""
        deadline = time.monotonic() + timeout
        while (item := next((place := self._reading.place).items, None)) is None:
            if place.ended:
                raise StopIteration
            try:
                self._move_on(place, max(deadline - time.monotonic(), 0))
            except TimeoutError:
                break
        return item

    def close(self) -> None:
        """End the iteration. Another thread may call it."""

        async def stop() -> None:
            self._reading.stop()

        with suppress(Closed):
            self._run(stop)

    def _runs(self) -> Iterator[Iterator[T]]:
        while True:
            place = self._reading.place
            yield place.items
            if place.ended:
                return
            self._move_on(place)

    def _move_on(self, place: Place[T], timeout: float | None = None) -> None:
        reading, page = self._reading, place.rest

        async def fetch() -> m.Page | None:
            async with asyncio.timeout(timeout):
                return await reading.fetch(place)

        if place.needs_page and reading.place is place:
            began, seconds = time.monotonic(), math.inf if timeout is None else timeout
            brief = self._lively and 1000 * seconds >= 2 * LIVELY_MS and reading.brief_wait(place)
            self._lively = False
            try:
                if not (brief and self._listen):
                    page = self._run(fetch)
                elif (page := self._listen(brief, seconds)) is None:
                    return
            except Closed:
                if not reading.follows:
                    raise
                page = None
            if page and 0 < len(page.data) <= LIVELY_BYTES:
                self._lively = 1000 * (time.monotonic() - began) < LIVELY_MS
        reading.move_on(place, page)
