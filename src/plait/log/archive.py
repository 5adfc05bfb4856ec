"""Finds records wherever they are: on this server if it holds their shard, or else on one that does."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from plait.errors import Corrupt, Error, NotNow, Unavailable
from plait.log import queries as q
from plait.log.holdings import Holdings, Scanned
from plait.log.order import Order
from plait.log.state import NO_SHARD, Partition, Shard, State
from plait.ordering.changes import NewStart
from plait.storage.index import Entry, unpack_rows
from plait.storage.limits import Limits
from plait.wire.batch import batches_in
from plait.wire.messages import Failure, Reply

MAIN = -1
PAGE_BATCHES_PER_PARTITION = 8
BATCH_OVERHEAD_BYTES = 256  # the memory that one takes in a list


class Source(NamedTuple):
    server: int
    store: int  # MAIN, or the shard of an annex


class Wanted(Struct, gc=False):
    partition: Partition
    offset: int
    end: int  # no batch from this offset on; at most the partition's end
    max_bytes: int


class End(NamedTuple):
    offset: int
    bytes_kept: int
    stale: bool

    @classmethod
    def of(cls, partition: Partition, offset: int, bytes_ever: int, stale: bool = False) -> "End":
        return cls(max(offset, partition.start_offset), max(bytes_ever - partition.start_bytes, 0), stale)


class Archive:
    def __init__(self, state: State, holdings: Holdings, order: Order, limits: Limits) -> None:
        self._state = state
        self._holdings = holdings
        self._order = order
        self._limits = limits
        self.scan_recent = holdings.scan_recent

    async def scan(self, shards: Collection[int], wanted: q.Selection, start: int, end: int) -> Scanned:
        """Kept batches in position order, about a page of them.

        Before it returns, this server has applied every removal that a holder took into account.
        """
        state = self._state
        live = [s for s in map(state.shards.get, shards) if s and s.length and s.end_position > start]
        if state.servers:  # a shard that begins later would be read far ahead, and in vain
            end = min([end, *(shard.first_position for shard in live if shard.first_position > start)])
        pending = [shard for shard in live if shard.first_position < end]
        # The densest go first, since they narrow the range that the others must cover.
        pending.sort(key=lambda shard: (shard.end_position - shard.first_position) / shard.length)
        max_bytes = self._limits.page_bytes // min(max(len(pending), 1), max(len(state.members()), 1))
        failed: dict[Source, Error] = {}
        found: list[tuple[Entry, memoryview]] = []
        blocked, swept = False, 0
        while pending:
            source = self._source(pending[0], failed)
            group = [shard.id for shard in pending if source in self._sources(shard)]
            try:
                stretch = await self._ask(
                    source, q.Scan(state.head.cut, group, wanted, start, end, max_bytes)
                )
            except (Corrupt, Unavailable) as error:
                failed[source] = error
                continue
            await self._order.reach(stretch.cut)
            swept = max(swept, stretch.swept)
            if stretch.end < end or stretch.blocked:
                end, blocked = stretch.end, stretch.blocked
            at = 0
            for entry in unpack_rows(stretch.rows):
                found.append((entry, stretch.data[at : at + entry.size]))
                at += entry.size
            pending = [shard for shard in pending if shard.id not in group]
        if state.servers:
            found = sorted(
                (pair for pair in found if pair[0].position < end), key=lambda pair: pair[0].position
            )
        return Scanned(found, end, blocked, swept)

    async def fetch(
        self, wanted: Sequence[Wanted], max_bytes: int, *, committed: bool = False
    ) -> list[list[memoryview] | Error]:
        """Whole batches for each partition, from the one that holds its offset. Empty ones stand for gaps.

        Many partitions are read a page at a time, so that those for which there is no room cost nothing.
        """
        results: list[list[memoryview] | Error] = []
        room = max_bytes = max(max_bytes, 1)
        step = max(self._limits.page_batches // PAGE_BATCHES_PER_PARTITION, 1)
        silent: dict[int, Unavailable] = {}  # by server, so that only one page waits for it in vain
        while len(results) < len(wanted) and room > 0:
            page = await self._fetch_page(wanted[len(results) : len(results) + step], room, committed, silent)
            sizes = [len(batch) for batches in page if not isinstance(batches, Error) for batch in batches]
            if sum(sizes) > room and room < max_bytes:  # only the very first batch may pass the limit
                break
            results += page
            room -= sum(sizes) + BATCH_OVERHEAD_BYTES * len(sizes)
        return results + [[] for _ in range(len(wanted) - len(results))]

    async def first_at_time(
        self, partition: Partition, time_ms: int, below: int | None = None
    ) -> q.Timed | None:
        """The first kept record whose time is `time_ms` or later, if its batch lies below `below`."""
        early = [stint.offset for stint in partition.stints if stint.peak_timestamp < time_ms]
        for stay in list(stays(partition, max([partition.start_offset, *early]))):
            if found := await self._ask_any(stay, q.FindTime(self._state.head.cut, stay, time_ms, below)):
                return found
        return None

    async def first_position(self, partition: Partition, offset: int) -> int | None:
        """That of the first kept record from this offset on."""
        for stay in list(stays(partition, max(offset, partition.start_offset))):
            if (found := await self._ask_any(stay, q.FindPosition(self._state.head.cut, stay))) is not None:
                return found
        return None

    async def new_start(self, partition: Partition, bounds: q.Bounds) -> NewStart | None:
        """Where the partition would begin without the records that do not pass, if it has any such."""
        spent = [stint for stint in partition.stints if not bounds.passed_in(stint)]
        start = (
            NewStart(partition.index, spent[-1].offset, spent[-1].position, spent[-1].bytes)
            if spent
            else None
        )
        if stay := next(stays(partition, start.offset if start else partition.start_offset), None):
            return await self._ask_any(stay, q.FindStart(self._state.head.cut, stay, bounds)) or start
        return start

    async def ends(self, partitions: Sequence[Partition], *, exact: bool = False) -> list[End]:
        """Unless `exact`, the last known if no replica answers."""
        state = self._state
        ends = {p.key: (p.end.offset, p.end.bytes, not state.knows_end_of(p)) for p in partitions}
        elsewhere: dict[int, list[int]] = {}
        for partition in partitions:
            if not state.knows_end_of(partition):
                elsewhere.setdefault(partition.shard, []).append(partition.key)
        for shard, keys in elsewhere.items():
            with nullcontext() if exact else suppress(Corrupt, Unavailable):
                told = await self._ask_any(q.Stay(shard, 0, 0, None), q.Ends(state.head.cut, keys))
                ends.update((key, (*end, False)) for key, end in zip(keys, told, strict=True))
        return [End.of(partition, *ends[partition.key]) for partition in partitions]

    async def _fetch_page(
        self, wanted: Sequence[Wanted], max_bytes: int, committed: bool, silent: dict[int, Unavailable]
    ) -> list[list[memoryview] | Error]:
        results: list[list[memoryview] | Error] = [[] for _ in wanted]
        pending = {
            number: (q.Stay(stay.shard, stay.key, w.offset, min(w.end, stay.end or w.end)), w.max_bytes)
            for number, w in enumerate(wanted)
            if w.partition.start_offset <= w.offset < w.end
            and (stay := next(stays(w.partition, w.offset), None))
        }
        failed: dict[int, dict[Source, Error]] = {}
        while pending and max_bytes > 0:
            groups: dict[Source, list[int]] = {}
            for number, (stay, _) in list(pending.items()):
                try:
                    groups.setdefault(self._source_of(stay, failed.get(number, {})), []).append(number)
                except Error as error:
                    results[number] = error
                    del pending[number]
            for source, numbers in groups.items():
                some = [pending[number] for number in numbers]
                outcomes = await self._fetch(
                    source, q.Fetch(self._state.head.cut, some, max_bytes, committed), silent
                )
                whole = not any(isinstance(outcome, Error) for outcome in outcomes)
                for number, outcome in zip(numbers, outcomes, strict=True):
                    if isinstance(outcome, Error):
                        failed.setdefault(number, {})[source] = outcome
                    elif outcome or whole:  # or else a read that failed may have taken its room
                        results[number] = outcome
                        max_bytes -= sum(map(len, outcome))
                        del pending[number]
                if max_bytes <= 0:
                    break
        return results

    async def _fetch(
        self, source: Source, query: q.Fetch, silent: dict[int, Unavailable]
    ) -> Sequence[list[memoryview] | Error]:
        if source.server in silent:
            return [silent[source.server]] * len(query.wanted)
        try:
            if source.server == self._state.me:
                return await self._holdings.fetch(query)
            found = await self._ask(source, query)
        except (Corrupt, Unavailable) as error:
            if isinstance(error, Unavailable) and source.server != self._state.me:
                silent[source.server] = error
            return [error] * len(query.wanted)
        return [
            data.error() if isinstance(data, Failure) else [batch for _, batch in batches_in(data)]
            for data in found
        ]

    async def _ask_any(self, stay: q.Stay, query: q.Query[Reply]) -> Reply:
        failed: dict[Source, Error] = {}
        while True:
            source = self._source_of(stay, failed)
            try:
                return await self._ask(source, query)
            except (Corrupt, Unavailable) as error:
                failed[source] = error

    async def _ask(self, source: Source, query: q.Query[Reply]) -> Reply:
        if source.server == self._state.me:
            return await self._holdings.answer(query)
        return await self._order.ask(source.server, query)

    def _source_of(self, stay: q.Stay, failed: dict[Source, Error]) -> Source:
        if shard := self._state.shards.get(stay.shard):
            return self._source(shard, failed)
        raise NotNow(f"shard {stay.shard} has just been emptied", "replicas")

    def _source(self, shard: Shard, failed: dict[Source, Error]) -> Source:
        """The best holder that has not failed. Damage is reported only if every copy has it."""
        sources = self._sources(shard)
        for source in sources:
            if source not in failed and (
                source.server == self._state.me or self._order.reachable(source.server)
            ):
                return source
        errors = [failed.get(source) for source in sources]
        if errors and all(isinstance(error, Corrupt) for error in errors):
            raise Corrupt(str(errors[0]))
        for error in errors:
            if isinstance(error, Unavailable) and error.layer == "bucket":
                raise NotNow(f"old records cannot be read now: {error}", "bucket")
        servers = self._state.servers
        reasons = [
            f"{servers[source.server].address} ({error or 'it is down'})"
            for source, error in zip(sources, errors, strict=True)
        ]
        raise NotNow(f"no copy of shard {shard.id} can be read: {'; '.join(reasons)}", "replicas")

    def _sources(self, shard: Shard) -> list[Source]:
        state = self._state
        sources = [
            Source(server, shard.id if server in shard.copies else MAIN) for server in state.holders(shard)
        ]
        return sorted(sources, key=lambda source: source.server != state.me) if len(sources) > 1 else sources


def stays(partition: Partition, offset: int) -> Iterator[q.Stay]:
    """Where the partition's records are, from this offset on."""
    for stint in partition.stints[bisect_right(partition.stints, offset, key=attrgetter("offset")) :]:
        yield q.Stay(stint.shard, partition.key, offset, stint.offset)
        offset = stint.offset
    if partition.shard != NO_SHARD:
        yield q.Stay(partition.shard, partition.key, offset, None)
