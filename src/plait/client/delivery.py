"""What `append` and `send` give back. Records put one by one share a group, which holds their outcomes."""

import asyncio
import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from plait.client.completion import Completion
from plait.client.slices import Slice
from plait.errors import OutcomeUnknown
from plait.wire.messages import Stored

# The position of the record in slot 0, were they all together; and what their positions know.
_Place = tuple[int, dict[str, int]]
_Piece = tuple[int, dict[str, int], Sequence[int]]  # the same for some of the slots, which ascend


class Position(int):
    """A record's place in the total order. It is an int, and also knows where the record is kept."""

    partition: int
    shard: int
    _to_offset: int

    @property
    def offset(self) -> int:
        return self + self._to_offset


class Home(NamedTuple):
    """Where a client's event loop runs."""

    process: int
    thread: int


class Group:
    """With `sent`, nobody need be waiting, so `flush` reports a failure unless it has been `told`."""

    __slots__ = ("_outcomes", "home", "place", "sent", "told", "waiters")
    stopped_by = None

    def __init__(self, home: Home, sent: bool) -> None:
        self.home = home
        self.sent = sent
        self.place: _Place | None = None  # once all were stored in one piece, which is the usual case
        self._outcomes: dict[int, _Piece | Exception] = {}  # or else, by slot
        self.waiters: dict[int, Completion | asyncio.Future[None]] = {}
        self.told: set[int] = set()

    def outcome(self, slot: int) -> _Place | Exception | None:
        if not isinstance(found := self._outcomes.get(slot), tuple):
            return self.place or found
        first, known, slots = found
        return first + bisect_left(slots, slot) - slot, known

    def completion(self, slot: int) -> Completion:
        """From any thread."""
        waiter = self.waiters.setdefault(slot, Completion())
        assert isinstance(waiter, Completion)
        if self.outcome(slot):
            self.waiters.pop(slot, None)
            waiter.finish()
        return waiter

    def split(self, whole: Slice, pieces: Iterable[Slice]) -> None:
        pass

    def succeed(self, piece: Slice, partition: int, stored: Stored, number: int) -> None:
        first = stored.position + number
        known = {"partition": partition, "shard": stored.shard, "_to_offset": stored.offset - stored.position}
        if isinstance(piece.slots, range):
            self.place = (first, known)
        else:
            self._outcomes.update(dict.fromkeys(piece.slots, (first, known, piece.slots)))
        self._wake(piece)

    def fail(self, piece: Slice, error: Exception) -> None:
        self._outcomes.update(dict.fromkeys(piece.slots, error))
        self._wake(piece)

    def _wake(self, piece: Slice) -> None:
        if waiters := self.waiters:
            for slot in list(waiters) if isinstance(piece.slots, range) else piece.slots:
                waiter = waiters.pop(slot, None)
                if isinstance(waiter, Completion):
                    waiter.finish()
                elif waiter and not waiter.done():
                    waiter.set_result(None)


class Delivery(Struct, eq=False, gc=False):
    """What `send` returns: the future position of one record. With asyncio, await it."""

    _group: Group
    _slot: int

    def done(self) -> bool:
        return self._group.outcome(self._slot) is not None

    def result(self, timeout: float | None = None) -> Position:
        """Wait until the record is durable and ordered, and return its position or raise why not."""
        place = self._group.place
        if place is None:
            outcome = self._wait(timeout)
            if isinstance(outcome, Exception):
                raise outcome.with_traceback(None)
            place = outcome
        position = Position(place[0] + self._slot)
        position.__dict__ = place[1]
        return position

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Wait like `result`, and return the error if there was one."""
        outcome = self._wait(timeout)
        return outcome if isinstance(outcome, Exception) else None

    def add_done_callback(self, callback: Callable[["Delivery"], object]) -> None:
        """Call `callback(self)` once it is done: now, or on the client's thread, where it must not block."""
        self._group.completion(self._slot).add_done_callback(lambda _: callback(self))

    def _settled(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """Quicker than awaiting the delivery, but for just one task, on the client's loop."""
        future = self._group.waiters[self._slot] = asyncio.Future(loop=loop)  # finding it costs a system call
        return future

    def __await__(self) -> Generator[Any, None, Position]:
        if not self.done():
            yield from self._group.completion(self._slot).wait().__await__()
        return self.result()

    def _wait(self, timeout: float | None) -> _Place | Exception:
        group = self._group
        while (outcome := group.outcome(self._slot)) is None:
            if os.getpid() != group.home.process:
                raise OutcomeUnknown("the record was sent before a fork, so only the parent can know")
            if threading.get_ident() == group.home.thread:
                raise RuntimeError("this would block the client's own event loop for ever")
            group.completion(self._slot).block(timeout)
        if isinstance(outcome, Exception):
            group.told.add(self._slot)
        return outcome
