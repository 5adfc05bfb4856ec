"""One client's connection: framing, the order of calls, and back-pressure in both directions."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol, cast

from plait.errors import Error, NotNow, TooLarge
from plait.log.append import Outcome
from plait.log.log import Log
from plait.runtime.seams import Buffer
from plait.server.access.permit import Permit
from plait.server.allowance import Allowance
from plait.server.meter import Meter
from plait.wire.address import Address
from plait.wire.counts import Counts
from plait.wire.frames import FrameSplitter
from plait.wire.messages import OutgoingBatch

# Past this many bytes of requests in memory, connections take turns to finish their frames.
INBOUND_BYTES = 48 << 20
INBOUND_TURN_BYTES = 16 << 20
OUTBOUND_BYTES = 48 << 20
# A connection that holds shared memory while others wait for it is closed if it moves less than this.
STALL_BYTES = 16 << 10
STALL_SECONDS = 0.5
MAX_CALL_FRAME_BYTES = 1 << 20  # any request but an append
MAX_OPEN_CALL_BYTES = 16 << 20  # of one connection, with the overhead below
# Past this many in all, a connection may have only a few. Each call that waits takes about 6 KB.
MAX_OPEN_CALLS = 12_000
FEW_CALLS = 4
# A connection's requests wait while this many of its calls are just beginning, or are ready to reply.
MAX_BUSY_CALLS = 8
CALL_OVERHEAD_BYTES = 4096
BATCH_OVERHEAD_BYTES = 512
# One connection's requests are served for this long, or until one ends later, before the others get a turn.
TURN_SECONDS = 0.02
MAX_STRANGER_BYTES = 32 << 10  # in both directions, before a login

logger, stranger_logger = logging.getLogger("plait"), logging.getLogger("plait.strangers")

Handler = Callable[["Connection", memoryview], None]


class Doorman(Protocol):
    def arrive(self, connection: "Connection") -> None:
        """Sets its `permit`, `is_member` and `is_stranger`."""

    def leave(self, connection: "Connection") -> None: ...


@dataclass(slots=True)
class _Slot:
    reply: Callable[[list[Outcome]], None]
    cost: int
    began: float
    outcomes: list[Outcome] | None = None


class Connections:
    """What all of a server's connections share. An Error raised by `handle` closes that connection."""

    def __init__(self, log: Log, doorman: Doorman, handle: Handler, limit: int) -> None:
        self.log = log
        self.doorman = doorman
        self.handle = handle
        self.limit = limit
        self.open: dict[Connection, None] = {}
        self.meter = Meter()
        self.calls = 0
        self.numbers = count(1)
        self.inbound_bytes = 0
        self.inbound_turns: Allowance[Connection] = Allowance(INBOUND_TURN_BYTES)
        self.outbound: Allowance[Connection] = Allowance(OUTBOUND_BYTES)
        self.stopping = False

    def accept(self) -> "Connection":
        return Connection(self)

    async def close_stalled(self) -> None:
        before: dict[Connection, int] = {}
        while True:
            await asyncio.sleep(STALL_SECONDS)
            unread = [
                connection for connection in self.outbound.in_the_way() if not connection.writable.is_set()
            ]
            now = {
                connection: connection.moved_bytes()
                for connection in self.inbound_turns.in_the_way() + unread
            }
            for connection, moved in now.items():
                if connection in before and moved - before[connection] < STALL_BYTES:
                    connection.abort("it has stalled within a request or reply, and others need the memory")
            before = now


class Connection(asyncio.Protocol):
    permit: Callable[[], Permit]  # as of now. It raises Denied unless a user who still exists has logged in.
    is_member: bool  # of the cluster
    is_stranger: bool  # it has yet to log in

    def __init__(self, shared: Connections) -> None:
        self._shared = shared
        self.meter = shared.meter
        self.number = next(shared.numbers)  # higher for a newer one
        self._loop = asyncio.get_running_loop()
        self._splitter = FrameSplitter()
        self._frames: deque[memoryview] = deque()
        self._closed = False
        self._dismissed = False
        self._reading = True
        self._bytes = 0  # received, and given to the transport
        self._last_reply_bytes = 0
        self._partial_bytes = 0
        self._appends: deque[_Slot] = deque()  # not yet answered
        self._appends_done: asyncio.Future[None] | None = None
        self._calls: dict[asyncio.Task[None], int] = {}  # with their cost in bytes
        self._call_bytes = 0
        self._busy_calls = 0
        self._exclusive = False
        self._reply_lock = asyncio.Lock()
        self.writable = asyncio.Event()
        self.writable.set()

    @property
    def local_address(self) -> Address:
        return Address(*self._transport.get_extra_info("sockname")[:2])

    @property
    def peer_host(self) -> str:
        peer = self._transport.get_extra_info("peername")
        return str(peer[0]) if isinstance(peer, tuple) else "localhost"

    @property
    def is_encrypted(self) -> bool:
        return self._transport.get_extra_info("ssl_object") is not None

    @property
    def certificate(self) -> object:
        return self._transport.get_extra_info("peercert")

    def next_number(self) -> int:
        return next(self._shared.numbers)

    def moved_bytes(self) -> int:
        return self._bytes - self._transport.get_write_buffer_size()

    # For the fronts

    def server_counts(self) -> Counts:
        shared = self._shared
        return shared.meter.reading(connections=len(shared.open), ready=not shared.log.obstacle())

    def send(self, pieces: Sequence[Buffer]) -> None:
        if not self._closed and not self._transport.is_closing():
            self._last_reply_bytes = sum(map(len, pieces))
            self._bytes += self._last_reply_bytes
            self.meter.counts.sent_bytes += self._last_reply_bytes
            self._transport.writelines(pieces)

    def append(
        self, frame: memoryview, batches: Sequence[OutgoingBatch], reply: Callable[[list[Outcome]], None]
    ) -> None:
        """Append the batches of a request. A connection's appends overlap, and are answered in order."""
        cost = len(frame) + CALL_OVERHEAD_BYTES + BATCH_OVERHEAD_BYTES * len(batches)

        slot, check = _Slot(reply, cost, self.meter.now()), self.permit().topic_check
        self._appends.append(slot)
        self._shared.inbound_bytes += cost
        self._shared.log.append(batches, partial(self._answer, slot), check)

    def call(self, frame: memoryview, run: Callable[[], Awaitable[None]], *, exclusive: bool) -> None:
        """Serve any other request. An `exclusive` one waits for earlier appends, and holds back the rest."""
        cost = len(frame) + CALL_OVERHEAD_BYTES
        if len(frame) > MAX_CALL_FRAME_BYTES:
            raise TooLarge(f"the request has {len(frame)} bytes; the limit is {MAX_CALL_FRAME_BYTES}")
        crowded = self._shared.calls >= MAX_OPEN_CALLS and len(self._calls) >= FEW_CALLS
        if crowded or self._call_bytes + cost > MAX_OPEN_CALL_BYTES:
            raise NotNow(f"this connection already has {len(self._calls)} calls open")
        self._exclusive = exclusive
        task = self._loop.create_task(self._run(run, exclusive))
        self._calls[task] = cost
        self._call_bytes += cost
        self._shared.calls += 1
        self._busy_calls += 1
        task.add_done_callback(self._call_ended)

    @asynccontextmanager
    async def room_to_reply(self, size: int) -> AsyncIterator[None]:
        """Wait until the client has read earlier replies, and memory is free for one of about this size."""
        outbound = self._shared.outbound
        self._busy_calls += 1
        try:
            async with self._reply_lock:
                try:
                    await self._until_writable()
                    granted = asyncio.Event()
                    if not outbound.request(self, size, granted.set):
                        await granted.wait()
                    yield
                finally:
                    if self.writable.is_set():
                        outbound.release(self)
        finally:
            self._less_busy()

    def close(self) -> None:
        """Send what has been written, then close."""
        self._closed = True
        self._transport.close()

    def close_after_reply(self, reason: str) -> None:
        """Serve nothing more, and close once the caller has sent the reply that it is making."""
        self._log_closing(reason)
        self._dismissed = True
        self._loop.call_soon(self.close)

    def abort(self, reason: str) -> None:
        self._log_closing(reason)
        self._closed = True
        self._transport.abort()

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._shared.open[self] = None
        self._shared.doorman.arrive(self)
        if len(self._shared.open) > self._shared.limit and not (self.is_member and self.is_encrypted):
            self.abort(f"there are already {self._shared.limit} connections")

    def data_received(self, data: bytes) -> None:
        self._bytes += len(data)
        self.meter.counts.received_bytes += len(data)
        if self.is_stranger and self._bytes > MAX_STRANGER_BYTES:
            self.abort(f"it has used more than {MAX_STRANGER_BYTES} bytes without logging in")
            return
        try:
            frames = self._splitter.feed(data)
        except TooLarge as error:
            self.abort(f"{error} (is it speaking TLS or HTTP?)")
            return
        self._shared.inbound_bytes += self._splitter.held_bytes - self._partial_bytes
        self._partial_bytes = self._splitter.held_bytes
        if frames:
            self._frames += frames
            if self._shared.inbound_turns.holds(self):
                self._shared.inbound_turns.release(self)
        self._serve()

    def pause_writing(self) -> None:
        self.writable.clear()
        # The transport keeps a whole reply until its last byte has gone.
        self._shared.outbound.charge(
            self, max(self._transport.get_write_buffer_size(), self._last_reply_bytes)
        )

    def resume_writing(self) -> None:
        self.writable.set()
        if not self._reply_lock.locked() or self._shared.outbound.waits(self):
            self._shared.outbound.refund(self)
        self._loop.call_soon(self._serve)

    def connection_lost(self, error: Exception | None) -> None:
        shared = self._shared
        self._closed = True
        self._frames.clear()
        self._splitter = FrameSplitter()
        del shared.open[self]
        shared.doorman.leave(self)
        shared.inbound_bytes -= self._partial_bytes
        shared.inbound_turns.release(self)
        shared.outbound.release(self)
        for task in self._calls:
            task.cancel()

    # Inside

    def _serve(self) -> None:
        """Hand over the frames that may go now, and read on only if there is room for more."""
        shared, frames = self._shared, self._frames
        turn_ends = self._loop.time() + TURN_SECONDS if len(frames) > 1 else None
        while frames and not (self._closed or self._exclusive or shared.stopping) and self.writable.is_set():
            if self._dismissed:
                return
            if self._busy_calls >= MAX_BUSY_CALLS or (self._appends and shared.inbound_bytes > INBOUND_BYTES):
                break
            try:
                shared.handle(self, frames.popleft())
            except Error as error:
                self.abort(str(error))
            except Exception:
                self._fail()
            if turn_ends and self._loop.time() > turn_ends:
                self._loop.call_soon(self._serve)
                break
        if self._closed or self._transport.is_closing():
            return
        reading = not frames and (shared.inbound_bytes <= INBOUND_BYTES or self._may_read_when_full())
        if reading != self._reading:
            self._reading = reading
            (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def _answer(self, slot: _Slot, outcomes: list[Outcome]) -> None:
        slot.outcomes = outcomes
        appends, began = self._appends, slot.began
        while appends and (first := appends[0].outcomes) is not None:
            slot = appends.popleft()
            self._shared.inbound_bytes -= slot.cost
            try:
                slot.reply(first)
            except Exception:  # this runs inside the commit, which one client must not be able to stop
                self._fail()
        self.meter.appended(began, outcomes)
        if not appends and self._appends_done and not self._appends_done.done():
            self._appends_done.set_result(None)
        if not self._reading:
            self._loop.call_soon(self._serve)

    def _may_read_when_full(self) -> bool:
        if self._appends:
            return False  # until they are answered
        size = self._splitter.partial_frame_bytes
        return not size or self._shared.inbound_turns.request(self, size, self._serve)

    async def _until_writable(self) -> None:
        while not self.writable.is_set():
            await self.writable.wait()

    async def _run(self, run: Callable[[], Awaitable[None]], exclusive: bool) -> None:
        self._less_busy()
        try:
            if exclusive and self._appends:
                self._appends_done = self._loop.create_future()
                await self._appends_done
            await self._until_writable()
            await run()
        except Error as error:
            self.abort(str(error))
        except Exception:
            self._fail()

    def _less_busy(self) -> None:
        self._busy_calls -= 1
        if self._frames and self._busy_calls == MAX_BUSY_CALLS - 1:
            self._loop.call_soon(self._serve)

    def _call_ended(self, task: asyncio.Task[None]) -> None:
        self._shared.calls -= 1
        self._call_bytes -= self._calls.pop(task)
        if self._exclusive and not self._calls:
            self._exclusive = False
            self._serve()

    def _log_closing(self, reason: str) -> None:
        if not (self._closed or self._dismissed):
            warn = (stranger_logger if self.is_stranger else logger).warning
            warn("closing the connection from %s: %s", self._peer(), reason)

    def _fail(self) -> None:
        logger.exception("a request from %s met a bug in Plait", self._peer())
        self.abort("see the error above")

    def _peer(self) -> str:
        peer = self._transport.get_extra_info("peername")
        return str(Address(*peer[:2])) if isinstance(peer, tuple) else "a local client"
