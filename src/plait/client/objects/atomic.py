"""`atomically`: runs a function on the objects as they are, and commits if all that it read still holds."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import cache, partial
from itertools import takewhile
from typing import Any, TypeVar, cast

from msgspec import msgpack

from plait.client.objects.faces import Face, blocking
from plait.client.objects.handle import Fence, Spaces
from plait.client.objects.queues import AsyncQueue
from plait.client.objects.space import Space
from plait.client.objects.tables import (
    COUNTS,
    AsyncCounter,
    AsyncMap,
    AsyncReference,
    AsyncSet,
    Counter,
    Map,
    Reference,
    Set,
)
from plait.client.objects.values import as_int64
from plait.client.reading import Run
from plait.client.transaction import Appending, Appends
from plait.errors import Conflict, Invalid, TooLarge, WrongType
from plait.wire import objects as o

MAX_READS = 1000
MAX_READ_BYTES = 1 << 20  # the server does them all again at each read
MAX_BACKOFF_SECONDS = 0.05

H = TypeVar("H")


class _Stale(Exception):
    """Ends a run whose reads have been overtaken. If the function catches it, the run is still void."""


class Draft:
    """One run. It stands in for the namespace: reads go through and are noted, and writes wait here."""

    def __init__(self, space: Space, *, awaited: bool) -> None:
        self.space = space
        self.appends = Appends(space.session)
        self.conditions: list[o.Condition] = []
        self.expected: list[o.Condition] = []  # which the function has given, and not read
        self.writes: list[o.Put | o.Enqueue | o.Check] = []
        self.calls: list[Any] = []  # the coroutines that an async function has made
        self._awaited = awaited
        self._read_bytes = 0
        self.stale = self.ended = False
        self._written: dict[tuple[str, o.TableKind], dict[bytes, bytes | None]] = {}

    async def read(self, op: o.Read) -> Any:
        if isinstance(op, o.Get):
            mine = self._written.setdefault((op.name, op.kind), {})  # other tasks may add to it meanwhile
            others = [key for key in op.keys if key not in mine]
            known = (
                dict(zip(others, await self._fetch(o.Get(op.name, op.kind, others)), strict=False))
                if others
                else {}
            )
            known |= mine
            return [known[key] for key in takewhile(known.__contains__, op.keys)]
        if any(write.name == op.name for write in self.writes if not isinstance(write, o.Check)):
            raise Invalid(f"in a transaction, count or list {op.name!r} before changing it, not after")
        return await self._fetch(op)

    async def store(self, op: o.Put) -> None:
        self.add_write(op)
        self._written.setdefault((op.name, op.kind), {}).update(op.items)

    async def put(self, op: o.Put) -> int:
        before = await self.read(o.Get(op.name, op.kind, [key for key, _ in op.items]))
        await self.store(op)
        return len(before) - int(before.count(None))

    async def swap(self, op: o.Swap) -> bool:
        [value] = await self.read(o.Get(op.put.name, op.put.kind, [op.put.items[0][0]]))
        if value in op.expected:
            await self.store(op.put)
        return value in op.expected

    async def add(self, op: o.Add) -> int:
        [value] = await self.read(o.Get(op.name, "counter", [b""]))
        total = (COUNTS.decode(value) if value else 0) + op.amount
        await self.store(o.Put(op.name, "counter", [(b"", msgpack.encode(as_int64(total)))]))
        return total

    def watched(self, handle: H) -> H:
        """Note the handle's calls: to commit without one that was never awaited would do half the work."""

        def noted(method: Callable[..., Coroutine[Any, Any, Any]], *args: Any, **kwargs: Any) -> object:
            self.calls.append(method(*args, **kwargs))
            return self.calls[-1]

        for name in _calls_of(cast(Any, type(handle))) if self._awaited else ():
            setattr(handle, name, partial(noted, getattr(handle, name)))
        return handle

    def expect(self, op: o.Get, values: list[bytes | None]) -> None:
        self._check_open()
        self.expected.append((op, o.fingerprint(values)))

    def add_write(self, op: o.Put | o.Enqueue | o.Check) -> None:
        self._check_open()
        self.writes.append(op)

    async def _fetch(self, op: o.Read) -> Any:
        """Every read checks the earlier ones too, so the function never sees a state that did not exist."""
        self._check_open()
        if len(self.conditions) >= MAX_READS or self._read_bytes > MAX_READ_BYTES:
            raise TooLarge(
                f"a transaction may make at most {MAX_READS} reads, of {MAX_READ_BYTES} bytes in all"
            )
        while True:
            checked = len(self.conditions)
            if (reply := await self.space.read(o.ReadIf(self.conditions, op))) is None:
                self.stale = True
                raise _Stale
            if checked == len(self.conditions):  # or else another task of this run has read meanwhile
                self.conditions.append((op, reply[1]))
                self._read_bytes += len(msgpack.encode((op, reply[0])))
                return reply[0]

    def _check_open(self) -> None:
        if self.ended:
            raise Invalid("the transaction has ended; its handles are for its function alone")


@cache
def _calls_of(kind: Any) -> list[str]:
    return [name for name, _ in inspect.getmembers(kind, inspect.iscoroutinefunction) if name[0] != "_"]


class _Drafted(Spaces):
    def __init__(self, spaces: Spaces, draft: Draft) -> None:
        super().__init__(spaces.session, spaces.name)
        self._draft = draft

    def port(self) -> Draft:
        return self._draft

    def get(self) -> Space:
        raise Invalid("a transaction cannot wait or watch")


class AsyncAtomicMap(AsyncMap[Any]):
    """A map, as a transaction sees it."""

    spaces: _Drafted

    async def expect(self, items: Mapping[Any, Any]) -> None:
        """Unless the keys have these values, or for None are absent, the transaction raises Conflict.

        That is checked as it commits and before its own writes, which spares it a read.
        """
        if not isinstance(items, Mapping):
            raise WrongType(f"expect takes a dict of keys and values, not {type(items).__name__}")
        for key, value in items.items():
            read = o.Get(self.name, self.KIND, [self._keys.encode(key)])
            self.spaces.port().expect(read, [None if value is None else self._values.encode(value)])


class AtomicMap(Map[Any]):
    __doc__ = AsyncAtomicMap.__doc__
    expect = blocking(AsyncAtomicMap.expect, waits=False)
    put = blocking(AsyncAtomicMap.put, waits=False)
    put_many = blocking(AsyncAtomicMap.put_many, waits=False)


class AsyncOutlet:
    """A queue, as a transaction sees it. If it is full, the transaction raises Conflict."""

    def __init__(self, queue: AsyncQueue[Any], draft: Draft) -> None:
        self._queue = queue
        self._draft = draft

    async def put(self, item: Any) -> None:
        self._draft.add_write(
            o.Enqueue(self._queue.name, [self._queue.codec.encode(item)], self._queue.limits)
        )


class Outlet(Face[AsyncOutlet]):
    put = blocking(AsyncOutlet.put)


class AsyncAtomic(Appending):
    """What the function is given: the namespace's objects, and appends to any topics."""

    def __init__(self, spaces: Spaces, draft: Draft) -> None:
        super().__init__(draft.appends)
        self._draft = draft
        self._spaces = _Drafted(spaces, draft)

    def counter(self, name: str) -> AsyncCounter:
        return self._draft.watched(AsyncCounter(self._spaces, name))

    def reference(self, name: str, *, type: Any = Any) -> AsyncReference[Any]:
        return self._draft.watched(AsyncReference(self._spaces, name, type))

    def set(self, name: str, *, type: Any = Any) -> AsyncSet[Any]:
        return self._draft.watched(AsyncSet(self._spaces, name, type))

    def map(self, name: str, *, type: Any = Any, key_type: Any = Any) -> AsyncAtomicMap:
        return self._draft.watched(AsyncAtomicMap(self._spaces, name, type, key_type, 0))

    def queue(self, name: str, *, type: Any = Any) -> AsyncOutlet:
        return self._draft.watched(AsyncOutlet(AsyncQueue(self._spaces, name, type, None, None), self._draft))


class Atomic(Appending):
    __doc__ = AsyncAtomic.__doc__

    def __init__(self, atomic: AsyncAtomic, run: Run) -> None:
        super().__init__(atomic._appends)
        self._atomic = atomic
        self._run = run

    def counter(self, name: str) -> Counter:
        return Counter(self._atomic.counter(name), self._run)

    def reference(self, name: str, *, type: Any = Any) -> Reference[Any]:
        return Reference(self._atomic.reference(name, type=type), self._run)

    def set(self, name: str, *, type: Any = Any) -> Set[Any]:
        return Set(self._atomic.set(name, type=type), self._run)

    def map(self, name: str, *, type: Any = Any, key_type: Any = Any) -> AtomicMap:
        return AtomicMap(self._atomic.map(name, type=type, key_type=key_type), self._run)

    def queue(self, name: str, *, type: Any = Any) -> Outlet:
        return Outlet(self._atomic.queue(name, type=type), self._run)


class Runs:
    """The runs of one call. After a conflict, a client's calls take turns, so that they cannot starve.

    They are `awaited` if the function is async, and so may forget to await a call.
    """

    def __init__(self, spaces: Spaces, fence: Fence | None, *, awaited: bool) -> None:
        self._awaited = awaited
        self._spaces = spaces
        self._fence = spaces.fence(fence)
        self._draft: Draft | None = None
        self._conflicts = 0
        self._turn: asyncio.Lock | None = None
        self._deadline = 0.0

    async def begin(self) -> AsyncAtomic:
        space, now = self._spaces.get(), asyncio.get_running_loop().time
        if self._draft:
            self._draft.ended = self._draft.appends.ended = True
            self._draft = None
            self._conflicts += 1
            if not self._turn:
                try:
                    async with asyncio.timeout(space.session.options.timeout):
                        await space.retrying.acquire()
                except TimeoutError:
                    raise Conflict(
                        "the transaction met a conflict, and its turn to try again never came"
                    ) from None
                self._turn, self._deadline = space.retrying, now() + space.session.options.timeout
            elif now() >= self._deadline:
                raise Conflict(f"others changed what the transaction read {self._conflicts} times running")
            else:
                most = min(MAX_BACKOFF_SECONDS, 0.001 * self._conflicts)
                await asyncio.sleep(space.session.random.uniform(0, most))
        return self._open(space)

    def begin_here(self) -> AsyncAtomic | None:
        """`begin` on any thread, if it need not wait."""
        space = self._spaces.last
        return self._open(space) if space and space.is_ours and not self._draft else None

    def _open(self, space: Space) -> AsyncAtomic:
        self._draft = Draft(space, awaited=self._awaited)
        return AsyncAtomic(self._spaces, self._draft)

    def is_void(self, error: BaseException) -> bool:
        """Whether it only shows that the run's reads were overtaken."""
        return self._draft is not None and self._draft.stale and isinstance(error, Exception)

    async def commit(self) -> bool:
        draft = self._draft
        assert draft
        draft.ended = True
        for call in () if draft.stale else draft.calls:
            if inspect.getcoroutinestate(call) != inspect.CORO_CLOSED:
                if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                    call.close()  # this error replaces Python's warning
                raise Invalid(
                    f"the transaction did not await its call of {call.__name__}(), so nothing was changed"
                )
        if draft.stale or not (draft.writes or draft.appends or draft.expected or self._fence is not None):
            return not draft.stale  # its last read saw all the others still hold
        writes: Sequence[o.Check] = [] if self._fence is None else [o.Check(self._fence)]
        commit = o.Commit([*draft.expected, *draft.conditions], [*writes, *draft.writes])
        if await draft.space.commit(commit, draft.appends):
            return True
        if draft.expected and not (
            draft.conditions and await draft.space.read(o.ReadIf(draft.expected, None))
        ):
            raise Conflict(
                "a key did not have the value that the transaction expected, so nothing was changed"
            )
        return False

    async def end(self) -> None:
        if self._draft:
            self._draft.ended = self._draft.appends.ended = True
        if turn := self._turn:
            self._turn = None
            turn.release()
