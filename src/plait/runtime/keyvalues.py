"""What Plait asks of etcd."""

from collections.abc import Mapping
from typing import Protocol


class KeyValues(Protocol):
    """A linearizable store. Every call ends within a few seconds, and none is retried here.

    A call that gets no answer raises Unavailable with the layer "consensus"; a write may then still
    take effect, at any later time. A refused login or certificate raises Denied if no call has ever
    succeeded. After that the settings are known to be right, and a refusal is one more outage.
    """

    async def range(self, start: bytes, end: bytes | None, limit: int) -> list[tuple[bytes, bytes]]:
        """The first `limit` keys and values from `start` up to `end`, or with no upper bound."""

    async def swap(self, key: bytes, expected: bytes | None, puts: Mapping[bytes, bytes]) -> bool:
        """Make all the puts at once if `key` holds `expected` (None: is absent). Returns whether it did."""

    async def delete(self, start: bytes, end: bytes) -> None: ...

    async def compact(self) -> None:
        """Drop the history of overwritten and deleted keys."""

    async def close(self) -> None: ...
