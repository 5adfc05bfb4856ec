"""Memory that connections share."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

Holder = TypeVar("Holder")


class Allowance(Generic[Holder]):
    """A number of bytes, granted in the order asked. Each holder has one claim at a time."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0
        self._held: dict[Holder, tuple[int, float]] = {}  # size, and since when
        self._waiting: dict[Holder, tuple[int, Callable[[], None]]] = {}

    def holds(self, holder: Holder) -> bool:
        return holder in self._held

    def request(self, holder: Holder, size: int, granted: Callable[[], None]) -> bool:
        """Whether the holder has the bytes now. If not, `granted` is called when it does."""
        if holder not in self._held:
            if self._waiting or not self._fits(size):
                self._waiting[holder] = (size, granted)
                return False
            self.charge(holder, size)
        return True

    def charge(self, holder: Holder, size: int) -> None:
        """Count bytes that are in use already, whether or not they fit."""
        before, since = self._held.get(holder) or (0, asyncio.get_running_loop().time())
        self._held[holder] = (size, since)
        self._used += size - before

    def release(self, holder: Holder) -> None:
        self._waiting.pop(holder, None)
        self._used -= self._held.pop(holder, (0, 0))[0]
        while self._waiting:
            waiter, (size, granted) = next(iter(self._waiting.items()))
            if not self._fits(size):
                break
            del self._waiting[waiter]
            self.charge(waiter, size)
            asyncio.get_running_loop().call_soon(granted)

    def hoarders(self, seconds: float) -> list[Holder]:
        """Those who have held their bytes this long, if others are waiting."""
        before = asyncio.get_running_loop().time() - seconds
        return (
            [holder for holder, (_, since) in self._held.items() if since <= before] if self._waiting else []
        )

    def _fits(self, size: int) -> bool:
        return not self._used or self._used + size <= self._limit
