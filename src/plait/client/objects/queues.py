"""Work queues."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from plait.client.objects.batcher import in_requests
from plait.client.objects.claim import Claim, as_timeout
from plait.client.objects.faces import Face, blocking
from plait.client.objects.handle import Handle, Spaces, as_count
from plait.client.objects.values import Codec, as_many
from plait.client.reading import Run
from plait.errors import Error, Invalid
from plait.wire import objects as o

T = TypeVar("T")


class _Take(Generic[T]):
    """What both kinds of `with` block do. In the block, `deliveries` counts the item's, this one too."""

    def __init__(self, queue: "AsyncQueue[T]", timeout: float | None) -> None:
        self._queue = queue
        self._timeout = as_timeout(timeout)
        self._claim: Claim | None = None
        self.deliveries = 0

    async def _enter(self) -> T:
        queue = self._queue
        if self._claim:
            raise Invalid("call take() anew for each block")

        def ask(ticket: o.Ticket, wait: bool) -> o.Take:
            return o.Take(queue.name, ticket, wait, queue.limits)

        self._claim = Claim(queue.spaces.get(), ask, f"an item of queue {queue.name!r}", lambda: None)
        grant = await self._claim.get(self._timeout)
        self.deliveries = grant.deliveries
        try:
            return queue.codec.decode(grant.value)
        except Error:
            await self._exit("failed")
            raise

    async def _exit(self, ending: o.Ending) -> None:
        if self._claim and self._claim.space.is_ours:
            with suppress(*() if ending == "done" else (Error,)):
                await self._claim.finish(ending)


class AsyncTake(_Take[T]):
    async def __aenter__(self) -> T:
        return await self._enter()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._exit("done" if kind is None else "failed")


class Take(_Take[T]):
    def __init__(self, queue: "AsyncQueue[T]", timeout: float | None, run: Run) -> None:
        super().__init__(queue, timeout)
        self._run = run

    def __enter__(self) -> T:
        used = self._claim
        try:
            item: T = self._run(self._enter)
        except BaseException:  # at an interrupt, it may have been granted just then
            if not used:
                self._let_go("unused")
            raise
        return item

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        ending: o.Ending = "done" if kind is None else "failed"
        try:
            with suppress(*() if kind is None else (Error,)):
                self._run(lambda: self._exit(ending))
        except BaseException:
            self._let_go(ending)
            raise

    def _let_go(self, ending: o.Ending) -> None:
        if claim := self._claim:
            claim.on_its_loop(lambda: claim.end(ending))


class AsyncQueue(Handle, Generic[T]):
    """Each item goes to one worker at a time, until one is done. Cut off from the majority, calls fail."""

    def __init__(
        self, spaces: Spaces, name: str, type: Any, capacity: int | None, deliveries: int | None
    ) -> None:
        super().__init__(spaces, name)
        self._type = type
        self.codec: Codec[T] = Codec(type, what="item")
        self.limits = o.QueueLimits(
            None if capacity is None else as_count("capacity", capacity),
            None if deliveries is None else as_count("max_deliveries", deliveries),
        )

    @property
    def dead_letters(self) -> "AsyncQueue[T]":
        """The queue of the items that failed too often."""
        return AsyncQueue(self.spaces, self.name + o.DEAD_LETTERS_SUFFIX, self._type, None, None)

    async def put(self, item: T, timeout: float | None = None) -> None:
        """Waits while the queue is full, and raises TimeoutError if it stays so."""
        await self._put(self.codec.encode(item), as_timeout(timeout))

    async def put_many(self, items: Iterable[T]) -> None:
        """In order, and not atomic. All are checked first."""
        space, values = self.spaces.get(), list(map(self.codec.encode, as_many(items)))
        for some in in_requests(values, len):
            if not await space.write(o.Enqueue(self.name, some, self.limits)):
                for value in some:
                    await self._put(value, None)

    async def _put(self, value: bytes, timeout: float | None) -> None:
        """The time limit never cuts a write short, so TimeoutError means that the item is not there."""
        space, op = self.spaces.get(), o.Enqueue(self.name, [value], self.limits)
        line, now = space.line(self.name), asyncio.get_running_loop().time
        deadline = None if timeout is None else now() + timeout
        if line.is_empty() and await space.write(op):
            return
        async with line.turn(deadline and deadline - now(), f"queue {self.name!r} had no room") as limit:
            while True:
                if await space.wait(o.Await(self.name, "queue")):
                    limit.reschedule(None)
                    if await space.write(op):
                        return
                    limit.reschedule(deadline)

    def take(self, timeout: float | None = None) -> AsyncTake[T]:
        """For `async with`. The item is delivered again unless the block ends well."""
        return AsyncTake(self, timeout)

    async def size(self) -> int:
        """The items that wait, and those in a worker's hand."""
        return int(await self.spaces.get().read(o.Size(self.name, "queue")))


class Queue(Face[AsyncQueue[T]]):
    __doc__ = AsyncQueue.__doc__

    @property
    def dead_letters(self) -> "Queue[T]":
        return Queue(self._handle.dead_letters, self._run)

    def take(self, timeout: float | None = None) -> Take[T]:
        """For `with`. The item is delivered again unless the block ends well."""
        return Take(self._handle, timeout, self._run)

    put = blocking(AsyncQueue[Any].put)
    put_many = blocking(AsyncQueue[Any].put_many)
    size = blocking(AsyncQueue[Any].size)
