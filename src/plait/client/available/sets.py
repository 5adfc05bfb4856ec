"""The available set."""

from collections.abc import Callable, Iterable
from typing import Any

from plait.available import messages as m
from plait.available.causality import is_live
from plait.client.available.handle import Handle, Protect, chunks
from plait.client.objects.faces import Face, blocking
from plait.client.objects.values import KeyCodec, as_many
from plait.client.session import Session
from plait.errors import WrongType


class AsyncAvailableSet(Handle):
    """Works on both sides of a partition, and an add beats a concurrent discard. Reads may always lag."""

    KIND = "set"

    def __init__(
        self, session: Callable[[], Session], name: str, type: Any, min_servers: int, protect: Protect
    ) -> None:
        super().__init__(session, name, min_servers, protect)
        self._members: KeyCodec[Any] = KeyCodec(type, "member")

    async def add(self, member: Any) -> None:
        await self.add_many([member])

    async def add_many(self, members: Iterable[Any]) -> None:
        """It is not atomic, but a member that cannot be stored is found before any is sent."""
        keys, view = list(map(self._members.encode, as_many(members))), self._view()
        for chunk in chunks(keys):
            view.note(await self._call(m.Insert(self._to_write, chunk)))

    async def discard(self, member: Any) -> None:
        """Undo the adds that the server has seen."""
        await self.discard_many([member])

    async def discard_many(self, members: Iterable[Any]) -> None:
        await self._remove(list(map(self._members.encode, as_many(members))))

    async def contains(self, member: Any) -> bool:
        key, view = self._members.encode(member), self._view()
        return is_live(view.note(await self._call(m.Get(self._to_read, key, view.needs.time))).cells[0])

    async def members(self) -> set[Any]:
        """A large set comes in pages, and may change between them."""
        members: set[Any] = set()
        async for page in self._pages():
            try:
                members.update(map(self._members.decode, page.keys))
            except TypeError as error:
                raise WrongType(f"the members cannot be read as that type: {error}") from None
        return members

    async def clear(self) -> None:
        """Discard every member. An empty set frees its name."""
        async for page in self._pages():
            await self._remove(list(page.keys))


class AvailableSet(Face[AsyncAvailableSet]):
    __doc__ = AsyncAvailableSet.__doc__

    add = blocking(AsyncAvailableSet.add)
    add_many = blocking(AsyncAvailableSet.add_many)
    discard = blocking(AsyncAvailableSet.discard)
    discard_many = blocking(AsyncAvailableSet.discard_many)
    contains = __contains__ = blocking(AsyncAvailableSet.contains)
    members = blocking(AsyncAvailableSet.members)
    clear = blocking(AsyncAvailableSet.clear)
    accept_older = blocking(AsyncAvailableSet.accept_older)
