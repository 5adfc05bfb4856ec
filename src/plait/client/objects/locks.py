"""Locks, semaphores, elections and latches. Cut off from the majority, their calls fail and holders lose."""

import asyncio
import logging
import threading
import warnings
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from plait.client.objects.claim import Claim, Event, Held, as_timeout
from plait.client.objects.faces import Face, blocking
from plait.client.objects.handle import Handle, Spaces, as_count
from plait.client.objects.lease import this_process
from plait.client.objects.values import Codec
from plait.client.reading import Run
from plait.errors import Invalid, LockLost, OutcomeUnknown, Unavailable, WrongType
from plait.transport.channel import Closed
from plait.wire import objects as o

logger = logging.getLogger("plait")

T = TypeVar("T")
_outer: ContextVar[tuple["AsyncHold", ...]] = ContextVar("holds", default=())  # which new tasks inherit


class _Hold(Generic[Event]):
    """What both kinds of `with` block do."""

    def __init__(
        self, permits: "AsyncPermits", count: int, value: bytes, timeout: float | None, lost: Event
    ) -> None:
        self._permits = permits
        self._count = as_count("permits", count)
        self._value = value
        self._timeout = as_timeout(timeout)
        self._held: Held[Event] = Held(permits.spaces.name, lost)
        self._tried = False
        self._claim: Claim | None = None
        self._owner: tuple[str, object] | None = None

    def __del__(self) -> None:
        if getattr(self, "_claim", self) is None and not self._tried:
            message = (
                f"{self._permits.KIND} {self._permits.name!r} was never taken: hold() needs a `with` block"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    async def _enter(self, owner: object) -> Held[Event]:
        self._tried = True
        permits, held, space = self._permits, self._held, self._permits.spaces.get()
        what = f"{permits.KIND} {permits.name!r}"
        if self._claim:
            raise Invalid(f"call hold() anew for each block of {what}")
        count, value = self._count, self._value
        mine = space.holdings.get((permits.name, owner))
        if mine and mine + count > permits.capacity:
            raise Invalid(f"this thread or task already holds {what}, and would wait for itself for ever")

        def ask(ticket: o.Ticket, wait: bool) -> o.Acquire:  # with `self` in it, each hold would be a cycle
            return o.Acquire(permits.name, permits.KIND, ticket, wait, permits.capacity, count, value)

        self._claim = held._claim = Claim(space, ask, what, held._lost.set)
        held.fence = (await self._claim.get(self._timeout)).fence
        self._owner = (permits.name, owner)
        space.holdings[self._owner] = space.holdings.get(self._owner, 0) + count
        return held

    async def _exit(self, *, quietly: bool) -> None:
        """A loss that the holder has not been told of is raised here."""
        claim = self._claim
        if claim is None or not claim.space.is_ours:  # a forked child leaves it to its parent
            return
        self._disown(claim)
        try:
            await claim.finish("done")
        except (Unavailable, OutcomeUnknown):
            pass  # the lease is given up, which releases it too
        except LockLost:
            if not (quietly or self._held._told):
                raise

    def _disown(self, claim: Claim) -> None:
        owner, self._owner, holdings = self._owner, None, claim.space.holdings
        if owner and (left := holdings.pop(owner) - self._count):
            holdings[owner] = left


class AsyncHold(_Hold[asyncio.Event]):
    async def __aenter__(self) -> Held[asyncio.Event]:
        task, permits = asyncio.current_task(), self._permits
        outer = [hold for hold in _outer.get() if hold._owner]
        if (
            outer
            and permits.capacity == 1
            and any(
                (hold._permits.spaces.name, hold._permits.name) == (permits.spaces.name, permits.name)
                and hold._owner != (permits.name, task)
                for hold in outer
            )
        ):
            logger.warning(
                "a task asks for %s %r, held by the task that started it, which must not wait for it",
                permits.KIND,
                permits.name,
            )
        held = await self._enter(task)
        _outer.set((*outer, self))
        return held

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._exit(quietly=kind is not None)


class Hold(_Hold[threading.Event]):
    _run: Run

    def __enter__(self) -> Held[threading.Event]:
        self._tried = True
        thread, used = threading.current_thread(), self._claim
        try:
            held: Held[threading.Event] = self._run(lambda: self._enter(thread))
        except BaseException:  # at an interrupt, it may have been granted just then
            if not used:
                self._let_go()
            raise
        return held

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            with suppress(Closed):
                self._run(lambda: self._exit(quietly=kind is not None))
        except BaseException:
            self._let_go()
            raise

    def _let_go(self) -> None:
        if claim := self._claim:
            claim.on_its_loop(partial(self._disown, claim))
            claim.on_its_loop(partial(claim.end, "done"))


class AsyncPermits(Handle):
    KIND: o.PermitsKind
    capacity = 1

    def __aenter__(self) -> NoReturn:
        raise WrongType(f"write `async with {self.KIND}.hold():`")

    def __aexit__(self, *_: object) -> None: ...


class _Permits(Face[T]):
    def __enter__(self) -> NoReturn:
        raise WrongType("write `with lock.hold():`")

    def __exit__(self, *_: object) -> None: ...

    def _hold(self, count: int, value: bytes, timeout: float | None) -> Hold:
        assert isinstance(self._handle, AsyncPermits)
        hold = Hold(self._handle, count, value, timeout, threading.Event())
        hold._run = self._run
        return hold


class AsyncLock(AsyncPermits):
    """One holder at a time, in the order of asking. A holder that is cut off or paused loses it."""

    KIND = "lock"

    def hold(self, timeout: float | None = None) -> AsyncHold:
        """For `async with`. Entering raises TimeoutError if the lock is not had in time."""
        return AsyncHold(self, 1, b"", timeout, asyncio.Event())


class Lock(_Permits[AsyncLock]):
    __doc__ = AsyncLock.__doc__

    def hold(self, timeout: float | None = None) -> Hold:
        """For `with`. Entering raises TimeoutError if the lock is not had in time."""
        return self._hold(1, b"", timeout)


class AsyncSemaphore(AsyncPermits):
    """A lock with several permits. A holder that is cut off or paused loses its own."""

    KIND = "semaphore"

    def __init__(self, spaces: Spaces, name: str, permits: int) -> None:
        super().__init__(spaces, name)
        self.capacity = as_count("permits", permits)

    def hold(self, timeout: float | None = None, *, permits: int = 1) -> AsyncHold:
        return AsyncHold(self, permits, b"", timeout, asyncio.Event())


class Semaphore(_Permits[AsyncSemaphore]):
    __doc__ = AsyncSemaphore.__doc__

    def hold(self, timeout: float | None = None, *, permits: int = 1) -> Hold:
        return self._hold(permits, b"", timeout)


class AsyncElection(AsyncPermits):
    """A lock whose holder is known to all. Only the majority's side of a partition can have a leader."""

    KIND = "election"

    def __init__(self, spaces: Spaces, name: str, type: Any) -> None:
        super().__init__(spaces, name)
        self.codec: Codec[Any] = Codec(type, o.MAX_KEY_BYTES, "candidate")

    def hold(self, timeout: float | None = None, *, candidate: Any = None) -> AsyncHold:
        """Wait to be the leader, and be it for the block. By default the candidate is "HOST:PID"."""
        return AsyncHold(self, 1, self.stand(candidate), timeout, asyncio.Event())

    async def leader(self) -> Any:
        """The candidate that leads now, or None."""
        value = await self.spaces.get().read(o.Leader(self.name))
        return None if value is None else self.codec.decode(value)

    def stand(self, candidate: Any) -> bytes:
        return self.codec.encode(this_process() if candidate is None else candidate)


class Election(_Permits[AsyncElection]):
    __doc__ = AsyncElection.__doc__

    def hold(self, timeout: float | None = None, *, candidate: Any = None) -> Hold:
        return self._hold(1, self._handle.stand(candidate), timeout)

    leader = blocking(AsyncElection.leader)


class AsyncLatch(Handle):
    """Opens for good once it has been counted down to zero. Cut off from the majority, calls fail."""

    def __init__(self, spaces: Spaces, name: str, count: int) -> None:
        super().__init__(spaces, name)
        self._count = as_count("count", count)

    async def count_down(self) -> int:
        """Returns what is left."""
        return int(await self.spaces.get().write(o.CountDown(self.name, self._count)))

    async def get(self) -> int:
        return int(await self.spaces.get().read(o.Remaining(self.name, self._count)))

    async def wait(self, timeout: float | None = None) -> None:
        """Raises TimeoutError if it does not open in time."""
        if await self.get():
            space = self.spaces.get()
            line = space.line(self.name)
            opened = line.openings
            async with line.turn(as_timeout(timeout), f"latch {self.name!r} did not open"):
                while line.openings == opened:
                    line.openings += await space.wait(o.Await(self.name, "latch"))


class Latch(Face[AsyncLatch]):
    __doc__ = AsyncLatch.__doc__
    count_down = blocking(AsyncLatch.count_down)
    get = blocking(AsyncLatch.get)
    wait = blocking(AsyncLatch.wait)
