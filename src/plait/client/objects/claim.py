"""One attempt to hold something, from the asking to the release. No cancellation can leave it held."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, Generic, TypeVar

from plait.client.objects.lease import Lease
from plait.client.objects.space import Space
from plait.errors import Error, Invalid, LockLost, OutcomeUnknown, Unavailable, WrongType
from plait.transport.channel import Closed
from plait.wire import objects as o

ANSWER_SECONDS = 2.0  # the least that the first answer is given, however short the timeout

Event = TypeVar("Event", asyncio.Event, threading.Event)
# Makes the op from a ticket, and whether it should wait in line.
Ask = Callable[[o.Ticket, bool], o.Acquire | o.Take]


def as_timeout(timeout: float | timedelta | None) -> float | None:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if not isinstance(timeout, int | float | None):
        raise WrongType(f"a timeout is a number of seconds or None, not {type(timeout).__name__}")
    if timeout is not None and not timeout >= 0:
        raise Invalid(f"a timeout cannot be {timeout}")
    return timeout


class Held(Generic[Event]):
    """A lock or permit in hand. Give it to a write as `fence=`, which is refused once it has passed on."""

    def __init__(self, namespace: str, lost: Event) -> None:
        self.namespace = namespace
        self.fence = 0  # higher than that of every earlier holder
        self._lost: Event = lost
        self._told = False
        self._claim: Claim | None = None

    @property
    def valid(self) -> bool:
        """Whether it is certainly held at this instant. Unlike `lost`, this is right just after a pause."""
        place = self._claim._place if self._claim else None
        return place is not None and place[0].is_certain()

    @property
    def lost(self) -> Event:
        """Set as soon as another may be the holder."""
        self._told = True
        return self._lost


class Claim:
    def __init__(self, space: Space, ask: Ask, what: str, on_loss: Callable[[], object]) -> None:
        self.space = space
        self._ask = ask
        self._what = what
        self._on_loss = on_loss
        self._place: tuple[Lease, o.Ticket] | None = None
        self._grant: o.Grant | None = None
        self._news = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._in_hand = False
        self.loss: str | None = None

    def granted(self, grant: o.Grant) -> None:
        self._grant = grant
        self._news.set()

    def lose(self, reason: str) -> None:
        self.loss, self._place = reason, None
        self._news.set()
        if self._in_hand:
            self._on_loss()

    async def get(self, timeout: float | None) -> o.Grant:
        """Raises TimeoutError if it is not granted in time."""
        try:
            if timeout is None:
                grant = await self._until_granted(True, None)
            else:
                deadline = self._loop.time() + timeout
                async with asyncio.timeout(max(timeout, ANSWER_SECONDS)) as limit:
                    grant = await self._until_granted(timeout != 0, partial(limit.reschedule, deadline))
        except BaseException as error:
            self.end("unused")
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"{self._what} was not to be had within {timeout} s") from None
            raise
        self._in_hand = True
        return grant

    def end(self, ending: o.Ending) -> None:
        """The release is on its way when this returns, whatever then becomes of the caller."""
        if place := self._leave():
            self._release_unawaited(*place, ending)

    def on_its_loop(self, callback: Callable[[], object]) -> None:
        """From another thread, in a way that no interrupt can cancel."""
        if self.space.is_ours:
            with suppress(RuntimeError):  # the client has closed
                self._loop.call_soon_threadsafe(callback)

    async def finish(self, ending: o.Ending) -> None:
        """Raises LockLost if it had passed on."""
        if self._place:
            self._place[0].is_valid()
        if place := self._leave():
            lease, ticket = place
            try:
                await self.space.write(o.Release(ticket, ending))
            except asyncio.CancelledError:  # nobody would see it fail, and a second release does no harm
                self._release_unawaited(lease, ticket, ending)
                raise
            except Error as error:
                lease.end(str(error))
                if not isinstance(error, LockLost):
                    raise
                self.loss = str(error)
                self._on_loss()
        if self.loss:
            raise LockLost(f"{self._what} was lost while it was held: {self.loss}")

    def _leave(self) -> tuple[Lease, o.Ticket] | None:
        place, self._place = self._place, None
        if place:
            lease, ticket = place
            lease.claims.pop(ticket.number, None)
            lease.waiting.discard(ticket.number)
        return place

    def _release_unawaited(self, lease: Lease, ticket: o.Ticket, ending: o.Ending) -> None:
        def give_up_lease(release: asyncio.Future[Any]) -> None:
            if error := release.exception():
                lease.end(str(error))

        with suppress(Closed):
            self.space.write(o.Release(ticket, ending)).add_done_callback(give_up_lease)

    async def _until_granted(self, wait: bool, in_line: Callable[[], object] | None) -> o.Grant:
        """If its lease ends while it waits, it joins the line again under a new one."""
        while True:
            lease = self.space.lease()
            ticket = lease.ticket(self)
            self._place, self._grant, self.loss = (lease, ticket), None, None
            self._news.clear()
            try:
                if not await self.space.write(self._ask(ticket, wait)):
                    raise TimeoutError
            except LockLost as error:
                lease.end(str(error))
            except OutcomeUnknown as error:  # whatever it got is given back
                raise Unavailable(f"{self._what} could not be asked for: {error}") from None
            if not self._news.is_set():
                lease.listen(ticket.number)
                if wait and in_line:
                    in_line()
                await self._news.wait()
            if lease.is_valid() and self._grant:
                return self._grant
