"""Takes records from any thread or task, and drives the producer on the client's event loop."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import TypeVar

from plait.client.completion import Completion
from plait.client.delivery import Group
from plait.client.inbox import Inbox
from plait.client.producer import Flight, Producer
from plait.client.route import Placement
from plait.client.servers import Servers
from plait.client.slices import Slice
from plait.errors import NotNow, Unavailable
from plait.runtime.seams import Runtime
from plait.transport.link import Link

MAX_FAILURES_KEPT = 10_000
# The timeout is counted in ticks without progress, so a pause of this process does not use it up.
TICKS_PER_TIMEOUT = 20
MAX_TICK_SECONDS = 0.25
_DRIVER = "driver"

T = TypeVar("T")


class Outbox:
    """Callers only add to the inbox, so no thread switch or Ctrl-C finds the producer half changed."""

    def __init__(
        self, runtime: Runtime, servers: Servers, placement: Placement | None, *, threaded: bool
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._call_soon = self.loop.call_soon_threadsafe if threaded else self.loop.call_soon
        self._servers = servers
        servers.on_unreachable = self._unreachable
        self._watched: dict[str, Link] = {}
        self._tick_seconds = min(servers.any.timeout / TICKS_PER_TIMEOUT, MAX_TICK_SECONDS)
        self.new_producer = partial(Producer, runtime, placement, self._note_failure)
        self.producer = self.new_producer()
        # A placement function may raise, and that must fail only its own record.
        self.inbox = Inbox(self.wake, gather=placement is None)
        self._baton: dict[str, object] = {}
        self._drained = asyncio.Event()
        self._closed = False
        self._woken = False
        self._flushes: deque[Completion] = deque()
        self._ticker: asyncio.TimerHandle | None = None
        self._failed: deque[tuple[Group, Sequence[int], Exception]] = deque()
        self._unlisted_failure: Exception | None = None

    # For callers, on any thread

    def flush(self) -> Completion:
        """Finishes once every send that was put so far has its outcome."""
        flushed = Completion()
        if self.inbox.slices or self._baton:  # in this order, since slices leave only for the baton's holder
            self._flushes.append(flushed)
            self.wake()
        else:
            flushed.finish()
        return flushed

    def raise_failures(self) -> None:
        """Raise the first error of a send that nobody has been told of."""
        failed = [
            (untold, error)
            for group, slots, error in _drain(self._failed)
            if (untold := _untold(group, slots))
        ]
        unlisted, self._unlisted_failure = self._unlisted_failure, None
        if error := failed[0][1] if failed else unlisted:
            if (records := sum(untold for untold, _ in failed)) > 1:
                error.add_note(f"{'At least ' if unlisted else ''}{records} sent records failed.")
            raise error.with_traceback(None)

    def wake(self) -> None:
        try:
            if not self._woken:
                self._woken = True
                self._call_soon(self._pump)
        except BaseException:
            self._woken = False
            if not self.loop.is_closed():  # or else the closing has dealt with everything
                raise

    def take_baton(self, driver: object) -> bool:
        """Only the baton's holder may touch the producer. Nobody holds it while the producer is idle."""
        return self._baton.setdefault(_DRIVER, driver) is driver

    def holds_baton(self, driver: object) -> bool:
        return self._baton.get(_DRIVER) is driver

    def pass_baton(self) -> None:
        """To the loop if there is work left, or else to nobody."""
        if self.producer.idle:
            self.producer.unsettled_bytes = 0  # an interrupted caller may have miscounted
            del self._baton[_DRIVER]
        else:
            self._baton[_DRIVER] = self
        closing = self.inbox.closed and not self._drained.is_set()
        if self._baton or self.inbox.slices or self._flushes or self.inbox.room or closing:
            self.wake()

    # On the loop

    async def drain(self) -> None:
        """Take no more records, and wait until all those taken have their outcome."""
        self.inbox.close()
        self.wake()
        await self._drained.wait()

    async def close(self) -> None:
        """Fail whatever is left, and keep the baton for good."""
        self._closed = True
        while not self.take_baton(self):
            await asyncio.sleep(self._tick_seconds / 10)
        self._pump()

    def _pump(self) -> None:
        self._woken = False
        if not self.take_baton(self):
            return  # its holder wakes the loop when done
        producer = self.producer
        flushes = list(_drain(self._flushes)) if self._flushes else ()  # first: they cover the inbox
        producer.submit(self.inbox.take(producer.unsettled_bytes))
        for flushed in flushes:
            sent = [
                (i.owner, list(i.slots))
                for i in producer.unsettled()
                if isinstance(i.owner, Group) and i.owner.sent
            ]
            _finish_after(sent, flushed)
        if self._closed:
            producer.tick(0, lambda _: Unavailable("the client was closed first"))
        while not self._closed and (flight := producer.next_flight(self._linked)):
            link = self._servers.channel(flight.server).link
            assert link
            link.send(flight.request, partial(self._land, flight, link))
        if self.inbox.closed and not (producer.unsettled() or self.inbox.slices):
            self._drained.set()
        if self._closed:
            return
        if producer.idle:
            self.pass_baton()
        elif self._ticker is None:
            self._ticker = self.loop.call_later(self._tick_seconds, self._tick)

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
        self.wake()  # not at once: the callers that this reply wakes may add to the next batch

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
            limit = round(self._servers.any.timeout / self._tick_seconds, 0)  # a float: it may be infinite
            if refusal := self._servers.any.denied:
                self.producer.tick(0, lambda _: refusal)
            else:
                self.producer.tick(limit, lambda server: self._servers.channel(server).unavailable())
            self._servers.stop_waiting(self._pump)  # it asks again for the servers that it still needs
            self._pump()

    def _note_failure(self, item: Slice, error: Exception) -> None:
        if isinstance(item.owner, Group) and item.owner.sent:
            if len(self._failed) == MAX_FAILURES_KEPT and _untold(*self._failed.popleft()[:2]):
                self._unlisted_failure = error
            self._failed.append((item.owner, item.slots, error))


def _untold(group: Group, slots: Sequence[int]) -> int:
    return len(set(slots) - group.told)


def _drain(queue: deque[T]) -> Iterator[T]:
    """What is in the queue now, while other threads may add to it."""
    return map(deque.popleft, repeat(queue, len(queue)))


def _finish_after(waited: list[tuple[Group, list[int]]], flushed: Completion) -> None:
    """Waits for the newest record first, since by then most of the others are done."""
    while waited:
        group, slots = waited[-1]
        while slots and not group.place:
            if not group.outcome(slot := slots.pop()):
                group.completion(slot).add_done_callback(lambda _: _finish_after(waited, flushed))
                return
        waited.pop()
    flushed.finish()
