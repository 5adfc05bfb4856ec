"""The consensus box of a cluster: the order's head and its latest cuts, in etcd.

A cut is committed by one compare-and-swap on the head. That alone decides which cut comes next, so
safety never depends on who believes itself to be the sequencer. (A single server's box is its journal.)
"""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec

from plait.errors import Corrupt, Invalid
from plait.ordering.cut import Cut
from plait.runtime.keyvalues import KeyValues

FORMAT_VERSION = 2  # of the cuts too, and so of what a member must understand
CUTS_PER_READ = 1000
MAX_WRITE_BYTES = 768 << 10  # etcd takes 1.5 MiB, and 128 operations, in one request
MAX_WRITE_KEYS = 100

_PREFIX, _PAST_PREFIX = b"plait/", b"plait0"
_HEAD = _PREFIX + b"head"
_SERVERS = _PREFIX + b"servers"
_RESTORING = -1
_encode = msgspec.msgpack.Encoder().encode

T = TypeVar("T")


class _Versioned(msgspec.Struct, array_like=True, frozen=True):
    version: int


class BoxHead(_Versioned, frozen=True):
    cluster_id: str
    cut: int
    id: int


class Box:
    """Calls raise Unavailable if etcd does not answer, and a write may then still take effect."""

    def __init__(self, store: KeyValues) -> None:
        self._store = store

    async def refuse_foreign_keys(self) -> None:
        for start, end in ((b"\0", _PREFIX), (_PAST_PREFIX, None)):
            for key, _ in await self._store.range(start, end, 1):
                raise Invalid(
                    f"etcd holds someone else's keys, such as {key[:80]!r}; Plait compacts its etcd,"
                    " which would harm them, so give it one of its own"
                )

    async def head(self) -> BoxHead | None:
        """A linearizable read."""
        value = await self._get(_HEAD)
        if value is None:
            return None
        if (version := _decode(value, _Versioned).version) > FORMAT_VERSION:
            raise Corrupt(
                f"etcd is in format {version}, and this Plait reads {FORMAT_VERSION}; upgrade Plait"
            )
        return _decode(value, BoxHead)

    async def upgrade(self, head: BoxHead) -> bool:
        """Whether the head was still this one. From then on, no older release can commit a cut or join."""
        return await self._store.swap(
            _HEAD, _encode(head), {_HEAD: _head(head.cluster_id, head.cut, head.id)}
        )

    async def addresses(self) -> list[str]:
        """Where a new server can find the others."""
        value = await self._get(_SERVERS)
        return [] if value is None else _decode(value, list[str])

    async def cuts_after(self, number: int, through: int) -> list[Cut]:
        """Some of the cuts that it still holds, in order. Pruning leaves gaps.

        `through` must not be past the head, where a restore that was given up may have left some.
        """
        pairs = await self._store.range(_key(number + 1), _key(through + 1), CUTS_PER_READ)
        return [_decode(value, Cut) for _, value in pairs]

    async def commit(
        self, cluster_id: str, cut: Cut, addresses: list[str] | None, *, first: bool = False
    ) -> bool:
        """Whether the cut was next. The `first` needs an empty box."""
        puts = {_HEAD: _head(cluster_id, cut.number, cut.id), _key(cut.number): _encode(cut)}
        if addresses is not None:
            puts[_SERVERS] = _encode(addresses)
        return await self._store.swap(
            _HEAD, None if first else _head(cluster_id, cut.number - 1, cut.previous), puts
        )

    async def prune(self, through: int, kept: Iterable[range]) -> None:
        start = 0
        for span in [*sorted(kept, key=lambda span: span.start), range(through + 1, through + 1)]:
            if start < min(span.start, through + 1):
                await self._store.delete(_key(start), _key(min(span.start, through + 1)))
            start = max(start, span.stop)
        await self._store.compact()

    async def restore(
        self, found: BoxHead | None, head: BoxHead, cuts: Sequence[Cut], addresses: list[str]
    ) -> bool:
        """Replace what the box holds, unless its head is no longer the one `found`."""
        fence = _head(head.cluster_id, _RESTORING, head.id)  # meanwhile no cut can be committed
        if not await self._store.swap(_HEAD, _encode(found) if found else None, {_HEAD: fence}):
            return False
        # A delete cannot be fenced and may land late, so it spares every cut that is or will be needed.
        start = 0
        for number in [*sorted(cut.number for cut in cuts), head.cut + 1]:
            if start < number:
                await self._store.delete(_key(start), _key(number))
            start = number + 1
        puts: dict[bytes, bytes] = {}
        for cut in cuts:
            value = _encode(cut)
            if puts and (
                len(puts) == MAX_WRITE_KEYS or sum(map(len, puts.values())) + len(value) > MAX_WRITE_BYTES
            ):
                await self._store.swap(_HEAD, fence, puts)
                puts = {}
            puts[_key(cut.number)] = value
        return await self._store.swap(
            _HEAD, fence, {**puts, _SERVERS: _encode(addresses), _HEAD: _encode(head)}
        )

    async def _get(self, key: bytes) -> bytes | None:
        pairs = await self._store.range(key, key + b"\0", 1)
        return pairs[0][1] if pairs else None


def _key(cut: int) -> bytes:
    return b"%scuts/%020d" % (_PREFIX, cut)


def _head(cluster_id: str, cut: int, cut_id: int) -> bytes:
    return _encode(BoxHead(FORMAT_VERSION, cluster_id, cut, cut_id))


def _decode(value: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(value, type=kind)
    except msgspec.DecodeError as error:
        raise Corrupt(f"etcd holds a value that this Plait cannot read: {error}") from None
