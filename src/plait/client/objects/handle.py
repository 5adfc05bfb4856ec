"""What every handle has: its name, and a way to its namespace."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Protocol

from plait.client.objects.claim import Held
from plait.client.objects.space import Space
from plait.client.objects.values import as_name
from plait.client.session import Session
from plait.client.values import as_natural
from plait.errors import Invalid, WrongType
from plait.wire import objects as o

Fence = Held[Any] | int
Duration = float | timedelta


class Port(Protocol):
    """Where a table's ops go: to the namespace, or into a transaction."""

    def read(self, op: o.Read, /) -> Awaitable[Any]: ...
    def store(self, op: o.Put, /) -> Awaitable[Any]: ...
    def put(self, op: o.Put, /) -> Awaitable[Any]: ...
    def swap(self, op: o.Swap, /) -> Awaitable[Any]: ...
    def add(self, op: o.Add, /) -> Awaitable[Any]: ...


class Spaces:
    """Finds a namespace's `Space` anew for each call, since a forked child has its own."""

    def __init__(self, session: Callable[[], Session], name: str) -> None:
        self.session = session
        self.name = name
        self.last: Space | None = None  # that `get` gave

    def get(self) -> Space:
        self.last = space = self.session().part(Space, self.name)
        return space

    def port(self) -> Port:
        return self.session().part(Space, self.name)

    def fence(self, fence: Fence | None) -> int | None:
        if not isinstance(fence, Held):
            return None if fence is None else as_natural("fence", fence)
        if fence.namespace != self.name:
            raise Invalid(f"a lock of namespace {fence.namespace!r} cannot fence a write in {self.name!r}")
        fence._told = True  # if it is stale, the write says so
        return fence.fence


class Handle:
    def __init__(self, spaces: Spaces, name: str) -> None:
        self.spaces = spaces
        self.name = as_name(name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} in namespace {self.spaces.name!r}>"


def as_count(name: str, count: int) -> int:
    if not as_natural(name, count):
        raise Invalid(f"{name} must be at least 1")
    return int(count)


def as_ttl_ms(ttl: Duration | None) -> int | None:
    if ttl is None:
        return None
    if not isinstance(ttl, int | float | timedelta):
        raise WrongType(f"ttl is a number of seconds or a timedelta, not {type(ttl).__name__}")
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if not 0 < seconds < 1 << 40:
        raise Invalid(f"a ttl of {seconds} seconds is out of range")
    return max(1, round(1000 * seconds))
