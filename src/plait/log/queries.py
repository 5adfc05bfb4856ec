"""What one server may ask of another that holds a shard. It asks the same of itself."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from plait.log.state import Stint
from plait.ordering.changes import NewStart, Progress
from plait.storage.index import Entry, size_of_batches
from plait.wire.batch import are_whole
from plait.wire.messages import Call, Failure, Natural, Reply


class Bounds(Struct, array_like=True, frozen=True):
    """Passed by a partition's batches from some batch on: those that reach past all of these."""

    offset: int = -1
    position: int = -1
    bytes: int = -1
    appended_ms: int = -1
    timestamp: int = -(1 << 63)

    def passed_by(self, entry: Entry) -> bool:
        return (
            entry.offset + entry.count > self.offset
            and entry.position + entry.count > self.position
            and entry.bytes_before + entry.size > self.bytes
            and entry.appended_ms > self.appended_ms
            and entry.peak_timestamp > self.timestamp
        )

    def passed_in(self, stint: Stint | Progress) -> bool:
        return (
            stint.offset > self.offset
            and stint.position > self.position
            and stint.bytes > self.bytes
            and stint.appended_ms > self.appended_ms
            and stint.peak_timestamp > self.timestamp
        )


class Stay(Struct, array_like=True, frozen=True):
    """The offsets of a partition that lie on one shard. The last stay has no end."""

    shard: int
    key: int
    start: int
    end: Natural | None


class Timed(NamedTuple):
    """A record found by its time."""

    offset: int
    position: int
    timestamp: int
    leader_epoch: int


class Query(Call[Reply]):
    """The holder answers once it has applied the asker's `cut`."""

    API_KEY = 0x504D

    cut: int


class Selection(Struct, array_like=True, frozen=True):
    """Which batches a scan is for."""

    topics: list[int] | None = None  # by number; None is all
    starts: dict[int, int] | None = None  # only these partitions, by key, and from these offsets on
    for_reader: bool = False  # then internal topics are left out, and an open transaction ends the scan


class Stretch(Struct, array_like=True):
    """Index rows and their batches, complete up to position `end` as of the holder's `cut`."""

    cut: int
    end: int
    rows: bytes
    data: memoryview
    blocked: bool  # the batch at `end` is undecided
    swept: int = 0  # its topics may have lost records for the sake of any below this position


class Scan(Query[Stretch]):
    """The kept batches of some shards in position order, but for aborted ones. All are in one store."""

    shards: Annotated[list[int], Meta(min_length=1)]
    wanted: Selection
    start: int
    end: int
    max_bytes: int

    def fits(self, reply: Stretch) -> bool:
        return size_of_batches(reply.rows) == len(reply.data)


class Fetch(Query[list[memoryview | Failure]]):
    """For each stay, batches from its start up to a size. The very first batch comes whatever its size.

    An empty batch stands for offsets that have no records, or with `committed` only aborted ones.
    """

    wanted: Annotated[list[tuple[Stay, int]], Meta(min_length=1)]
    max_bytes: int
    committed: bool

    def fits(self, reply: list[memoryview | Failure]) -> bool:
        """A machine would apply a damaged batch, and keep the result."""
        return len(reply) == len(self.wanted) and all(isinstance(r, Failure) or are_whole(r) for r in reply)


class FindTime(Query[Timed | None]):
    """The first record, unless aborted, of `time_ms` or later, if its batch lies below position `below`."""

    stay: Stay
    time_ms: int
    below: int | None


class FindStart(Query[NewStart | None]):
    """Where the partition would begin without the stay's records that do not pass, if it has any such."""

    stay: Stay
    bounds: Bounds


class FindPosition(Query[int | None]):
    """The position of the stay's first record, if it has any."""

    stay: Stay


class Ends(Query[list[tuple[int, int]]]):
    """The end offset of each partition, and the bytes of all its batches ever."""

    keys: list[int]

    def fits(self, reply: list[tuple[int, int]]) -> bool:
        return len(reply) == len(self.keys)


class Inspection(Struct, array_like=True):
    stored_bytes: int
    free_bytes: int
    damage: list[str]
    cold_bytes: int = 0
    bucket_problems: list[str] = []


class Inspect(Query[Inspection]):
    pass
