"""The available counter."""

from plait.available import messages as m
from plait.available.causality import time_of
from plait.client.available.handle import Handle
from plait.client.objects.faces import Face, blocking
from plait.client.objects.values import as_int64
from plait.clocks.vector import VectorTime

_NOTHING = VectorTime()


class AsyncAvailableCounter(Handle):
    """Counts on both sides of a partition, and sums up after it. Even without one, a read may lag briefly."""

    KIND = "counter"

    async def add(self, amount: int = 1) -> int:
        """Returns the value as now known. It is never sent twice: a lost reply raises OutcomeUnknown."""
        return self._view().count(await self._call(m.Add(self._to_write, as_int64(amount))))

    async def get(self) -> int:
        """It includes every addition that this client has seen before, whichever server answers."""
        return self._view().count(await self._call(m.Get(self._to_read, b"", _NOTHING)))

    async def clear(self) -> None:
        """Set it to 0 and free its name. A server that adds to it meanwhile keeps all of its own share."""
        view = self._view()
        view.count(await self._call(m.Remove(self._to_write, [b""], None, time_of(view.shares))))


class AvailableCounter(Face[AsyncAvailableCounter]):
    __doc__ = AsyncAvailableCounter.__doc__

    add = blocking(AsyncAvailableCounter.add)
    get = blocking(AsyncAvailableCounter.get)
    clear = blocking(AsyncAvailableCounter.clear)
    accept_older = blocking(AsyncAvailableCounter.accept_older)
