"""A subscription that shares its topics with a consumer group, and keeps its place there.

An item counts as done once its reader has asked for the next. Only what is done is ever committed.
"""

import asyncio
import logging
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from operator import length_hint
from typing import Any, Self, cast

from msgspec.structs import replace

from plait.client.membership import Membership, Progress, must_rejoin
from plait.client.reading import AsyncReader, Place, Reader, Reading, Run, Start, T
from plait.client.records import Batch, Record
from plait.client.session import Session
from plait.errors import Conflict, Error, Invalid, OutcomeUnknown, Rejected, Unavailable, WrongType
from plait.transport.channel import Closed
from plait.wire import messages as m

BEAT_SECONDS = 0.5
PASS_GAPS_BEATS = 6
LEAVE_SECONDS = 5.0

logger = logging.getLogger("plait")


class _Dealt:
    """A batch whose items are being handed out."""

    def __init__(self, batch: Batch, items: list[Any], rest: Iterator[Any]) -> None:
        self._batch = batch
        self._items = items
        self._rest = rest
        self._count = len(items)  # those that were or may yet be handed out
        self._done = 0

    @property
    def in_hand(self) -> bool:
        return self._done < self._count - length_hint(self._rest)

    def withdraw(self) -> None:
        self._count -= len(list(self._rest))

    def settle(self, progress: Progress, *, last_too: bool) -> None:
        done = self._count - length_hint(self._rest) - (not last_too)
        if done == len(self._items) > self._done:
            progress.update(self._batch.next_offsets())
        elif done > self._done:
            records = cast(list[Record], self._items[self._done : done])
            progress.update({(record.topic, record.partition): record.offset + 1 for record in records})
        self._done = max(self._done, done)


class GroupReading(Reading[T]):
    """A task keeps it in the group from the first wait for an item. Between assignments its place is idle."""

    def __init__(
        self,
        session: Callable[[], Session],
        group: str,
        topics: Sequence[str],
        start: Start,
        *,
        skip_removed: bool,
        unpack: Callable[[Batch], Iterable[T]],
    ) -> None:
        super().__init__(
            lambda: session().servers.any,
            topics,
            start,
            follow=True,
            skip_removed=skip_removed,
            unpack=unpack,
        )
        if not isinstance(group, str):
            raise WrongType(f"a group's name is a str, not {type(group).__name__}")
        if not (group and topics):
            raise Invalid("a group needs a name, and at least one topic to read")
        self._session = session
        self._group = group
        self._start = self._seek
        self._joined: tuple[Session, Membership, asyncio.Task[None]] | None = None
        self._dealt: _Dealt | None = None
        self._progress: Progress = {}  # done, and not yet committed
        self._committing = asyncio.Lock()
        self._news = asyncio.Event()  # of the place, or of the reader
        self._failure: Error | None = None
        self._closing: asyncio.Task[None] | None = None

    def begin(self) -> None:
        pass

    async def fetch(self, place: Place[T]) -> m.Page | None:
        if self.place is place and not self._joined:
            session = self._session()
            membership = Membership(session, self._group, self._start.topics)
            self._joined = session, membership, session.servers.any.spawn(self._take_part(membership))
            session.farewells[self.leave] = None
        elif self._joined and not place.ended and self._joined[0] is not self._session():
            raise Invalid("a group's subscription belongs to the process that began it; subscribe again")
        self._settle(place)
        self._tell()
        while self.place is place and place.rest is None:
            if self._failure:
                raise self._failure.with_traceback(None)
            await self._news.wait()
        return await super().fetch(place)

    def move_on(self, place: Place[T], page: m.Page | None) -> None:
        with self._moving:
            self._settle(place)
            super().move_on(place, page)

    async def commit(self) -> None:
        self._settle(self.place)
        try:
            await self._commit()
        except Rejected as error:
            raise Conflict(f"the partitions have passed to another member: {error}") from None

    async def leave(self, *, last_is_done: bool = False) -> None:
        if self._closing is None:
            self._withdraw(Place(iter(()), None, ended=True))
            if last_is_done:
                self._settle(self.place)
            self._closing = asyncio.create_task(self._leave())
        await asyncio.shield(self._closing)

    def abandon(self) -> None:
        """Leave soon. Safe anywhere, even in the garbage collector."""
        if self._joined and not self._closing:
            with suppress(RuntimeError):  # the loop has closed
                self._joined[2].get_loop().call_soon_threadsafe(self._joined[0].servers.any.start, self.leave)

    def _deal(self, batch: Batch) -> Iterator[T]:
        items = list(self._unpack(batch))
        self._dealt = _Dealt(batch, items, rest := iter(items))
        return rest

    def _settle(self, place: Place[T], *, last_too: bool = True) -> None:
        with self._moving:
            if self._dealt and self.place is place:
                self._dealt.settle(self._progress, last_too=last_too)

    def _withdraw(self, place: Place[T]) -> None:
        with self._moving:
            if self._dealt:
                self._dealt.withdraw()
            if not self.place.ended:
                self.place = place
        self._forget_requests()
        self._tell()

    def _tell(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _commit(self) -> None:
        async with self._committing:
            with self._moving:
                self._settle(self.place, last_too=False)
                progress = dict(self._progress)
            if self._joined:
                await self._joined[1].commit(progress)
            with self._moving:
                self._progress = dict(self._progress.items() - progress.items())

    async def _take_part(self, membership: Membership) -> None:
        try:
            while True:
                try:
                    await self._serve_generation(membership)
                except Rejected as error:
                    if not must_rejoin(error):
                        raise
                except (Unavailable, OutcomeUnknown) as error:
                    logger.warning("group %s is still waiting: %s", self._group, error)
                await self._give_back(membership)
        except Error as error:
            self._failure = error
            self._withdraw(Place(iter(()), None))
            with suppress(Error):
                await membership.leave()

    async def _serve_generation(self, membership: Membership) -> None:
        assignment = await membership.join()
        while (starts := await _beating(membership, membership.starts(assignment, self._start))) is None:
            await membership.beat()
            await asyncio.sleep(BEAT_SECONDS / 5)
        if starts:
            seek = replace(self._start, topics=list(assignment), position=None, time_ms=None, starts=starts)
            cursor = await _beating(membership, self._channel().call(seek))
            self._seek = seek
            self._withdraw(Place(iter(()), m.Page([], memoryview(b""), cursor)))
        passed = None
        for beats in count(1):
            await asyncio.sleep(BEAT_SECONDS)
            await membership.beat()
            position = self._done_below()
            await self._commit()
            if not beats % PASS_GAPS_BEATS and position is not None and position != passed:
                async with self._committing:
                    await _beating(membership, membership.pass_gaps(passed := position))

    def _done_below(self) -> int | None:
        """The position of the next page, if the reader has done with all before it."""
        with self._moving:
            rest, dealt = self.place.rest, self._dealt
            busy = length_hint(self.place.items) or (dealt and dealt.in_hand)
            return rest.next.position if rest and not (rest.spans or busy) else None

    async def _give_back(self, membership: Membership) -> None:
        """Let the reader finish the item that it has, so that the next owner need not repeat it."""
        self._withdraw(Place(iter(()), None))
        while self._dealt and self._dealt.in_hand:
            with suppress(TimeoutError):
                async with asyncio.timeout(BEAT_SECONDS):
                    await self._news.wait()
                    continue
            with suppress(Rejected, Unavailable):
                await membership.beat()
        with suppress(Rejected, Unavailable, OutcomeUnknown):  # then some records are read twice
            await self._commit()
        self._dealt, self._progress = None, {}

    async def _leave(self) -> None:
        if self._joined:
            session, membership, task = self._joined
            task.cancel()
            try:
                async with asyncio.timeout(LEAVE_SECONDS):
                    with suppress(Rejected):
                        await self._commit()
                    await membership.leave()
            except (Error, TimeoutError) as error:
                logger.warning("group %s may repeat some records: %s", self._group, str(error) or "no answer")
            finally:
                session.farewells.pop(self.leave, None)


async def _beating(membership: Membership, search: Coroutine[Any, Any, T]) -> T:
    """A search of many partitions, or of the bucket, may outlast the member's session."""
    task = asyncio.create_task(search)
    try:
        while not (await asyncio.wait([task], timeout=BEAT_SECONDS))[0]:
            await membership.beat()
        return task.result()
    finally:
        task.cancel()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())


class GroupReader(Reader[T]):
    """Each record is read at least once, by some member. It is for one thread.

    Leaving its `with` block without an exception counts the last item as done too.
    """

    _reading: GroupReading[T]

    def __init__(self, reading: GroupReading[T], run: Run) -> None:
        super().__init__(reading, run)
        weakref.finalize(self, reading.abandon).atexit = False

    def commit(self) -> None:
        """Count all that was handed out as done, and return once the group has that."""
        self._run(self._reading.commit)

    def close(self) -> None:
        """Commit what is done, and leave. Another thread may call it, so the last item does not count."""
        self._leave(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._leave(kind is None)

    def _leave(self, last_is_done: bool) -> None:
        with suppress(Closed):
            self._run(lambda: self._reading.leave(last_is_done=last_is_done))


class AsyncGroupReader(AsyncReader[T]):
    """`GroupReader` for `async with` and one task."""

    _reading: GroupReading[T]

    def __init__(self, reading: GroupReading[T]) -> None:
        super().__init__(reading)
        weakref.finalize(self, reading.abandon).atexit = False

    async def commit(self) -> None:
        await self._reading.commit()

    async def aclose(self) -> None:
        await self._reading.leave()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._reading.leave(last_is_done=kind is None)
