"""Merge policies. Servers keep every concurrent value, and the reader's client chooses among them."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from plait.available.causality import Dot, Version
from plait.clocks.hybrid import HybridTime
from plait.errors import Conflict

PolicyName = Literal["keep_all", "latest", "put_if_absent", "larger_side"]
Merge = PolicyName | Callable[[list[Any]], Any]


class Siblings(list[Any]):
    """The different values that concurrent writes left under one key, oldest first."""

    def __init__(self, values: Iterable[Any] = (), dots: Iterable[Dot] = ()) -> None:
        super().__init__(values)
        self.dots = list(dots)


class ConcurrentValues(Conflict):
    """A key of a `keep_all` map has several `values`. The next put of this client replaces them all."""

    def __init__(self, message: str, key: Any = None, values: Siblings | None = None) -> None:
        super().__init__(message)
        self.key = key
        self.values = values or Siblings()


def age(version: Version) -> tuple[HybridTime, Dot]:
    return version.stamp or HybridTime(0), version.dot


# Each is given a key's versions, oldest first.
CHOICES: dict[str, Callable[[list[Version]], Version]] = {
    "latest": lambda versions: versions[-1],
    "put_if_absent": lambda versions: versions[0],
    "larger_side": lambda versions: max(reversed(versions), key=lambda version: version.side),
}
