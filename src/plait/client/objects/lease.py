"""A client's lease in one namespace. Every lock, permit and queue item that it holds there ends with it."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, Protocol

from plait.client.machines import Machine
from plait.client.servers import Servers
from plait.client.session import Session
from plait.errors import Error, LockLost, Unavailable
from plait.runtime.side_loop import SideLoop
from plait.wire import objects as o

RENEWALS_PER_LEASE = 5
LOOK_SECONDS = 1.0  # at whether the lease has ended
LISTEN_SECONDS = 2.0
CLOCK_RATE_ERROR = 0.01  # by which this machine's clock may run slower than the server's

# It goes on while the machine sleeps. On macOS that is CLOCK_MONOTONIC, which time.monotonic does not read.
_elapsed = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Claimant(Protocol):
    def granted(self, grant: o.Grant) -> None: ...

    def lose(self, reason: str) -> None: ...


class Lease:
    """It is counted from when each renewal was sent, so as a rule the client knows of a loss first."""

    def __init__(
        self, session: Session, machine: Machine, write: Callable[[o.Write], asyncio.Future[Any]]
    ) -> None:
        self.id = session.random.getrandbits(63)
        self.claims: dict[int, Claimant] = {}
        self.waiting: set[int] = set()
        self._session = session
        self._machine = machine
        self._write = write
        is_real = session.options.may_block or session.options.threaded
        self._now: Callable[[], float] = _elapsed if is_real else asyncio.get_running_loop().time
        self._seconds = session.options.lease
        self._valid_until = self._now() + self._seconds
        self._numbers = count()
        self._ended = False
        self._listener: asyncio.Task[None] | None = None
        self._heard_fence = 0
        opened = write(o.OpenLease(self.id, round(1000 * self._seconds), this_process()))
        self._keeper = session.servers.any.spawn(self._keep(opened))

    def is_valid(self) -> bool:
        if self._now() >= self._valid_until:
            self.end("the client could not renew its lease in time")
        return not self._ended

    def is_certain(self) -> bool:
        """That the server has not ended it. Any thread may ask."""
        return self._now() < self._valid_until - CLOCK_RATE_ERROR * self._seconds and not self._ended

    def ticket(self, claimant: Claimant) -> o.Ticket:
        number = next(self._numbers)
        self.claims[number] = claimant
        return o.Ticket(self.id, number)

    def hear(self, grants: list[o.Grant]) -> None:
        for grant in grants:
            self.waiting.discard(grant.number)
            if claimant := self.claims.get(grant.number):
                claimant.granted(grant)

    def listen(self, number: int) -> None:
        """For a grant that did not come with the reply. All who wait share one call."""
        self.waiting.add(number)
        if self._listener is None or self._listener.done():
            self._listener = self._session.servers.any.spawn(self._listen())

    def end(self, reason: str) -> asyncio.Future[Any] | None:
        """Tell every holder, and then the server."""
        if self._ended:
            return None
        self._ended = True
        claims, self.claims = self.claims, {}
        for claimant in claims.values():
            claimant.lose(reason)
        for task in (self._keeper, self._listener):
            if task:
                task.cancel()
        with suppress(Error):
            return ignored(self._write(o.CloseLease(self.id)))
        return None

    async def _listen(self) -> None:
        while self.waiting:
            try:
                grants = await self._machine.ask(o.Listen(self.id, self._heard_fence), waits=LISTEN_SECONDS)
            except Unavailable:
                continue  # until the lease ends
            except Error as error:
                self.end(str(error))
                return
            self._heard_fence = max([self._heard_fence, *(grant.fence for grant in grants)])
            self.hear(grants)

    async def _keep(self, opened: asyncio.Future[Any]) -> None:
        reason = "the client was closed"
        try:
            await opened
            if self._session.options.may_block:
                await _in_a_thread(self._renew_apart)
            else:
                await self._renew(self._machine)
        except TimeoutError:
            reason = "the client could not renew its lease in time"
        except Error as error:
            reason = str(error)
        finally:
            self.end(reason)

    async def _renew_apart(self) -> None:
        options = self._session.options
        servers = Servers(
            options.runtime, self._session.servers.any.addresses(), options.timeout, options.credentials
        )
        try:
            await self._renew(Machine(options.runtime, servers, self._machine.name))
        finally:
            await servers.close()

    async def _renew(self, machine: Machine) -> None:
        renewed = self._valid_until - self._seconds
        while not self._ended:
            if (seconds := renewed + self._seconds / RENEWALS_PER_LEASE - self._now()) > 0.001:
                await asyncio.sleep(min(seconds, LOOK_SECONDS))
                continue
            if (asked := self._now()) >= self._valid_until:
                raise TimeoutError
            with suppress(Unavailable):
                async with asyncio.timeout(self._valid_until - asked):
                    await machine.ask(o.Renew(self.id))
                renewed, self._valid_until = asked, asked + self._seconds
        raise LockLost("the lease was given up")


def this_process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def ignored(future: asyncio.Future[Any]) -> asyncio.Future[Any]:
    """Nobody need look at its outcome."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


async def _in_a_thread(work: Callable[[], Any]) -> None:
    """On a loop of its own, where the user's code cannot hold it up. It ends by itself."""
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(SideLoop().run(work()))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="plait-lease", daemon=True).start()
    await asyncio.wrap_future(outcome)
