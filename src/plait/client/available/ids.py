"""Flake ids, which a client takes from its server in blocks."""

import asyncio
import os
from collections.abc import Callable, Iterator
from itertools import chain, starmap

from plait.available import messages as m
from plait.client.available.courier import Courier
from plait.client.objects.faces import Face
from plait.client.objects.values import as_name
from plait.client.session import Session
from plait.errors import Corrupt

FIRST_BLOCK_IDS = 64
BLOCK_LIFE_MS = 1000  # what is left of an older block is dropped, so that ids stay close to the time


class _Supply:
    def __init__(self, session: Session, name: str) -> None:
        self._courier = session.part(Courier, "")
        self._now_ms = session.options.runtime.now_ms
        self._pid = os.getpid()
        self._refilling = asyncio.Lock()
        self._block: tuple[Iterator[int], int] = (iter(()), 0)  # with when it came
        self._size = FIRST_BLOCK_IDS

    def take(self) -> int | None:
        """Any thread may call it, since the iterator runs no Python code."""
        ids, since_ms = self._block
        if abs(self._now_ms() - since_ms) > BLOCK_LIFE_MS or os.getpid() != self._pid:
            return None
        return next(ids, None)

    async def refill(self) -> int:
        async with self._refilling:
            if (id := self.take()) is not None:
                return id
            brisk = abs(self._now_ms() - self._block[1]) <= BLOCK_LIFE_MS
            wanted = 4 * self._size if brisk else self._size // 2
            self._size = min(max(wanted, FIRST_BLOCK_IDS), m.MAX_IDS_PER_BLOCK)
            result, _ = await self._courier.call(m.TakeIds(self._size))
            ids = chain(*starmap(range, result.ids))
            if (id := next(ids, None)) is None:
                raise Corrupt("the server's block of ids is empty")
            self._block = (ids, self._now_ms())
            return id


class AsyncIds:
    """Unique 63-bit ids, roughly in time order. They keep coming on both sides of a partition."""

    def __init__(self, session: Callable[[], Session], name: str) -> None:
        self.name = as_name(name)
        self._session = session
        self._supply: _Supply | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    async def next(self) -> int:
        supply = self._supply = self._session().part(_Supply, "")
        return await supply.refill() if (id := supply.take()) is None else id


class Ids(Face[AsyncIds]):
    __doc__ = AsyncIds.__doc__

    def next(self) -> int:
        supply = self._handle._supply
        id: int | None = supply.take() if supply else None
        return int(self._run(self._handle.next)) if id is None else id
