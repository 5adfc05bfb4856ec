"""Counters, references, sets and maps: linearizable, so cut off from the majority their calls fail."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from plait.client.objects.batcher import in_requests
from plait.client.objects.claim import Held, as_timeout
from plait.client.objects.faces import Face, blocking, in_steps
from plait.client.objects.handle import Duration, Fence, Handle, Spaces, as_ttl_ms
from plait.client.objects.locks import AsyncHold, AsyncSemaphore, Hold, Semaphore
from plait.client.objects.values import Codec, KeyCodec, as_int64, as_many
from plait.client.objects.watching import AsyncWatch, Change, Changes, NearCache, Watch
from plait.client.values import as_natural
from plait.errors import TooLarge, WrongType
from plait.wire import objects as o

DEFAULT_NEAR_ENTRIES = 10_000
MAX_FOLLOWERS = 1_000_000

T = TypeVar("T")
_THE_KEY = _PRESENT = b""
_ANYTHING: Codec[Any] = Codec()
COUNTS: Codec[int] = Codec(int)
_NONE, _ZERO = _ANYTHING.encode(None), _ANYTHING.encode(0)


class _Table(Handle):
    KIND: o.TableKind

    async def _get(self, key: bytes) -> bytes | None:
        values: list[bytes | None] = await self.spaces.port().read(o.Get(self.name, self.KIND, [key]))
        return values[0]

    async def _put(
        self, items: list[tuple[bytes, bytes | None]], ttl: Duration | None, fence: Fence | None
    ) -> int:
        return int(await self.spaces.port().put(self._op(items, ttl, fence)))

    async def _swap(
        self,
        key: bytes,
        expected: list[bytes | None],
        new: bytes | None,
        ttl: Duration | None,
        fence: Fence | None,
    ) -> bool:
        return bool(await self.spaces.port().swap(o.Swap(self._op([(key, new)], ttl, fence), expected)))

    async def _size(self) -> int:
        return int(await self.spaces.port().read(o.Size(self.name, self.KIND)))

    async def _page(self, after: bytes | None) -> tuple[list[tuple[bytes, bytes]], bool]:
        page: tuple[list[tuple[bytes, bytes]], bool] = await self.spaces.port().read(
            o.Scan(self.name, self.KIND, after)
        )
        return page

    async def _items(self) -> AsyncIterator[tuple[bytes, bytes]]:
        after, last = None, False
        while not last:
            items, last = await self._page(after)
            for after, value in items:
                yield after, value

    def _op(
        self, items: list[tuple[bytes, bytes | None]], ttl: Duration | None, fence: Fence | None
    ) -> o.Put:
        return o.Put(self.name, self.KIND, items, as_ttl_ms(ttl), self.spaces.fence(fence))


class _Watched(_Table, Generic[T]):
    def __init__(self, spaces: Spaces, name: str, type: Any, key_type: Any = Any) -> None:
        super().__init__(spaces, name)
        self._values: Codec[T] = Codec(type)
        self._keys: KeyCodec[Any] = KeyCodec(key_type)

    def watch(self, start: int | None = None) -> AsyncWatch:
        """Every change from now on, or from an earlier change's position or one that `position` gave."""
        start = None if start is None else as_natural("start", start)
        return AsyncWatch(self.spaces.get, self.name, self.KIND, start, self._change)

    async def position(self) -> int:
        """That of the namespace's next change. Take it, then read, then watch from it: nothing is missed."""
        return int(await self.spaces.get().write(o.Now()))

    def _change(self, position: int, key: bytes, value: bytes | None) -> Change:
        decoded = None if value is None else self._values.decode(value)
        return Change(position, self._keys.decode(key) if key else None, decoded, value is None)

    async def _replace(
        self, key: bytes, old: T | None, new: bytes | None, ttl: Duration | None, fence: Fence | None
    ) -> bool:
        """What is stored may read as `old` though its bytes differ, as after its type has changed."""
        wanted = _NONE if old is None else self._values.encode(old)
        expected = [None, _NONE] if old is None else [wanted]
        while not await self._swap(key, list(expected), new, ttl, fence):
            stored = await self._get(key) if self._values.typed and old is not None else None
            if stored is None or self._values.encode(self._values.decode(stored)) != wanted:
                return False
            expected = [stored]
        return True


class AsyncCounter(_Table):
    """A 64-bit integer that begins at 0. It is exact; cut off from the majority, calls fail."""

    KIND = "counter"

    async def get(self) -> int:
        return COUNTS.decode(await self._get(_THE_KEY) or _ZERO)

    async def set(self, value: int, *, fence: Fence | None = None) -> None:
        await self._put([(_THE_KEY, _ANYTHING.encode(as_int64(value)))], None, fence)

    async def add(self, amount: int = 1) -> int:
        """Returns the new value."""
        return int(await self.spaces.port().add(o.Add(self.name, as_int64(amount))))

    async def compare_and_set(self, old: int, new: int, *, fence: Fence | None = None) -> bool:
        expected: list[bytes | None] = [_ANYTHING.encode(as_int64(old))] if old else [None, _ZERO]
        return await self._swap(_THE_KEY, expected, _ANYTHING.encode(as_int64(new)), None, fence)


class AsyncReference(_Watched[T]):
    """One value, None at first. Reads are never stale; cut off from the majority, calls fail."""

    KIND = "reference"

    async def get(self) -> T | None:
        value = await self._get(_THE_KEY)
        return None if value is None else self._values.decode(value)

    async def set(self, value: T | None, *, fence: Fence | None = None) -> None:
        await self._put([(_THE_KEY, None if value is None else self._values.encode(value))], None, fence)

    async def compare_and_set(self, old: T | None, new: T | None, *, fence: Fence | None = None) -> bool:
        value = None if new is None else self._values.encode(new)
        return await self._replace(_THE_KEY, old, value, None, fence)


class AsyncSet(_Table, Generic[T]):
    """Reads are never stale; cut off from the majority, calls fail."""

    KIND = "set"

    def __init__(self, spaces: Spaces, name: str, type: Any) -> None:
        super().__init__(spaces, name)
        self._members: KeyCodec[T] = KeyCodec(type, "member")

    async def add(self, member: T, *, ttl: Duration | None = None, fence: Fence | None = None) -> bool:
        """Returns whether it is new. If it is not, it still gets this `ttl`, or with none lasts."""
        return not await self._put([(self._members.encode(member), _PRESENT)], ttl, fence)

    async def discard(self, member: T, *, fence: Fence | None = None) -> bool:
        """Returns whether it was there."""
        return bool(await self._put([(self._members.encode(member), None)], None, fence))

    async def contains(self, member: T) -> bool:
        return await self._get(self._members.encode(member)) is not None

    async def members(self) -> set[T]:
        """A large set is read in pages, between which it may change."""
        try:
            return {self._members.decode(key) async for key, _ in self._items()}
        except TypeError as error:
            raise WrongType(f"the members cannot form a set; give a hashable `type`: {error}") from None

    async def size(self) -> int:
        return await self._size()


class AsyncMap(_Watched[T]):
    """Reads are never stale, unless a near cache is asked for. Cut off from the majority, calls fail."""

    KIND = "map"

    def __init__(self, spaces: Spaces, name: str, type: Any, key_type: Any, near_cache: int) -> None:
        super().__init__(spaces, name, type, key_type)
        self._near_entries = (
            DEFAULT_NEAR_ENTRIES if near_cache is True else as_natural("near_cache", near_cache)
        )

    async def get(self, key: Any, default: Any = None) -> Any:
        encoded = self._keys.encode(key)
        if self._near_entries:
            near = self.spaces.session().part(NearCache, f"{self.spaces.name}/{self.name}")
            value = await near.get(encoded, self._near_entries)
        else:
            value = await self._get(encoded)
        return default if value is None else self._values.decode(value)

    async def get_many(self, keys: Iterable[Any]) -> dict[Any, T]:
        """The values of those that are there. Very many are read in pages, between which they may change."""
        given = {self._keys.encode(key): key for key in _as_keys(keys)}
        found: dict[Any, T] = {}
        for some in in_requests(list(given), len):
            while some:
                values = await self.spaces.port().read(o.Get(self.name, "map", some))
                found |= {given[k]: self._values.decode(v) for k, v in zip(some, values, strict=False) if v}
                some = some[len(values) :]
        return found

    async def put(
        self, key: Any, value: T, *, ttl: Duration | None = None, fence: Fence | None = None
    ) -> None:
        """With `ttl`, in seconds, the key goes by itself. A stale `fence` raises LockLost."""
        await self.spaces.port().store(
            self._op([(self._keys.encode(key), self._values.encode(value))], ttl, fence)
        )

    async def put_many(
        self,
        items: Mapping[Any, T] | Iterable[tuple[Any, T]],
        *,
        ttl: Duration | None = None,
        fence: Fence | None = None,
    ) -> None:
        """All are checked first. Up to 256 KiB of them are put as one."""
        pairs = items.items() if isinstance(items, Mapping) else items
        encoded: list[tuple[bytes, bytes | None]] = [
            (self._keys.encode(k), self._values.encode(v)) for k, v in pairs
        ]
        for some in in_requests(encoded, lambda item: len(item[0]) + len(item[1] or b"")):
            await self.spaces.port().store(self._op(some, ttl, fence))

    async def delete(self, key: Any, *, fence: Fence | None = None) -> bool:
        """Returns whether it was there."""
        return bool(await self._put([(self._keys.encode(key), None)], None, fence))

    async def delete_many(self, keys: Iterable[Any], *, fence: Fence | None = None) -> int:
        """Returns how many were there. Up to 256 KiB of them are deleted as one."""
        requests = in_requests([self._keys.encode(key) for key in _as_keys(keys)], len)
        return sum([await self._put([(key, None) for key in some], None, fence) for some in requests])

    async def put_if_absent(
        self, key: Any, value: T, *, ttl: Duration | None = None, fence: Fence | None = None
    ) -> bool:
        """Returns whether it was put."""
        return await self._swap(self._keys.encode(key), [None], self._values.encode(value), ttl, fence)

    async def compare_and_set(
        self, key: Any, old: T | None, new: T, *, ttl: Duration | None = None, fence: Fence | None = None
    ) -> bool:
        """An `old` of None also stands for a key that is not there."""
        return await self._replace(self._keys.encode(key), old, self._values.encode(new), ttl, fence)

    async def items(self) -> AsyncIterator[tuple[Any, T]]:
        """In pages, and in no useful order. A key that is there all along comes exactly once."""
        async for key, value in self._items():
            yield self._keys.decode(key), self._values.decode(value)

    async def size(self) -> int:
        return await self._size()

    def follower(self) -> AsyncHold:
        """For `async with`. Give what it yields to `changes`; `wait_for_followers` then waits for you."""
        return self._followers().hold()

    async def changes(
        self,
        start: int,
        *,
        prefixes: Iterable[str] | None = None,
        follower: Held[Any] | None = None,
        wait: bool = True,
    ) -> Changes:
        """A page of the changes from a position on. With `wait`, it waits up to a second for some.

        With `prefixes`, only those of str keys that begin with one. A `follower` thereby says that it has
        dealt with the changes before `start`; it keeps to the same prefixes while it holds.
        """
        call = o.Watch(
            self.name,
            "map",
            as_natural("start", start),
            _as_prefixes(prefixes),
            self.spaces.fence(follower),
            wait,
        )
        reply: o.Changes = await self.spaces.get().wait(call)
        return Changes([self._change(*change) for change in reply.changes], reply.next, reply.more)

    async def wait_for_followers(self, keys: Iterable[Any], timeout: float | None = None) -> None:
        """Until each follower of these keys has dealt with their changes so far, or has lost its lease."""
        async with asyncio.timeout(as_timeout(timeout)):
            for some in in_requests([self._keys.encode(key) for key in _as_keys(keys)], len):
                while not await self.spaces.get().wait(o.AwaitFollowers(self.name, some)):
                    pass

    def _followers(self) -> AsyncSemaphore:
        return AsyncSemaphore(self.spaces, self.name + o.FOLLOWERS_SUFFIX, MAX_FOLLOWERS)


def _as_keys(keys: Iterable[Any]) -> Iterable[Any]:
    return keys if isinstance(keys, Mapping) else as_many(keys)


def _as_prefixes(prefixes: Iterable[str] | None) -> tuple[bytes, ...] | None:
    if prefixes is None:
        return None
    given = [prefixes] if isinstance(prefixes, str) else list(prefixes)
    if not all(isinstance(prefix, str) for prefix in given):
        raise WrongType("a prefix is a str")
    encoded = tuple(prefix.encode(errors="surrogatepass") for prefix in given)
    if len(encoded) > o.MAX_PREFIXES or any(len(prefix) > o.MAX_KEY_BYTES for prefix in encoded):
        raise TooLarge(f"give at most {o.MAX_PREFIXES} prefixes, of at most {o.MAX_KEY_BYTES} bytes")
    return encoded


class Counter(Face[AsyncCounter]):
    __doc__ = AsyncCounter.__doc__
    get = blocking(AsyncCounter.get)
    set = blocking(AsyncCounter.set)
    add = blocking(AsyncCounter.add)
    compare_and_set = blocking(AsyncCounter.compare_and_set)


class _WatchedFace(Face[T]):
    def watch(self, start: int | None = None) -> Watch:
        """Every change from now on, or from an earlier change's position or one that `position` gave."""
        handle: Any = self._handle
        return Watch(lambda: handle.watch(start), self._run)

    position = blocking(_Watched[Any].position)


class Reference(_WatchedFace[AsyncReference[T]]):
    __doc__ = AsyncReference.__doc__
    get = blocking(AsyncReference[Any].get)
    set = blocking(AsyncReference[Any].set)
    compare_and_set = blocking(AsyncReference[Any].compare_and_set)


class Set(Face[AsyncSet[T]]):
    __doc__ = AsyncSet.__doc__
    add = blocking(AsyncSet[Any].add)
    discard = blocking(AsyncSet[Any].discard)
    contains = __contains__ = blocking(AsyncSet[Any].contains)
    members = blocking(AsyncSet[Any].members)
    size = blocking(AsyncSet[Any].size)


class Map(_WatchedFace[AsyncMap[T]]):
    __doc__ = AsyncMap.__doc__
    get = blocking(AsyncMap[Any].get)
    get_many = blocking(AsyncMap[Any].get_many)
    put = blocking(AsyncMap[Any].put)
    put_many = blocking(AsyncMap[Any].put_many)
    delete = blocking(AsyncMap[Any].delete)
    put_if_absent = blocking(AsyncMap[Any].put_if_absent)
    compare_and_set = blocking(AsyncMap[Any].compare_and_set)
    size = blocking(AsyncMap[Any].size)
    delete_many = blocking(AsyncMap[Any].delete_many)
    changes = blocking(AsyncMap[Any].changes)
    wait_for_followers = blocking(AsyncMap[Any].wait_for_followers)

    def follower(self) -> Hold:
        """For `with`. Give what it yields to `changes`; `wait_for_followers` then waits for you."""
        return Semaphore(self._handle._followers(), self._run).hold()

    def items(self) -> Iterator[tuple[Any, T]]:
        """In pages, and in no useful order. A key that is there all along comes exactly once."""
        return in_steps(self._handle.items(), self._run)
