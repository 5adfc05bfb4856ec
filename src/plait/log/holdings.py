"""The records on this server's disk, and its answers to queries about them.

The main store has the shards that the server wrote as a replica. A shard that it copied later has a
store of its own, an annex, since its records fall between those already sealed in the main one.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple, cast

from plait.errors import Corrupt, Error, Invalid, Unavailable
from plait.log import partition_reads, transactions
from plait.log import queries as q
from plait.log.recent import Recent
from plait.log.recovery import reindex
from plait.log.state import Partition, State
from plait.runtime.bucket import BucketError
from plait.storage.annex import Annex, annexed_shards
from plait.storage.batches import Batches
from plait.storage.cold.folder import keep_key
from plait.storage.cold.tier import Tier
from plait.storage.index import PARTITION_BITS, Entry, OpenIndex, pack_row
from plait.storage.limits import Limits
from plait.storage.segments import Segment
from plait.storage.store import Store, View
from plait.wire.batch import read_header
from plait.wire.messages import Failure, Reply

MAX_DAMAGE_LISTED = 100
RECENT_SHARE = 8  # of a page's bytes

Found = list[tuple[Entry, memoryview]]


class Scanned(NamedTuple):
    found: Found
    end: int  # the position up to which that is all
    blocked: bool  # by an open transaction
    swept: int  # as in a Stretch


class Holdings:
    def __init__(self, state: State, main: Store, recent: Recent, limits: Limits) -> None:
        self._state = state
        self._recent = recent
        self._limits = limits
        self.main = main
        self.annexes: dict[int, Store] = {}
        # By topic: how far any sweep may have come, declared or not. One may have been cut short by a crash.
        self.swept = {t.number: t.end_position for t in state.topics.values() if t.retention.compaction}

    async def open_annexes(self) -> None:
        for shard in annexed_shards(await self.main.disk.run(self.main.disk.names)):
            annex = Annex(self.main.disk, shard)
            if segments := await annex.run(annex.recover):
                self.annexes[shard] = self.new_annex(shard, segments)

    def new_annex(self, shard: int, segments: Sequence[Segment]) -> Store:
        store = Store(Annex(self.main.disk, shard), segments, OpenIndex(), reindex, self.main.cache)
        store.tier = self.main.tier
        return store

    def use(self, tier: Tier | None) -> None:
        for store in self.stores():
            store.tier = tier

    def note_sweep(self, below: dict[int, int]) -> None:
        """Before it changes any file."""
        self._recent.clear()
        known = self._state.topics_by_number
        self.swept = {n: max(self.swept.get(n, 0), below.get(n, 0)) for n in self.swept | below if n in known}

    def cold_segments(self) -> list[tuple[Store, Segment]]:
        return [(store, segment) for store in self.stores() for segment in store.segments if segment.cold]

    def stores(self) -> list[Store]:
        return [self.main, *self.annexes.values()]

    def store_of(self, shard: int) -> Store:
        if annex := self.annexes.get(shard):
            return annex
        known = self._state.shards.get(shard)
        if known and self._state.me not in known.replicas:
            raise Corrupt(f"server {self._state.me} has lost its copy of shard {shard}")
        return self.main

    async def answer(self, query: q.Query[Reply]) -> Reply:
        try:
            return cast(Reply, await self._answer(query))
        except BucketError as error:  # as NotNow, another server would ask again, and hold up its readers
            raise Unavailable(str(error), "bucket") from None

    async def fetch(self, query: q.Fetch) -> list[Batches]:
        """The stays are all in one store."""
        partitions, wanted = self._state.partitions, query.wanted
        known = [(partitions[stay.key], stay, size) for stay, size in wanted if stay.key in partitions]
        present = [stay.key in partitions for stay, _ in wanted]
        hidden = self._is_aborted if query.committed and self._state.aborted else None
        with self.store_of(wanted[0][0].shard).view() as view:
            batches = self._limits.page_batches
            found = iter(await partition_reads.fetch(view, known, query.max_bytes, batches, hidden))
        return [next(found) if here else [] for here in present]

    def scan_recent(self, wanted: q.Selection, start: int, end: int) -> Scanned | None:
        """Of all shards, if the range is in memory."""
        state, page_bytes = self._state, self._limits.page_bytes
        if (recent := self._recent.since(start, state.head.tail, page_bytes // RECENT_SHARE)) is None:
            return None
        batches = {entry.position: batch for entry, batch in recent}
        topics = None if wanted.topics is None else set(wanted.topics)
        candidates = [e for e, _ in recent if topics is None or e.key >> PARTITION_BITS in topics]
        entries, end = self._plan(candidates, wanted, state.shards, page_bytes, end)
        return Scanned(*self._decided([(e, batches[e.position]) for e in entries], wanted, end), 0)

    def _is_aborted(self, entry: Entry, batch: memoryview) -> bool:
        """Ask within the view that gave the batch: an abort is forgotten once no file has its batches."""
        return transactions.is_aborted(self._state, read_header(batch), entry.position)

    async def _answer(self, query: q.Query[Any]) -> object:
        partitions = self._state.partitions
        match query:
            case q.Scan():
                return await self._scan(query)
            case q.Fetch():
                found = await self.fetch(query)
                return [Failure.of(b) if isinstance(b, Error) else b"".join(b) for b in found]
            case q.Inspect():
                return await self._inspect()
            case q.Ends():
                ends = [partitions[key].end if key in partitions else None for key in query.keys]
                return [(end.offset, end.bytes) if end else (0, 0) for end in ends]
            case q.FindTime() | q.FindStart() | q.FindPosition():
                partition = partitions.get(query.stay.key)
                return partition and await self._find(partition, query)
        raise Invalid(f"this server does not serve {type(query).__name__}")

    async def _inspect(self) -> q.Inspection:
        main = self.main
        stored, free = await main.disk.run(lambda: (main.stored_bytes(), main.disk.space()[0]))
        damage = [text for store in self.stores() for text in store.damage.values()][:MAX_DAMAGE_LISTED]
        if not (tier := main.tier):
            return q.Inspection(stored, free, damage)
        pointers = list(filter(None, (tier.pointers.get(s.cold) for _, s in self.cold_segments())))
        problems = [tier.trouble] if tier.trouble else []
        problems += [
            f"it still needs {tier.bucket}/{folder}, which a copy of its data directory may delete"
            for folder in sorted({pointer.folder for pointer in pointers} - {tier.folder.name})
        ]
        if tier.keeps_removed:
            problems.append(
                "its disk has changed host or mount point and may be a snapshot, so removed records stay in"
                f" the bucket; if no original needs them, delete {tier.bucket}/{keep_key(tier.folder.name)}"
            )
        return q.Inspection(stored, free, damage, sum(pointer.size for pointer in pointers), problems)

    async def _find(self, partition: Partition, query: q.FindTime | q.FindStart | q.FindPosition) -> object:
        with self.store_of(query.stay.shard).view() as view:
            if isinstance(query, q.FindStart):
                return await partition_reads.new_start(view, partition, query.stay, query.bounds)
            if isinstance(query, q.FindPosition):
                return await partition_reads.first_position(view, partition, query.stay)
            if partition.end.peak_timestamp < query.time_ms:
                return None
            return await partition_reads.first_at_time(
                view, partition, query.stay, query.time_ms, query.below, self._is_aborted
            )

    async def _scan(self, query: q.Scan) -> q.Stretch:
        """Out of one segment. A stretch without batches still has an end beyond its start."""
        state, wanted = self._state, query.wanted
        topics = None if wanted.topics is None else set(wanted.topics)
        with self.store_of(query.shards[0]).view() as view:
            place = await _first_place(view, view.place_of(query.start), query.end, topics)
            end = query.end if place == view.open else min(query.end, view.segments[place + 1].start)
            candidates = (await view.index(place)).ordered_entries(query.start, topics)
            entries, end = self._plan(candidates, wanted, set(query.shards), query.max_bytes, end)
            cut = self._state.head.cut
            batches = await view.read(place, entries) if entries else []
            if len(batches) < len(entries):  # the next scan will begin with the damage, and report it
                end = entries[len(batches)].position
            found = list(zip(entries, batches, strict=False))
            if state.aborted:
                found = [pair for pair in found if not self._is_aborted(*pair)]
        found, end, blocked = self._decided(found, wanted, end)
        rows = b"".join([pack_row(entry) for entry, _ in found])
        swept = max((below for n, below in self.swept.items() if topics is None or n in topics), default=0)
        return q.Stretch(cut, end, rows, memoryview(b"".join([batch for _, batch in found])), blocked, swept)

    def _decided(self, found: Found, wanted: q.Selection, end: int) -> tuple[Found, int, bool]:
        """What a reader may have of it, where that ends, and whether an open transaction ends it."""
        for number, (entry, batch) in enumerate(
            found if wanted.for_reader and self._state.transactions else ()
        ):
            if transactions.is_undecided(self._state, read_header(batch), entry.position):
                return found[:number], entry.position, True
        return found, end, False

    def _plan(
        self,
        candidates: Iterable[Entry],
        wanted: q.Selection,
        shards: Container[int],
        max_bytes: int,
        end: int,
    ) -> tuple[list[Entry], int]:
        partitions, limits = self._state.partitions, self._limits
        starts, topic_of = wanted.starts, self._state.topic_of
        hides_internal = wanted.for_reader and wanted.topics is None
        entries: list[Entry] = []
        size = count = 0
        for seen, entry in enumerate(candidates):
            if entry.position >= end:
                break
            if size >= max_bytes or count >= limits.page_records or seen >= limits.page_batches:
                return entries, entry.position
            partition = partitions.get(entry.key)
            end_offset = entry.offset + entry.count
            if partition and entry.shard in shards and end_offset > partition.start_offset:
                if starts is not None and end_offset <= starts.get(entry.key, end_offset):
                    continue
                if hides_internal and topic_of(entry.key).internal:
                    continue
                entries.append(entry)
                size += entry.size
                count += entry.count
        return entries, end


async def _first_place(view: View, place: int, end: int, topics: set[int] | None) -> int:
    """Skip the segments that hold none of these topics."""
    while topics is not None and place < view.open and view.segments[place + 1].start < end:
        if any(map((await view.directory(place)).has_topic, topics)):
            break
        place += 1
    return place
