"""The available counter."""

import operator

from plait.available import messages as m
from plait.available.causality import time_of
from plait.client.available.handle import Handle
from plait.client.objects.faces import Face, blocking
from plait.clocks.vector import VectorTime
from plait.errors import Invalid, WrongType

_NOTHING = VectorTime()


class AsyncAvailableCounter(Handle):
    """Counts on both sides of a partition, and sums up after it. Even without one, a read may lag briefly."""

    KIND = "counter"

    async def add(self, amount: int = 1) -> int:
        """Returns the value as now known. It is never sent twice: a lost reply raises OutcomeUnknown."""
        try:
            amount = int(operator.index(amount))
        except TypeError:
            raise WrongType(f"a counter adds an int, not {type(amount).__name__}") from None
        if not -m.COUNTER_LIMIT <= amount < m.COUNTER_LIMIT:
            raise Invalid("the amount would overflow the counter, which has 64 bits")
        return self._view().count(await self._call(m.Add(self._to_write, amount)))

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
