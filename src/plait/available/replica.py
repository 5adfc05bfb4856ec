"""One server's copy of every available object. It holds only what is on its disk."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from operator import attrgetter
from sys import intern

from msgspec import Struct

from plait.available.causality import Cell, Context, Delta, Dot, Version

# What a version and an object take in memory, beyond their bytes.
VERSION_OVERHEAD_BYTES = 400
OBJECT_OVERHEAD_BYTES = 1000
SLICE_KEYS = 2000  # long work yields after this many, so that the server's other duties go on

Place = tuple[str, bytes]  # an object and a key
Work = Iterator[None]


def size_of(cell: Cell) -> int:
    size = 0
    for version in cell:
        size += VERSION_OVERHEAD_BYTES + len(version.key) + len(version.value or b"")
    return size


class Step(Struct, array_like=True):
    """A change of the replica, as it is stored."""

    cells: list[Cell]
    emptied: list[Place]
    seen: Context
    forgotten: Context


@dataclass(slots=True)
class Contents:
    cells: dict[bytes, Cell] = field(default_factory=dict)
    entries: int = 0  # keys that have a value
    conflicts: int = 0  # keys that have several
    bytes: int = 0


class Replica:
    """`forgotten` covers the tombstones that are gone, so a peer that has not seen those needs everything."""

    def __init__(self) -> None:
        self.objects: dict[str, Contents] = {}
        self.seen = Context()
        self.forgotten = Context()
        self.tombstones: dict[Dot, Version] = {}  # oldest first
        self.bytes = 0
        self.versions = 0
        self._by_run: dict[str, dict[int, Version]] = {}  # each in the order of its numbers
        self._sorted: dict[
            str, list[bytes]
        ] = {}  # of objects that were scanned, with some keys that have left

    def cell(self, name: str, key: bytes) -> Cell:
        contents = self.objects.get(name)
        return contents.cells.get(key, ()) if contents else ()

    def exists(self, name: str) -> bool:
        return name in self.objects and self.objects[name].entries > 0

    def cells(self) -> list[Cell]:
        return list(chain.from_iterable(contents.cells.values() for contents in self.objects.values()))

    def as_steps(self, step_bytes: int) -> list[Step]:
        """Those that make an empty replica this one."""
        groups: list[list[Cell]] = [[]]
        size = 0
        for cell in self.cells():
            if size >= step_bytes:
                groups.append([])
                size = 0
            groups[-1].append(cell)
            size += size_of(cell)
        return [Step(cells, [], self.seen, self.forgotten) for cells in groups]

    def scan(self, name: str, after: bytes | None) -> Iterator[Cell]:
        if contents := self.objects.get(name):
            keys = self._sorted[name] = self._sorted.get(name) or list(contents.cells)
            keys.sort()  # new keys are at its end, so this is quick after the first time
            start = 0 if after is None else bisect_right(keys, after)
            for key, _ in groupby(islice(keys, start, None)):  # one that left and came back is there twice
                if cell := contents.cells.get(key):
                    yield cell

    def delta(self, base: Context) -> Delta:
        """Takes time by the keys that have changed, unless all must go."""
        whole = not base.time.counts or not base.reaches(self.forgotten.time)
        cells = self.cells() if whole or self._lacks_most(base) else self._changed_since(base)
        return Delta(base, self.seen, self.forgotten, whole, list(chain.from_iterable(cells)))

    def apply(self, step: Step) -> Work:
        """Nothing may be read until it ends."""
        added: list[Version] = []
        changes = chain(
            ((name, key, ()) for name, key in step.emptied),
            ((cell[0].object, cell[0].key, cell) for cell in step.cells),
        )
        for done, (name, key, cell) in enumerate(changes, 1):
            self._set(name, key, cell, added)
            if done % SLICE_KEYS == 0:
                yield
        for version in sorted(added, key=attrgetter("number")):
            self._by_run.setdefault(version.run, {})[version.number] = version
        self.seen, self.forgotten = step.seen, step.forgotten

    def order_index(self) -> None:
        """After a snapshot, whose steps go by key."""
        self._by_run = {run: dict(sorted(versions.items())) for run, versions in self._by_run.items()}

    def _lacks_most(self, base: Context) -> bool:
        """Then it is far quicker to take every key than to pick. It looks at the middle of each run."""
        lacking = 0
        for run, versions in self._by_run.items():
            writes = self.seen.time.count(run) - base.time.count(run)
            if writes > len(versions) // 2 > SLICE_KEYS:
                middle = next(islice(versions, len(versions) // 2, None))
                lacking += 0 if base.covers(run, middle) else len(versions)
        return lacking > self.versions // 2

    def _changed_since(self, base: Context) -> list[Cell]:
        cells: dict[int, Cell] = {}
        for run, versions in self._by_run.items():
            if not base.has_retired(run):
                known = base.time.count(run)
                for version in reversed(versions.values()):
                    if version.number <= known:
                        break
                    cell = self.objects[version.object].cells[version.key]
                    cells[id(cell)] = cell
        return list(cells.values())

    def _set(self, name: str, key: bytes, cell: Cell, added: list[Version]) -> None:
        contents = self.objects.get(name)
        if contents is None:
            contents = self.objects[name] = Contents()
            self.bytes += OBJECT_OVERHEAD_BYTES
        old = contents.cells.get(key, ())
        gone = {version.dot: version for version in old}
        for version in cell:
            # Decoding gives each version strings of its own.
            version.object, version.run = intern(name), intern(version.run)
            if not gone or gone.pop(version.dot, None) is None:
                added.append(version)
                if version.value is None:
                    self.tombstones[version.dot] = version
        for run, number in gone:
            self.tombstones.pop((run, number), None)
            del self._by_run[run][number]
            if not self._by_run[run]:
                del self._by_run[run]
        self._count(contents, old, -1)
        self._count(contents, cell, 1)
        if cell:
            contents.cells[key] = cell
            if not old and name in self._sorted:
                self._sorted[name].append(key)
        else:
            contents.cells.pop(key, None)
            if len(self._sorted.get(name, ())) > 2 * len(contents.cells):
                del self._sorted[name]
            if not contents.cells:
                del self.objects[name]
                self.bytes -= OBJECT_OVERHEAD_BYTES

    def _count(self, contents: Contents, cell: Cell, sign: int) -> None:
        if cell:
            values = {version.value for version in cell} - {None}
            size = sign * size_of(cell)
            contents.entries += sign * bool(values)
            contents.conflicts += sign * (len(values) > 1)
            contents.bytes += size
            self.bytes += size
            self.versions += sign * len(cell)
