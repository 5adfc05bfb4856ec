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
        self._idle: set[object] = set()  # not used since the last `forget_idle`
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
        self._idle.discard(key)
        while self._bytes > self._limit_bytes:
            self._evict()
        return part

    def forget(self, key: object) -> None:
        if (part := self._parts.pop(key, None)) is not None:
            self._bytes -= part.memory_bytes + _SLOT_BYTES

    def forget_idle(self) -> None:
        """The rows that were not used since the last call. Directories stay, as every search needs them."""
        for key in self._idle:
            self.forget(key)
        self._idle = {key for key, part in self._parts.items() if isinstance(part, ClosedIndex)}

    def _evict(self) -> None:
        self.forget(next(iter(self._parts)))
