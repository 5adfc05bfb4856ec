"""The changes of one group commit. They reach the replica only once they are on disk."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain

from plait.available.causality import Cell, Context, Delta, Version, is_live, join
from plait.available.replica import SLICE_KEYS, Place, Replica, Step, Work, size_of
from plait.clocks.vector import VectorTime


class Draft:
    """`name_run` gives this server's run, which must sort after those of its own that have been seen."""

    def __init__(self, replica: Replica, name_run: Callable[[Context], str]) -> None:
        self.replica = replica
        self.seen = replica.seen
        self.forgotten = replica.forgotten
        self.bytes = replica.bytes
        self.cells: dict[Place, Cell] = {}
        self.entries_added: Counter[str] = Counter()
        self.new_objects: set[str] = set()
        self.may_use_reserve = True  # of a disk that is nearly full
        self._name_run = name_run

    def cell(self, name: str, key: bytes) -> Cell:
        cell = self.cells.get((name, key))
        return self.replica.cell(name, key) if cell is None else cell

    def exists(self, name: str) -> bool:
        contents = self.replica.objects.get(name)
        return (contents.entries if contents else 0) + self.entries_added.get(name, 0) > 0

    def set(self, name: str, key: bytes, cell: Cell) -> None:
        old = self.cell(name, key)
        self.cells[name, key] = cell
        self.bytes += size_of(cell) - size_of(old)
        self.entries_added[name] += is_live(cell) - is_live(old)
        if name not in self.replica.objects:
            self.new_objects.add(name)

    @property
    def run(self) -> str:
        return self._name_run(self.seen)

    def take_dots(self, count: int) -> tuple[str, int]:
        """This server's run, and the first of so many new numbers."""
        run, counts = self.run, self.seen.time.counts
        first = counts.get(run, 0) + 1
        self.seen = Context(VectorTime(counts | {run: first + count - 1}), self.seen.floors)
        return run, first

    def merge(self, delta: Delta) -> Work:
        """The replica must have seen the delta's base."""
        theirs: dict[Place, list[Version]] = {}
        for done, version in enumerate(delta.versions, 1):
            theirs.setdefault((version.object, version.key), []).append(version)
            if done % SLICE_KEYS == 0:
                yield
        places: Iterable[Place] = theirs
        if delta.whole:
            held = ((name, key) for name, contents in self.replica.objects.items() for key in contents.cells)
            places = chain(theirs, (place for place in chain(list(self.cells), held) if place not in theirs))
        for done, place in enumerate(places, 1):
            mine = self.cell(*place)
            if (joined := join(mine, self.seen, theirs.get(place, ()), delta.seen)) != mine:
                self.set(*place, joined)
            if done % SLICE_KEYS == 0:
                yield
        self.seen = self.seen.merge(delta.seen)
        self.may_use_reserve &= not delta.versions
        yield from self.forget(delta.forgotten)

    def forget(self, dots: Context) -> Work:
        """Drop the tombstones among these dots, which must all have been seen."""
        if self.forgotten.includes(dots):
            return
        forgotten = self.forgotten = self.forgotten.merge(dots)
        held = ((version.object, version.key) for version in self.replica.tombstones.values())
        for done, place in enumerate(chain(list(self.cells), held), 1):
            cell = self.cell(*place)
            kept = tuple([v for v in cell if v.value is not None or not forgotten.covers(v.run, v.number)])
            if len(kept) < len(cell):
                self.set(*place, kept)
            if done % SLICE_KEYS == 0:
                yield

    def step(self) -> Step | None:
        replica = self.replica
        if not self.cells and (self.seen, self.forgotten) == (replica.seen, replica.forgotten):
            return None
        emptied = [place for place, cell in self.cells.items() if not cell]
        return Step(list(filter(None, self.cells.values())), emptied, self.seen, self.forgotten)
