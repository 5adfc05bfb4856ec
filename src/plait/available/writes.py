"""What each write does to a draft. One that raises has changed nothing."""

from collections.abc import Callable
from typing import get_args

from plait.available import messages as m
from plait.available.causality import Cell, Dot, Version, server_of, time_of
from plait.available.draft import Draft
from plait.available.replica import SLICE_KEYS, VERSION_OVERHEAD_BYTES, Work, size_of
from plait.clocks.hybrid import HybridClock, HybridTime
from plait.clocks.vector import VectorTime
from plait.errors import Conflict, Invalid, TooLarge, WrongType

MAX_STORE_BYTES = 128 << 20
MAX_OBJECTS = 10_000
# Of the concurrent values of one key.
MAX_SIBLINGS = 256
MAX_SIBLING_BYTES = 2 << 20
_STAMP_LIMIT = 1 << 62
_KINDS: tuple[m.Kind, ...] = get_args(m.Kind)


def check_kind(target: m.Target, exists: Callable[[str], bool]) -> None:
    """Two sides of a partition may give one name to two kinds. Both objects then stay."""
    if not exists(target.object):
        for kind in _KINDS:
            if exists(f"{kind}:{target.name}"):
                raise WrongType(f"{target.name!r} is an available {kind}, not a {target.kind}")


def add(draft: Draft, target: m.Target, amount: int) -> None:
    name, run = target.object, draft.run
    cell = draft.cell(name, b"")
    total = sum(map(m.number_of, cell))
    # Merged sums may be out of range already, and must be able to come back.
    if not -m.COUNTER_LIMIT <= total + amount < m.COUNTER_LIMIT and amount * total >= 0:
        raise Invalid(f"adding {amount} to {total} would overflow {target}, which has 64 bits")
    if not cell:
        _admit(draft, target, VERSION_OVERHEAD_BYTES)
    draft.may_use_reserve = False
    _sum_up(draft, name, cell, lambda version: version.run == run, amount)


def fold_counters(draft: Draft) -> Work:
    """Take over the sums of this server's earlier runs. No other server may hold newer ones."""
    run = draft.run
    me = server_of(run)
    names = [name for name in (*draft.replica.objects, *sorted(draft.new_objects)) if name[:8] == "counter:"]
    for done, name in enumerate(names, 1):
        cell = draft.cell(name, b"")
        if any(v.run != run and server_of(v.run) == me and v.value is not None for v in cell):
            _sum_up(draft, name, cell, lambda version: server_of(version.run) == me, 0)
        if done % SLICE_KEYS == 0:
            yield


def insert(draft: Draft, target: m.Target, keys: list[bytes]) -> VectorTime:
    """A member that is there gets a new dot too, so that it outlives a concurrent removal."""
    name = target.object
    new = [key for key in keys if not draft.cell(name, key)]
    _admit(draft, target, VERSION_OVERHEAD_BYTES * len(new) + sum(map(len, new)))
    run, first = draft.take_dots(len(keys))
    for number, key in enumerate(keys, first):
        draft.set(name, key, (Version(name, key, run, number, b""),))
    return VectorTime({run: first + len(keys) - 1})


def put(draft: Draft, put: m.Put, now_ms: int, side: int) -> Version:
    name = put.target.object
    cell = draft.cell(name, put.key)
    kept = _spared(cell, put.replacing)
    size = size_of(kept) + VERSION_OVERHEAD_BYTES + len(put.key) + len(put.value)
    if len(kept) >= MAX_SIBLINGS or size > MAX_SIBLING_BYTES:
        raise Conflict(
            f"this key of {put.target} holds {len(kept)} concurrent values, and has no room for more;"
            " read them, and put one in their place"
        )
    after = put.after or HybridTime(0)
    if after.node or max(after.wall_ms, after.counter) >= _STAMP_LIMIT:
        raise Invalid("the time that a put is to follow is out of range")
    _admit(draft, put.target, size - size_of(cell))
    # A clock for each write, so that one which has jumped ahead drags only the objects that it touched.
    clock = HybridClock(wall_ms=lambda: now_ms, max_ahead_ms=None)
    stamp = clock.observe(max([after, *(version.stamp for version in cell if version.stamp)]))
    version = Version(name, put.key, *draft.take_dots(1), put.value, stamp, side)
    draft.set(name, put.key, (*kept, version))
    return version


def remove(draft: Draft, target: m.Target, keys: list[bytes], replacing: list[Dot] | None) -> VectorTime:
    name = target.object
    run, first = draft.take_dots(0)
    number = first
    shown: list[Version] = []
    for key in keys:
        cell = draft.cell(name, key)
        kept = _spared(cell, replacing)
        if len(kept) < sum(version.value is not None for version in cell):
            cell = (*kept, Version(name, key, run, number, None))
            draft.set(name, key, cell)
            number += 1
        shown += cell
    draft.take_dots(number - first)
    return time_of(shown)


def _spared(cell: Cell, replacing: list[Dot] | None) -> Cell:
    if replacing is None:
        return ()
    replaced = set(replacing)
    return tuple(version for version in cell if version.value is not None and version.dot not in replaced)


def _sum_up(draft: Draft, name: str, cell: Cell, is_mine: Callable[[Version], bool], amount: int) -> None:
    share = amount + sum(m.number_of(version) for version in cell if is_mine(version))
    others = [version for version in cell if version.value is not None and not is_mine(version)]
    value = share.to_bytes(share.bit_length() // 8 + 1, signed=True)
    draft.set(name, b"", (*others, Version(name, b"", *draft.take_dots(1), value)))


def _admit(draft: Draft, target: m.Target, growth_bytes: int) -> None:
    objects, name = draft.replica.objects, target.object
    is_new = name not in objects and name not in draft.new_objects
    if is_new and len(objects) + len(draft.new_objects) >= MAX_OBJECTS:
        raise TooLarge(f"there is no room for {target}: the limit is {MAX_OBJECTS} available objects")
    if growth_bytes > 0 and draft.bytes + growth_bytes > MAX_STORE_BYTES:
        raise TooLarge(
            f"{target} cannot grow: available objects take {draft.bytes} bytes, and the limit is"
            f" {MAX_STORE_BYTES}; remove some entries"
        )
    draft.may_use_reserve = False
