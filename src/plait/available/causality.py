"""Dotted version vectors: which writes a replica has seen, and which of them still stand.

Each *run* of a server numbers its own writes, and a run's name with a number is a *dot*. A run's name is
new, so no restart, old copy or wiped directory can give out a dot twice.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from plait.clocks.hybrid import HybridTime
from plait.clocks.vector import VectorTime

Dot = tuple[str, int]

_SERVER_DIGITS = 16
_START_DIGITS = 12


def server_name(token: int) -> str:
    return f"{token:0{_SERVER_DIGITS}x}"


def server_of(run: str) -> str:
    return run[:_SERVER_DIGITS]


def is_run(name: str) -> bool:
    """Whether `run_after` can follow it."""
    return set(name[_SERVER_DIGITS:]) <= set("0123456789abcdef")


def run_after(earlier: str, now_ms: int, nonce: int) -> str:
    """A name that sorts after `earlier`, which is a run's or just its server's, whatever the clock says."""
    start = int(earlier[_SERVER_DIGITS:][:_START_DIGITS] or "0", 16)
    start = max(start + 1, min(now_ms, 1 << 44))
    return f"{server_of(earlier)}{start:0{_START_DIGITS}x}{nonce:012x}"


class Version(Struct, array_like=True, gc=False, omit_defaults=True):
    """One write to one key. Without a value it is a tombstone, which carries a removal to other servers."""

    object: str
    key: bytes
    run: str
    number: int
    value: bytes | None
    stamp: HybridTime | None = None  # in a map
    side: int = 0  # in a map: how many servers its own could reach

    @property
    def dot(self) -> Dot:
        return self.run, self.number


Cell = tuple[Version, ...]  # the versions of one key, none of which knew of another


class Context(Struct, array_like=True, frozen=True):
    """A set of dots: those up to `time`, and all those of a server's runs before its floor.

    Floors keep it to about one entry for each server, however often they restart.
    """

    time: VectorTime = field(default_factory=VectorTime)
    floors: dict[str, str] = field(default_factory=dict)

    def covers(self, run: str, number: int) -> bool:
        return number <= self.time.counts.get(run, 0) or self.has_retired(run)

    def has_retired(self, run: str) -> bool:
        return run < self.floors.get(run[:_SERVER_DIGITS], "")

    def reaches(self, time: VectorTime) -> bool:
        return all(self.covers(run, number) for run, number in time.counts.items())

    def includes(self, other: "Context") -> bool:
        floors = self.floors
        return self.reaches(other.time) and all(floors.get(s, "") >= run for s, run in other.floors.items())

    def merge(self, other: "Context") -> "Context":
        if self.includes(other):
            return self
        servers = sorted(self.floors.keys() | other.floors.keys())
        floors = {s: max(self.floors.get(s, ""), other.floors.get(s, "")) for s in servers}
        counts = self.time.merge(other.time).counts
        kept = {run: count for run, count in counts.items() if run >= floors.get(server_of(run), "")}
        return Context(VectorTime(kept), floors)


class Delta(Struct, array_like=True):
    """What a replica that has seen `base` lacks: all the versions of every key that has changed since.

    If it is `whole`, a key that it does not mention has none.
    """

    base: Context
    seen: Context
    forgotten: Context
    whole: bool
    versions: list[Version]


def time_of(versions: Iterable[Version]) -> VectorTime:
    counts: dict[str, int] = {}
    for version in versions:
        if version.number > counts.get(version.run, 0):
            counts[version.run] = version.number
    return VectorTime(counts)


def join(mine: Cell, my_seen: Context, theirs: Sequence[Version], their_seen: Context) -> Cell:
    """A version stands unless the other side has seen it and no longer has it."""
    shared = {(version.run, version.number) for version in theirs}
    kept = [v for v in mine if (v.run, v.number) in shared or not their_seen.covers(v.run, v.number)]
    return (*kept, *[v for v in theirs if not my_seen.covers(v.run, v.number)])


def is_live(cell: Cell) -> bool:
    for version in cell:  # noqa: SIM110 (a generator would double the cost of a large merge)
        if version.value is not None:
            return True
    return False
