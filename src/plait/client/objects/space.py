"""What one process keeps for one namespace: its ops on their way, and its lease."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from plait.client.objects.ahead import Ahead
from plait.client.objects.batcher import Batcher, encoded, misfit
from plait.client.objects.lease import Lease
from plait.client.session import Session
from plait.client.transaction import Appends, Verdict
from plait.errors import Error
from plait.wire import objects as o

CLOSE_SECONDS = 2.0
WAIT_SECONDS = 2.0  # that a server may hold a call which waits


class _Failed(Exception):
    """A commit's conditions."""


class Line:
    """Those in this process who wait for one latch or queue. Only the first asks the server."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self.openings = 0  # of a latch, that the first has heard of

    def is_empty(self) -> bool:
        return not self._lock.locked()

    @asynccontextmanager
    async def turn(self, timeout: float | None, failure: str) -> AsyncIterator[asyncio.Timeout]:
        try:
            async with asyncio.timeout(timeout) as limit, self._lock:
                yield limit
        except TimeoutError:
            raise TimeoutError(f"{failure} in the time given") from None


class Space:
    def __init__(self, session: Session, name: str) -> None:
        self.session = session
        self.machine = session.machine(f"{o.OBJECTS}.{name}")
        self._reads = Batcher(session.servers.any, lambda ops: self.machine.ask(o.Query(ops)))
        self._writes = Batcher(session.servers.any, self._submit)
        self.ahead = Ahead(session, self.machine)
        self.retrying = asyncio.Lock()  # transactions that have met a conflict take turns
        self.holdings: dict[tuple[str, object], int] = {}  # permits, by object and thread or task
        self.on_write: dict[str, Callable[[Iterable[bytes]], None]] = {}  # by map: to be told of changed keys
        self._lines: WeakValueDictionary[str, Line] = WeakValueDictionary()
        self._process = os.getpid()
        self._lease: Lease | None = None

    @property
    def is_ours(self) -> bool:
        return self._process == os.getpid()

    def read(self, op: o.Read | o.ReadIf) -> asyncio.Future[Any]:
        return self._reads.add(op)

    def write(self, op: o.Write) -> asyncio.Future[Any]:
        return self._writes.add(op)

    add = write

    def put(self, op: o.Put) -> asyncio.Future[Any]:
        return self._noting([op], self.write(op))

    store = put  # for a caller that needs no result

    def swap(self, op: o.Swap) -> asyncio.Future[Any]:
        return self._noting([op.put], self.write(op))

    def lease(self) -> Lease:
        if self._lease is None or not self._lease.is_valid():
            self._lease = Lease(self.session, self.machine, self.write)
            self.session.farewells[self._close] = None
        return self._lease

    async def wait(self, call: o.ObjectCall[Any]) -> Any:
        return await self.machine.ask(call, waits=WAIT_SECONDS)

    def line(self, name: str) -> Line:
        return self._lines.setdefault(name, Line())

    async def commit(self, op: o.Commit, appends: Appends) -> bool:
        """The op's writes and the appends, all or none. Returns whether its conditions held."""
        try:
            return await self._commit_with(op, appends) if appends else bool(await self.write(op))
        finally:
            self._note([write for write in op.writes if isinstance(write, o.Put)])

    def _noting(self, puts: list[o.Put], result: asyncio.Future[Any]) -> asyncio.Future[Any]:
        if self.on_write:
            result.add_done_callback(lambda _: self._note(puts))
        return result

    def _note(self, puts: list[o.Put]) -> None:
        for put in puts:
            if tell := self.on_write.get(put.name):
                tell(key for key, _ in put.items)

    async def _commit_with(self, op: o.Commit, appends: Appends) -> bool:
        ops: list[Any] = [encoded(op)]
        submit, check = partial(o.Submit, ops, None), partial(_check, op)
        with suppress(_Failed):
            await appends.commit(Verdict(self.machine, submit, check, self.ahead.take(appends.timeout)))
            return True
        return False

    async def _submit(self, ops: list[Any]) -> o.Results:
        lease = self._lease
        reply = await self.machine.command(o.Submit(ops, lease.id if lease else None))
        if lease:
            lease.hear(reply.grants)
        return reply

    async def _close(self) -> None:
        """So that what this client holds passes on at once."""
        if self._lease and (closing := self._lease.end("the client was closed")):
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await closing


def _check(op: o.Commit, reply: o.Results) -> None:
    if reply.failures:
        raise reply.failures[0].error()
    if not op.fits(reply.results[0]):
        raise misfit(op)
    if not reply.results[0]:
        raise _Failed
