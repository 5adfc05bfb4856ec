"""Following an object's changes, and the near cache that this keeps right."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from plait.client.objects.lease import ignored
from plait.client.objects.space import Space
from plait.client.reading import Run
from plait.client.session import Session
from plait.errors import Error, Trimmed, Unavailable
from plait.transport.channel import Closed
from plait.wire import objects as o

NEAR_CACHE_SECONDS = 2.5  # without word from the server for this long, the cache is not used


class Change(NamedTuple):
    """`value` is None if the key is `deleted`. A watch from `position + 1` goes on just after it."""

    position: int
    key: Any
    value: Any
    deleted: bool


class Changes(NamedTuple):
    """Go on from `next`. With `more`, later changes had been made already."""

    changes: list[Change]
    next: int
    more: bool


Decode = Callable[[int, bytes, bytes | None], Change]


class AsyncWatch(AsyncIterator[Change]):
    """It outlasts any outage, and raises Trimmed rather than skip a change. Await it to fix its start."""

    def __init__(
        self, space: Callable[[], Space], name: str, kind: o.TableKind, start: int | None, decode: Decode
    ) -> None:
        self._space = space
        self._call = partial(o.Watch, name, kind)
        self._decode = decode
        self._next = start or 0
        self._start = ignored(space().write(o.Now())) if start is None else None
        self._changes: deque[tuple[int, bytes, bytes | None]] = deque()
        self._closed = False

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self.begin().__await__()
        return self

    async def begin(self) -> None:
        if self._start:
            self._next, self._start = await asyncio.shield(self._start), None

    async def fill(self) -> bool:
        """Returns False once it or its client is closed."""
        await self.begin()
        while not (self._changes or self._closed):
            try:
                reply: o.Changes = await self._space().wait(self._call(self._next))
            except Unavailable:
                continue
            except Closed:
                return False
            if not self._changes:
                self._changes, self._next = deque(reply.changes), reply.next
        return not self._closed

    async def __anext__(self) -> Change:
        if not await self.fill():
            raise StopAsyncIteration
        return self._decode(*self._changes.popleft())

    async def aclose(self) -> None:
        self._closed = True


class Watch(Iterator[Change]):
    """It outlasts any outage, and raises Trimmed rather than skip a change."""

    def __init__(self, make: Callable[[], AsyncWatch], run: Run) -> None:
        async def begin() -> AsyncWatch:
            return await make()

        self._watch: AsyncWatch = run(begin)
        self._run = run

    def __next__(self) -> Change:
        watch = self._watch
        with suppress(Closed):
            if not watch._closed and (watch._changes or self._run(watch.fill)):
                return watch._decode(*watch._changes.popleft())
        raise StopIteration

    def close(self) -> None:
        """End the iteration, within a second. Another thread may call it."""
        self._watch._closed = True


class NearCache:
    """A map's recently read entries. Each is dropped as soon as its watch, or this client, changes it."""

    def __init__(self, session: Session, path: str) -> None:
        namespace, _, name = path.partition("/")
        space = self._space = session.part(Space, namespace)
        space.on_write[name] = self.drop
        self._capacity = 0
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._entries: OrderedDict[bytes, bytes | None] = OrderedDict()
        self._fetching: dict[bytes, object] = {}  # by key: the read whose result may still be kept
        self._fresh_until = 0.0
        self._watching = False
        space.session.servers.any.spawn(self._follow())

    async def get(self, key: bytes, capacity: int) -> bytes | None:
        self._capacity = max(self._capacity, capacity)
        if key in self._entries and self._loop.time() < self._fresh_until:
            self._entries.move_to_end(key)
            return self._entries[key]
        token = self._fetching[key] = object()
        watched = self._watching
        try:
            value: bytes | None = (await self._space.read(o.Get(self._name, "map", [key])))[0]
        finally:
            if unchanged := self._fetching.get(key) is token:
                del self._fetching[key]
        if unchanged and watched:
            self._entries[key] = value
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        return value

    def drop(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._entries.pop(key, None)
            self._fetching.pop(key, None)

    async def _follow(self) -> None:
        while True:
            try:
                position = await self._space.write(o.Now())
                self._watching = True
                while True:
                    asked = self._loop.time()
                    with suppress(Unavailable):
                        reply: o.Changes = await self._space.wait(o.Watch(self._name, "map", position))
                        self.drop(key for _, key, _ in reply.changes)
                        position = reply.next
                        if not reply.more:
                            self._fresh_until = asked + NEAR_CACHE_SECONDS
            except Error as error:
                self._watching = False
                self.drop([*self._entries, *self._fetching])
                await asyncio.sleep(0 if isinstance(error, Trimmed) else NEAR_CACHE_SECONDS)
