"""Where handles come from. A client is itself the namespace "default"."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from plait.client.objects import locks, queues, tables
from plait.client.objects.ahead import KEPT_FOR
from plait.client.objects.atomic import AsyncAtomic, Atomic, Runs
from plait.client.objects.handle import Fence, Spaces
from plait.client.objects.values import as_name
from plait.client.reading import Run
from plait.client.session import Session
from plait.client.transaction import as_commit_seconds
from plait.errors import WrongType
from plait.transport.channel import Closed
from plait.wire import objects as o
from plait.wire.topics import check_namespace

DEFAULT_NAMESPACE = "default"

T = TypeVar("T")


class AsyncNamespace:
    """Objects that one machine keeps, so that a fence or a transaction can span them."""

    def __init__(self, session: Callable[[], Session], name: str) -> None:
        check_namespace(name)
        self._spaces = Spaces(session, name)

    def counter(self, name: str) -> tables.AsyncCounter:
        return tables.AsyncCounter(self._spaces, name)

    def reference(self, name: str, *, type: Any = Any) -> tables.AsyncReference[Any]:
        return tables.AsyncReference(self._spaces, name, type)

    def map(
        self, name: str, *, type: Any = Any, key_type: Any = Any, near_cache: int = 0
    ) -> tables.AsyncMap[Any]:
        """With `near_cache`, `get` keeps that many entries in this process, and may be a moment behind."""
        return tables.AsyncMap(self._spaces, name, type, key_type, near_cache)

    def queue(
        self, name: str, *, type: Any = Any, capacity: int | None = None, max_deliveries: int | None = None
    ) -> queues.AsyncQueue[Any]:
        """A limit that is given holds for all the queue's users. The defaults are none, and 10."""
        return queues.AsyncQueue(self._spaces, name, type, capacity, max_deliveries)

    def lock(self, name: str) -> locks.AsyncLock:
        return locks.AsyncLock(self._spaces, name)

    def semaphore(self, name: str, permits: int) -> locks.AsyncSemaphore:
        return locks.AsyncSemaphore(self._spaces, name, permits)

    def election(self, name: str, *, type: Any = Any) -> locks.AsyncElection:
        return locks.AsyncElection(self._spaces, name, type)

    def latch(self, name: str, count: int) -> locks.AsyncLatch:
        return locks.AsyncLatch(self._spaces, name, count)

    async def atomically(
        self, work: Callable[[AsyncAtomic], Awaitable[T]], *, fence: Fence | None = None
    ) -> T:
        """Do all that `work` does to objects and topics as one step, and return its result.

        It is run again whenever another client has changed what it read, so it must have no other effects.
        """
        runs = Runs(self._spaces, fence, awaited=True)
        try:
            while True:
                try:
                    running = work(await runs.begin())
                    if not inspect.isawaitable(running):
                        raise WrongType("with asyncio, atomically takes an async function")
                    result = await running
                except BaseException as error:
                    if not runs.is_void(error):
                        raise
                else:
                    if await runs.commit():
                        return result
        finally:
            await runs.end()

    async def begin_ahead(self, seconds: float) -> None:
        """Say that an `atomically` with appends and `commit_within(seconds)` is just about to come.

        Its transaction then begins meanwhile. If none comes within a tenth of that time, it ends empty.
        """
        self._spaces.get().ahead.begin(as_commit_seconds(seconds))

    async def objects(self) -> list[o.ObjectInfo]:
        """Every consistent object here, with who holds it and who waits."""
        found: list[o.ObjectInfo] = []
        while page := await self._spaces.get().machine.ask(o.Inspect(None, found[-1].name if found else "")):
            found += page
        return found

    async def describe_object(self, name: str) -> o.ObjectInfo:
        return (await self._spaces.get().machine.ask(o.Inspect(as_name(name))))[0]

    async def delete_object(self, name: str) -> None:
        """With all that is in it. It raises Conflict while the object is held or waited for."""
        await self._spaces.get().write(o.Delete(as_name(name)))

    def set(self, name: str, *, type: Any = Any) -> tables.AsyncSet[Any]:
        return tables.AsyncSet(self._spaces, name, type)


class Namespace:
    """The calls of `AsyncNamespace`, which documents them, for any number of threads."""

    KEPT_AHEAD_FOR = KEPT_FOR  # the share of its seconds for which `begin_ahead` keeps a transaction

    def __init__(self, namespace: AsyncNamespace, run: Run) -> None:
        self._namespace = namespace
        self._call = run

    def counter(self, name: str) -> tables.Counter:
        return tables.Counter(self._namespace.counter(name), self._call)

    def reference(self, name: str, *, type: Any = Any) -> tables.Reference[Any]:
        return tables.Reference(self._namespace.reference(name, type=type), self._call)

    def map(self, name: str, *, type: Any = Any, key_type: Any = Any, near_cache: int = 0) -> tables.Map[Any]:
        handle = self._namespace.map(name, type=type, key_type=key_type, near_cache=near_cache)
        return tables.Map(handle, self._call)

    def queue(
        self, name: str, *, type: Any = Any, capacity: int | None = None, max_deliveries: int | None = None
    ) -> queues.Queue[Any]:
        handle = self._namespace.queue(name, type=type, capacity=capacity, max_deliveries=max_deliveries)
        return queues.Queue(handle, self._call)

    def lock(self, name: str) -> locks.Lock:
        return locks.Lock(self._namespace.lock(name), self._call)

    def semaphore(self, name: str, permits: int) -> locks.Semaphore:
        return locks.Semaphore(self._namespace.semaphore(name, permits), self._call)

    def election(self, name: str, *, type: Any = Any) -> locks.Election:
        return locks.Election(self._namespace.election(name, type=type), self._call)

    def latch(self, name: str, count: int) -> locks.Latch:
        return locks.Latch(self._namespace.latch(name, count), self._call)

    def atomically(self, work: Callable[[Atomic], T], *, fence: Fence | None = None) -> T:
        if inspect.iscoroutinefunction(work) or inspect.isgeneratorfunction(work):
            raise WrongType(
                "the blocking client's atomically takes a plain function, neither async nor a generator"
            )
        runs = Runs(self._namespace._spaces, fence, awaited=False)
        try:
            while True:
                try:
                    result = work(Atomic(runs.begin_here() or self._call(runs.begin), self._call))
                except BaseException as error:
                    if not runs.is_void(error):
                        raise
                else:
                    if self._call(runs.commit):
                        return result
        finally:
            with suppress(Closed):
                self._call(runs.end)

    def begin_ahead(self, seconds: float) -> None:
        self._call(lambda: self._namespace.begin_ahead(seconds))

    def objects(self) -> list[o.ObjectInfo]:
        return list(self._call(self._namespace.objects))

    def describe_object(self, name: str) -> o.ObjectInfo:
        found: o.ObjectInfo = self._call(lambda: self._namespace.describe_object(name))
        return found

    def delete_object(self, name: str) -> None:
        self._call(lambda: self._namespace.delete_object(name))

    def set(self, name: str, *, type: Any = Any) -> tables.Set[Any]:
        return tables.Set(self._namespace.set(name, type=type), self._call)
