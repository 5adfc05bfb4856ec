"""What clients are shown of a replica."""

from itertools import chain
from typing import cast

from plait.available import messages as m
from plait.available.causality import Cell, is_live, time_of
from plait.available.replica import Replica, size_of

PAGE_BYTES = 2 << 20


def get(replica: Replica, target: m.Target, key: bytes) -> m.Result:
    cell = replica.cell(target.object, key)
    return m.Result(time_of(cell), (cell,))


def scan(replica: Replica, target: m.Target, after: bytes | None) -> m.Result:
    cells: list[Cell] = []
    size, more_after = 0, None
    for cell in replica.scan(target.object, after):
        if size >= PAGE_BYTES:
            more_after = cells[-1][0].key
            break
        cells.append(cell)
        size += size_of(cell)
    time, live = time_of(chain.from_iterable(cells)), tuple(filter(is_live, cells))
    if target.kind == "map":
        return m.Result(time, live, more_after=more_after)
    return m.Result(time, keys=tuple([cell[0].key for cell in live]), more_after=more_after)


def list_objects(replica: Replica) -> m.Result:
    objects = []
    for full_name, contents in replica.objects.items():
        kind, _, name = full_name.partition(":")
        if name and contents.entries:
            conflicts = contents.conflicts if kind == "map" else 0
            objects.append(
                m.AvailableInfo(name, cast(m.Kind, kind), contents.entries, conflicts, contents.bytes)
            )
    return m.Result(objects=tuple(sorted(objects, key=lambda info: (info.name, info.kind))))


def size_in_reply(result: m.Result) -> int:
    """At least, and about."""
    listed = sum(len(info.name) for info in result.objects) + 32 * len(result.objects)
    return sum(map(size_of, result.cells)) + sum(map(len, result.keys)) + 16 * len(result.keys) + listed
