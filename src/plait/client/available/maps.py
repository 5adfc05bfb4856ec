"""The available map."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from plait.available import messages as m
from plait.available.causality import Cell, Dot, Version
from plait.client.available.handle import Handle, Protect
from plait.client.available.policies import CHOICES, ConcurrentValues, Merge, Siblings, age
from plait.client.objects.faces import Face, blocking
from plait.client.objects.values import Codec, KeyCodec
from plait.client.session import Session
from plait.errors import Invalid, WrongType

REMEMBERED_KEYS = 200_000

T = TypeVar("T")


class _Entry(NamedTuple):
    """A key as a read found it."""

    key: bytes
    versions: list[Version]  # those that have values, oldest first
    outdated: list[Dot]  # what the process had seen until then


class _Observed:
    """For the keys that a process used last, the values that it has read or written."""

    def __init__(self, session: Session, name: str) -> None:
        self._dots: OrderedDict[tuple[str, bytes], list[Dot]] = OrderedDict()

    def get(self, name: str, key: bytes) -> list[Dot] | None:
        return self._dots.get((name, key))

    def set(self, name: str, key: bytes, dots: list[Dot]) -> None:
        self._dots[name, key] = dots
        self._dots.move_to_end((name, key))
        if len(self._dots) > REMEMBERED_KEYS:
            self._dots.popitem(last=False)

    def replace(self, name: str, key: bytes, old: list[Dot], new: list[Dot]) -> None:
        """Other tasks may have written meanwhile."""
        gone = {*old, *new}
        self.set(name, key, [dot for dot in self.get(name, key) or () if dot not in gone] + new)


class AsyncAvailableMap(Handle):
    """Works on both sides of a partition, and `merge` settles concurrent writes. Reads may always lag.

    Under "keep_all" or a function, a put replaces only the values that this client has read or written.
    Under "latest", "put_if_absent" and "larger_side", it replaces all that its server has.
    """

    KIND = "map"

    def __init__(
        self,
        session: Callable[[], Session],
        name: str,
        merge: Merge,
        types: tuple[Any, Any],
        min_servers: int,
        protect: Protect,
    ) -> None:
        super().__init__(session, name, min_servers, protect)
        if not (callable(merge) or merge in ("keep_all", *CHOICES)):
            names = ", ".join(map(repr, ("keep_all", *CHOICES)))
            raise Invalid(f"merge is {names} or a function, not {merge!r:.100}")
        self._function = merge if callable(merge) else None
        self._choose = None if callable(merge) else CHOICES.get(merge)
        self._keys: KeyCodec[Any] = KeyCodec(types[0])
        self._values: Codec[Any] = Codec(types[1], m.MAX_VALUE_BYTES)

    async def get(self, key: Any, default: Any = None) -> Any:
        """Under "keep_all", it raises ConcurrentValues if the key has several."""
        return await self._read(key, lambda versions: self._merged(key, versions) if versions else default)

    async def get_all(self, key: Any) -> Siblings:
        """The key's values before any merge: none, one, or several that are concurrent."""
        return await self._read(key, self._siblings)

    async def put(self, key: Any, value: Any, *, replacing: Siblings | None = None) -> None:
        """With `replacing`, from `get_all`, it replaces just those, whatever else has been read since."""
        data, encoded = self._keys.encode(key), self._values.encode(value)
        view, dots = self._view(), self._replaced(data, replacing)
        if dots is None and not self._choose:
            dots = []
        result = view.note(await self._call(m.Put(self._to_write, data, encoded, dots, view.stamp)))
        view.note_stamp(result.stamp)
        if dots is not None and result.time:
            self._observed().replace(self._object, data, dots, list(result.time.counts.items()))

    async def delete(self, key: Any, *, replacing: Siblings | None = None) -> None:
        """Removes what a put would replace; or all that the server has, if this client never used the key."""
        data = self._keys.encode(key)
        dots = self._replaced(data, replacing)
        await self._remove([data], dots)
        if dots is not None:
            self._observed().replace(self._object, data, dots, [])

    async def items(self) -> list[tuple[Any, Any]]:
        """Each key with what `get` would return. A large map comes in pages, and may change between them."""
        return await self._everything(self._merged)

    async def all_items(self) -> list[tuple[Any, Siblings]]:
        """Each key with what `get_all` would return."""
        return await self._everything(lambda _, versions: self._siblings(versions))

    async def clear(self) -> None:
        """Delete all that the server has. An empty map frees its name."""
        async for page in self._pages():
            await self._remove([cell[0].key for cell in page.cells])

    async def _read(self, key: Any, show: Callable[[list[Version]], T]) -> T:
        data, view = self._keys.encode(key), self._view()
        result = view.note(await self._call(m.Get(self._to_read, data, view.needs.time)))
        return self._shown([self._arrived(data, result.cells[0])], lambda entry: show(entry.versions))[0]

    async def _everything(self, show: Callable[[Any, list[Version]], T]) -> list[tuple[Any, T]]:
        entries = [self._arrived(cell[0].key, cell) async for page in self._pages() for cell in page.cells]
        return self._shown(entries, lambda e: (key := self._keys.decode(e.key), show(key, e.versions)))

    def _arrived(self, key: bytes, cell: Cell) -> _Entry:
        versions = [version for version in cell if version.value is not None]
        if len(versions) > 1:
            versions.sort(key=age)
        if versions:
            self._view().note_stamp(versions[-1].stamp)
        return _Entry(key, versions, self._observed().get(self._object, key) or [])

    def _shown(self, entries: list[_Entry], show: Callable[[_Entry], T]) -> list[T]:
        """Values count as seen, and so as a put's to replace, only if they reach the caller."""
        shown = []
        for entry in entries:
            try:
                shown.append(show(entry))
            except ConcurrentValues:
                self._observe([entry])
                raise
        self._observe(entries)
        return shown

    def _observe(self, entries: list[_Entry]) -> None:
        observed = self._observed()
        for key, versions, outdated in () if self._choose else entries:
            observed.replace(self._object, key, outdated, [version.dot for version in versions])

    def _observed(self) -> _Observed:
        return self._session().part(_Observed, "")

    def _replaced(self, key: bytes, replacing: Siblings | None) -> list[Dot] | None:
        if replacing is None:
            return None if self._choose else self._observed().get(self._object, key)
        if not isinstance(replacing, Siblings):
            raise WrongType(f"replacing is what `get_all` returned, not a {type(replacing).__name__}")
        return replacing.dots

    def _siblings(self, versions: list[Version]) -> Siblings:
        distinct = dict.fromkeys(version.value or b"" for version in versions)
        return Siblings(map(self._values.decode, distinct), [version.dot for version in versions])

    def _merged(self, key: Any, versions: list[Version]) -> Any:
        if self._choose or len(versions) == 1:
            return self._values.decode((self._choose(versions) if self._choose else versions[0]).value or b"")
        values = self._siblings(versions)
        if len(values) == 1:
            return values[0]
        if self._function:
            return self._function(list(values))
        raise ConcurrentValues(
            f"key {key!r:.100} of {self._to_read} has {len(values)} concurrent values;"
            " they are in this error's `values`, and a put replaces them",
            key,
            values,
        )


class AvailableMap(Face[AsyncAvailableMap]):
    __doc__ = AsyncAvailableMap.__doc__

    get = blocking(AsyncAvailableMap.get)
    get_all = blocking(AsyncAvailableMap.get_all)
    put = blocking(AsyncAvailableMap.put)
    delete = blocking(AsyncAvailableMap.delete)
    items = blocking(AsyncAvailableMap.items)
    all_items = blocking(AsyncAvailableMap.all_items)
    clear = blocking(AsyncAvailableMap.clear)
    accept_older = blocking(AsyncAvailableMap.accept_older)
