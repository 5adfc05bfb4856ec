"""A namespace as parts of a snapshot. Taking one only copies references; it is encoded as it is read."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, starmap
from typing import Any, TypeVar, assert_never

from msgspec import Struct, msgpack

from plait.machines.objects.claims import Claim, Lease, Permits, Queue
from plait.machines.objects.namespace import Latch, Namespace, Object
from plait.machines.objects.table import Table, weight, weight_of_all
from plait.wire.objects import PermitsKind, TableKind

PART_BYTES = 256 << 10

T = TypeVar("T")


class _Part(Struct, tag=True, array_like=True, gc=False):
    pass


class _Counts(_Part):
    position: int
    deleted: dict[str, int]
    last_fence: int


class _Table(_Part):
    name: str
    kind: TableKind
    changes_from: int


class _Entries(_Part):
    name: str
    buckets: list[tuple[int, dict[bytes, bytes]]]  # by number; a large one comes in pieces


class _Deadlines(_Part):
    name: str
    items: list[tuple[bytes, int]]


class _History(_Part):
    changes: list[tuple[str, int, bytes, bytes | None]]


class _Permits(_Part):
    name: str
    kind: PermitsKind
    capacity: int


class _Idle(_Part):
    names: list[str]


class _Queue(_Part):
    name: str
    capacity: int | None
    deliveries: int


class _Items(_Part):
    name: str
    items: list[tuple[bytes, int]]


class _Latch(_Part):
    name: str
    count: int
    remaining: int


class _Leases(_Part):
    leases: list[tuple[int, int, str]]


class _Claims(_Part):
    claims: list[Claim]


_Any = (
    _Counts
    | _Table
    | _Entries
    | _Deadlines
    | _History
    | _Permits
    | _Idle
    | _Queue
    | _Items
    | _Latch
    | _Leases
    | _Claims
)
_decode = msgpack.Decoder(_Any).decode


def take(space: Namespace) -> Iterator[bytes]:
    tables, leases = space.tables, space.leases
    claimed = [found for found in space.objects.values() if isinstance(found, Permits | Queue)]
    claims = sorted((c for found in claimed for c in found.holders.values()), key=lambda c: c.fence or 0)
    claims += [claim for found in claimed for claim in found.waiters.values()]
    owners = [(lease.id, lease.ms, lease.owner) for lease in leases.all.values()]
    parts = chain(
        [_Counts(tables.position, dict(space.deleted), leases.last_fence)],
        chain.from_iterable(starmap(_parts_of, list(map(_capture, space.objects.values())))),
        map(_History, _pages(tables.history(), lambda change: weight(change[2], change[3] or b""))),
        map(_Idle, _pages(list(space.idle), len)),
        map(_Leases, _pages(owners, lambda lease: len(lease[2]))),
        map(_Claims, _pages(claims, lambda claim: weight(claim.name.encode(), claim.value))),
    )
    return map(msgpack.encode, parts)


def restore(space: Namespace, data: memoryview) -> None:
    tables, leases = space.tables, space.leases
    match part := _decode(data):
        case _Counts():
            tables.position, space.deleted = part.position, part.deleted
            leases.last_fence = part.last_fence
        case _Table():
            space.add(Table(part.name, part.kind)).changes_from = part.changes_from
        case _Entries():
            table = tables.all[part.name]
            for number, entries in part.buckets:
                table.buckets.setdefault(number, {}).update(entries)
                table.size += len(entries)
                tables.bytes += weight_of_all(entries)
        case _Deadlines():
            for key, deadline_ms in part.items:
                tables.set_deadline(tables.all[part.name], key, deadline_ms)
        case _History():
            for name, position, key, changed_to in part.changes:
                tables.remember(tables.all[name], position, key, changed_to)
        case _Permits():
            space.add(Permits(part.name, part.kind, part.capacity))
        case _Idle():
            space.idle.update(dict.fromkeys(part.names))
        case _Queue():
            queue = space.add(Queue(part.name))
            queue.capacity, queue.deliveries = part.capacity, part.deliveries
        case _Items():
            space.find(part.name, "queue").items.extend(part.items)
            space.queued_bytes += sum(weight(b"", value) for value, _ in part.items)
        case _Latch():
            space.add(Latch(part.name, part.count)).remaining = part.remaining
        case _Leases():
            leases.all.update((lease[0], Lease(*lease)) for lease in part.leases)
        case _Claims():
            for claim in part.claims:
                target = space.objects[claim.name]
                assert isinstance(target, Permits | Queue)
                leases.place(target, claim)
                if isinstance(target, Queue) and claim.fence is not None:
                    space.queued_bytes += weight(b"", claim.value)
        case _:
            assert_never(part)


def _capture(found: Object) -> tuple[_Part, Any, Any]:
    """It runs for every object in one turn of the event loop, so it does as little as it can."""
    name = found.name
    if isinstance(found, Table):
        buckets = [(number, bucket.copy()) for number, bucket in found.buckets.items()]
        return _Table(name, found.kind, found.changes_from), buckets, found.deadlines.copy()
    if isinstance(found, Queue):
        return _Queue(name, found.capacity, found.deliveries), tuple(found.items), None
    if isinstance(found, Permits):
        return _Permits(name, found.kind, found.capacity), None, None
    return _Latch(name, found.count, found.remaining), None, None


def _parts_of(head: _Part, contents: Any, deadlines: Any) -> Iterator[_Part]:
    yield head
    if isinstance(head, _Queue):
        yield from map(partial(_Items, head.name), _pages(contents, lambda item: weight(b"", item[0])))
    elif isinstance(head, _Table):
        pieces = chain.from_iterable(starmap(_pieces, contents))
        yield from map(partial(_Entries, head.name), _pages(pieces, lambda piece: weight_of_all(piece[1])))
        yield from map(
            partial(_Deadlines, head.name), _pages(deadlines.items(), lambda item: weight(item[0], b""))
        )


def _pieces(number: int, bucket: dict[bytes, bytes]) -> Iterable[tuple[int, dict[bytes, bytes]]]:
    if weight_of_all(bucket) <= PART_BYTES:
        return [(number, bucket)]
    return ((number, dict(page)) for page in _pages(bucket.items(), lambda item: weight(*item)))


def _pages(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    page, size = [], 0
    for item in items:
        page.append(item)
        size += size_of(item)
        if size >= PART_BYTES:
            yield page
            page, size = [], 0
    if page:
        yield page
