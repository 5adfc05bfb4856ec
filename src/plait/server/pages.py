"""Reads by Plait's own calls: where one begins, its wait for news, and its pages."""

import asyncio
from collections.abc import Awaitable, Callable

from plait.errors import NotNow
from plait.log.log import Log
from plait.log.ordered_reads import OrderedReader
from plait.log.watchers import DECISIONS, EVERYTHING
from plait.server.connection import Connection
from plait.wire import messages as m
from plait.wire.topics import check_topic_name

MAX_WAIT_MS = 60_000
CUT_OFF_CHECK_SECONDS = 2.0
UNDECIDED_WAIT_SECONDS = 1.0
COMMIT_WAIT_SECONDS = 0.05  # before an empty page leads a reader up to an open transaction
PAGE_ROOM_BYTES = 4 << 20  # a page, and its copy in the reply

Reader = Callable[[], OrderedReader]  # as the caller's grants are now; it may raise Denied
Send = Callable[[object], None]


class Pages:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._state = log.state

    async def seek(self, ordered: OrderedReader, request: m.Seek) -> m.Cursor:
        state = self._state
        for name in request.topics:
            check_topic_name(name)
            if not request.follow:  # a subscription may wait for its topic; a read of none is a mistake
                state.topic(name)
        end = None if request.follow else state.head.tail
        as_of = state.head.cut
        position = request.position or 0
        if request.time_ms is not None:
            position = await ordered.position_at_time(request.topics, request.time_ms)
        elif request.starts is not None:
            position = await ordered.position_at_offsets(request.starts, skip_removed=request.skip_removed)
        elif request.position is not None and not request.skip_removed:
            as_of = 0
        return m.Cursor(state.cluster_id, position, end, as_of, soft_end=end is not None)

    async def read(self, connection: Connection, reader: Reader, request: m.Read, reply: Send) -> None:
        await self._catch_up_with(request.cursor)
        deadline = asyncio.get_running_loop().time() + min(request.wait_ms, MAX_WAIT_MS) / 1000
        asked = (request.topics, request.cursor, request.starts)
        if not await self._wait_for_news(reader, request, deadline):
            reply(self._log.ordered.caught_up(request.cursor))
            return
        soon = min(asyncio.get_running_loop().time() + COMMIT_WAIT_SECONDS, deadline)
        if not (
            await self._send_page(connection, lambda: reader().page(*asked, patient=True), reply, soon)
            or await self._send_page(connection, lambda: reader().page(*asked), reply, deadline)
        ):
            reply(m.Page([], memoryview(b""), request.cursor))

    async def record_at(self, connection: Connection, reader: Reader, position: int, reply: Send) -> None:
        await self._log.order.fresh()
        deadline = asyncio.get_running_loop().time() + UNDECIDED_WAIT_SECONDS
        if not await self._send_page(connection, lambda: reader().record_at(position), reply, deadline):
            raise NotNow(f"position {position} is in an open transaction", "replicas")

    async def _catch_up_with(self, cursor: m.Cursor) -> None:
        """The reader may come from a server that was further on."""
        state = self._state
        if (
            cursor.log_id != state.cluster_id
            or cursor.as_of > state.head.cut
            or (cursor.end or 0) > state.head.tail
        ):
            await self._log.order.fresh()

    async def _send_page(
        self,
        connection: Connection,
        read: Callable[[], Awaitable[m.Page | None]],
        reply: Send,
        deadline: float,
    ) -> bool:
        """Returns False if an open transaction is still in the way at the deadline."""
        while True:
            decided = self._state.last_decision_cut, len(self._state.decided)
            async with connection.room_to_reply(PAGE_ROOM_BYTES):
                if page := await read():
                    reply(page)
                    return True
            if (seconds := deadline - asyncio.get_running_loop().time()) <= 0:
                return False
            if decided == (self._state.last_decision_cut, len(self._state.decided)):
                self._log.order.check_following()
                await self._log.watchers.wait((DECISIONS,), min(seconds, CUT_OFF_CHECK_SECONDS))

    async def _wait_for_news(self, reader: Reader, request: m.Read, deadline: float) -> bool:
        loop = asyncio.get_running_loop()
        while not reader().has_news(request.topics, request.cursor, request.starts):
            if (seconds := deadline - loop.time()) <= 0 or request.cursor.end is not None:
                return False
            self._log.order.check_following()
            await self._log.watchers.wait(
                request.topics or (EVERYTHING,), min(seconds, CUT_OFF_CHECK_SECONDS)
            )
            if self._state.transactions:
                await asyncio.sleep(0)  # a verdict in the same cut is applied meanwhile
        return True
