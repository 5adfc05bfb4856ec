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
        self._held: dict[Holder, int] = {}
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
        self._used += size - self._held.get(holder, 0)
        self._held[holder] = size

    def release(self, holder: Holder) -> None:
        self._waiting.pop(holder, None)
        self.refund(holder)

    def waits(self, holder: Holder) -> bool:
        return holder in self._waiting

    def refund(self, holder: Holder) -> None:
        """Give back the holder's bytes. If it is waiting for more, it keeps its place."""
        self._used -= self._held.pop(holder, 0)
        while self._waiting:
            waiter, (size, granted) = next(iter(self._waiting.items()))
            if not self._fits(size):
                break
            del self._waiting[waiter]
            self.charge(waiter, size)
            asyncio.get_running_loop().call_soon(granted)

    def in_the_way(self) -> list[Holder]:
        """The holders, if others are waiting."""
        return list(self._held) if self._waiting else []

    def _fits(self, size: int) -> bool:
        return not self._used or self._used + size <= self._limit
