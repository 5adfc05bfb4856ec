"""Takes records from any thread or task, and drives the producer on the client's event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import TypeVar

from plait.client.completion import Completion
from plait.client.delivery import Delivery
from plait.client.lane import Item
from plait.client.producer import Flight, Producer
from plait.client.route import Placement
from plait.client.servers import Servers
from plait.errors import NotNow, Unavailable
from plait.runtime.seams import Runtime
from plait.transport.channel import Closed
from plait.transport.link import Link

MAX_BUFFERED_BYTES = 8 << 20
MAX_FAILURES_KEPT = 10_000
# The timeout is counted in ticks without progress, so a pause of this process does not use it up.
TICKS_PER_TIMEOUT = 20
MAX_TICK_SECONDS = 0.25
_DRIVER = "driver"

T = TypeVar("T")


class Outbox:
    """Callers only add to a queue, so no thread switch or Ctrl-C can catch the producer half changed."""

    def __init__(
        self, runtime: Runtime, servers: Servers, placement: Placement | None, *, threaded: bool
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._call_soon = self._loop.call_soon_threadsafe if threaded else self._loop.call_soon
        self._servers = servers
        servers.on_unreachable = self._unreachable
        self._watched: dict[str, Link] = {}
        self._tick_seconds = min(servers.any.timeout / TICKS_PER_TIMEOUT, MAX_TICK_SECONDS)
        self.loop_thread = threading.get_ident()
        self.new_producer = partial(Producer, runtime, placement, self._note_failure)
        self.producer = self.new_producer()
        self.inbox: deque[Item] = deque()
        self._baton: dict[str, object] = {}
        self._woken = False
        self._flushes: deque[Completion] = deque()
        self._room: deque[Completion] = deque()
        self._put_bytes = 0  # only ever compared with the limit, so a lost update does no harm
        self._ticker: asyncio.TimerHandle | None = None
        self._failed: deque[tuple[Delivery, Exception]] = deque()
        self._unlisted_failure: Exception | None = None
        self.closed = False

    # For callers, on any thread

    def put(self, item: Item) -> Completion | None:
        """Queue the item. If the buffer is then full, returns what to wait for before the next."""
        if self.closed:
            raise Closed
        self.inbox.append(item)
        self._put_bytes += item.size
        room = None
        if self._put_bytes - self.producer.settled_bytes > MAX_BUFFERED_BYTES:
            room = Completion()
            self._room.append(room)
        if not self._woken:
            self.wake()
        return room

    def flush(self) -> Completion:
        """Finishes once every send that was put so far has its outcome."""
        flushed = Completion()
        self._flushes.append(flushed)
        self.wake()
        return flushed

    def raise_failures(self) -> None:
        """Raise the first error of a send that nobody has been told of."""
        errors = [error for delivery, error in _drain(self._failed) if delivery.unreported]
        unlisted, self._unlisted_failure = self._unlisted_failure, None
        if error := next(iter(errors), unlisted):
            if len(errors) > 1:
                error.add_note(f"{'At least ' if unlisted else ''}{len(errors)} sent records failed.")
            raise error.with_traceback(None)

    def wake(self) -> None:
        try:
            self._woken = True
            self._call_soon(self._pump)
        except BaseException:
            self._woken = False
            raise

    def take_baton(self, driver: object) -> bool:
        """Only the baton's holder may touch the producer. Nobody holds it while the producer is idle."""
        return self._baton.setdefault(_DRIVER, driver) is driver

    def holds_baton(self, driver: object) -> bool:
        return self._baton.get(_DRIVER) is driver

    def pass_baton(self) -> None:
        """To the loop if there is work left, or else to nobody."""
        if self.producer.idle:
            self._put_bytes = self.producer.settled_bytes + sum(item.size for item in self.inbox.copy())
            del self._baton[_DRIVER]
        else:
            self._baton[_DRIVER] = self
        if self._baton or self.inbox or self._flushes or self._room:
            self.wake()

    # On the loop

    def close(self) -> None:
        """Fail whatever is left."""
        self.closed = True
        self._pump()

    def _pump(self) -> None:
        self._woken = False
        if not self.take_baton(self):
            return  # its holder wakes the loop when done
        producer = self.producer
        flushes = list(_drain(self._flushes)) if self._flushes else ()  # first: they cover the inbox
        producer.submit(_drain(self.inbox))
        for flushed in flushes:
            _finish_after(producer.unsettled(), flushed)
        if self.closed:
            producer.tick(0, lambda _: Unavailable("the client was closed first"))
        while not self.closed and (flight := producer.next_flight(self._linked)):
            link = self._servers.channel(flight.server).link
            assert link
            link.send(flight.request, partial(self._land, flight, link))
        if self._room and (producer.idle or self._put_bytes - producer.settled_bytes <= MAX_BUFFERED_BYTES):
            for room in _drain(self._room):
                room.finish()
        if producer.idle:
            self.pass_baton()
        elif self._ticker is None and not self.closed:
            self._ticker = self._loop.call_later(self._tick_seconds, self._tick)

    def _linked(self, server: str) -> bool:
        channel = self._servers.channel(server)
        link = channel.link
        if link is None:
            channel.when_linked(self._pump)
        elif self._watched.get(server) is not link:
            self._watched[server] = link
            link.on_lost[partial(self._disconnected, server)] = None
        return link is not None

    def _land(self, flight: Flight, link: Link, reply: object) -> None:
        flight.land(reply)
        if isinstance(reply, NotNow):
            self._servers.any.turn_away(link, str(reply))
        if not self._woken:  # not at once: the callers that this reply wakes may add to the next batch
            self.wake()

    def _disconnected(self, server: str) -> None:
        if self.holds_baton(self):
            self.producer.disconnected(server)
            self.wake()

    def _unreachable(self, server: str) -> None:
        if self.holds_baton(self):
            self.producer.unreachable(server)
            self.wake()

    def _tick(self) -> None:
        self._ticker = None
        if self.holds_baton(self):
            limit = round(self._servers.any.timeout / self._tick_seconds)
            self.producer.tick(limit, lambda server: self._servers.channel(server).unavailable())
            self._servers.stop_waiting(self._pump)  # it asks again for the servers that it still needs
            self._pump()

    def _note_failure(self, item: Item, error: Exception) -> None:
        if isinstance(item, Delivery) and item.unreported:
            if len(self._failed) == MAX_FAILURES_KEPT and self._failed.popleft()[0].unreported:
                self._unlisted_failure = error
            self._failed.append((item, error))


def _drain(queue: deque[T]) -> Iterator[T]:
    """What is in the queue now, while other threads may add to it."""
    return map(deque.popleft, repeat(queue, len(queue)))


def _finish_after(deliveries: list[Delivery], flushed: Completion) -> None:
    """Waits for the newest first, since by then most of the others are done."""
    while deliveries and deliveries[-1].done():
        deliveries.pop()
    if deliveries:
        deliveries[-1].add_done_callback(lambda _: _finish_after(deliveries, flushed))
    else:
        flushed.finish()
