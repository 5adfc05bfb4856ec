"""The indexes that are in memory, for all of a server's stores together."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from plait.storage.index import ClosedIndex, Directory

_SLOT_BYTES = 1024

Part = Directory | ClosedIndex


class IndexCache:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._parts: OrderedDict[object, Part] = OrderedDict()  # least recently used first
        self._bytes = 0
        self._loading = asyncio.Lock()

    async def get(self, key: object, load: Callable[[], Awaitable[Part]]) -> Part:
        part = self._parts.get(key)
        if part is None:
            async with self._loading:
                part = self._parts.get(key)
                if part is None:
                    part = self._parts[key] = await load()
                    self._bytes += part.memory_bytes + _SLOT_BYTES
        self._parts.move_to_end(key)
        while self._bytes > self._limit_bytes:
            self._evict()
        return part

    def forget(self, key: object) -> None:
        if (part := self._parts.pop(key, None)) is not None:
            self._bytes -= part.memory_bytes + _SLOT_BYTES

    def _evict(self) -> None:
        self.forget(next(iter(self._parts)))
