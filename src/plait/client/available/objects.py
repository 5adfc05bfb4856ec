"""`log.available`: makes the handles."""

import builtins
from collections.abc import Callable
from typing import Any

from plait.available import messages as m
from plait.client.available.counters import AsyncAvailableCounter, AvailableCounter
from plait.client.available.courier import Courier
from plait.client.available.handle import Protect
from plait.client.available.maps import AsyncAvailableMap, AvailableMap
from plait.client.available.policies import Merge
from plait.client.available.sets import AsyncAvailableSet, AvailableSet
from plait.client.objects.faces import Face, blocking
from plait.client.session import Session


class AsyncAvailable:
    """Objects that work on both sides of a partition, and without etcd, and converge afterwards.

    With `min_servers`, a handle's calls need a server that is in touch with so many, itself included.
    `protect` says which calls: "writes", "reads" or "both".
    """

    def __init__(self, session: Callable[[], Session]) -> None:
        self._session = session

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def counter(self, name: str, *, min_servers: int = 1, protect: Protect = "both") -> AsyncAvailableCounter:
        return AsyncAvailableCounter(self._session, name, min_servers, protect)

    def set(
        self, name: str, *, type: Any = Any, min_servers: int = 1, protect: Protect = "both"
    ) -> AsyncAvailableSet:
        return AsyncAvailableSet(self._session, name, type, min_servers, protect)

    def map(
        self,
        name: str,
        *,
        merge: Merge = "keep_all",
        type: Any = Any,
        key_type: Any = Any,
        min_servers: int = 1,
        protect: Protect = "both",
    ) -> AsyncAvailableMap:
        """`merge` is "keep_all", "latest", "put_if_absent", "larger_side", or a function of the values."""
        return AsyncAvailableMap(self._session, name, merge, (key_type, type), min_servers, protect)

    async def list(self) -> builtins.list[m.AvailableInfo]:
        """By name, as the server that answers has them."""
        result, _ = await self._session().part(Courier, "").call(m.ListObjects())
        return list(result.objects)


class Available(Face[AsyncAvailable]):
    __doc__ = AsyncAvailable.__doc__

    def counter(self, name: str, *, min_servers: int = 1, protect: Protect = "both") -> AvailableCounter:
        return AvailableCounter(
            self._handle.counter(name, min_servers=min_servers, protect=protect), self._run
        )

    def set(
        self, name: str, *, type: Any = Any, min_servers: int = 1, protect: Protect = "both"
    ) -> AvailableSet:
        return AvailableSet(
            self._handle.set(name, type=type, min_servers=min_servers, protect=protect), self._run
        )

    def map(
        self,
        name: str,
        *,
        merge: Merge = "keep_all",
        type: Any = Any,
        key_type: Any = Any,
        min_servers: int = 1,
        protect: Protect = "both",
    ) -> AvailableMap:
        handle = self._handle.map(
            name, merge=merge, type=type, key_type=key_type, min_servers=min_servers, protect=protect
        )
        return AvailableMap(handle, self._run)

    list = blocking(AsyncAvailable.list)
