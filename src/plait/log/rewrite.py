"""The background rewrite: turns closed segments into runs sorted by partition, without their dead batches.

It also moves old segments to the bucket. What it makes of a cold segment is cold again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from operator import itemgetter

from msgspec.structs import replace

from plait.errors import Corrupt, Error
from plait.log.queries import Bounds
from plait.log.scribe import Scribe
from plait.log.state import State
from plait.log.transactions import is_aborted
from plait.runtime.bucket import BucketError
from plait.runtime.seams import Runtime, T
from plait.storage.blocks import Kind
from plait.storage.index import Entry, Index
from plait.storage.journal import DiskFull
from plait.storage.limits import Limits
from plait.storage.runs import Writer, write_segment
from plait.storage.segments import Segment
from plait.storage.store import Store, View
from plait.wire.batch import read_header

# Batches this large are read as well where they lie.
WELL_PLACED_BATCH_BYTES = 256 << 10
SMALL_RUN_BYTES = 64 << 10
BLOCK_BATCHES = 1000
# While clients are active, the rewrite rests this many times as long as it works.
REST_WHEN_SORTING = 19
REST_WHEN_FREEING = 1
MAX_REST_SECONDS = 1.0
MIN_LOOKS_PER_ROLL = 5  # for the sake of the bucket, however soon data is old


# What is to be kept of a batch: itself, a thinner one, or nothing.
Sift = Callable[[Entry, memoryview], Awaitable[memoryview | None]]


@dataclass(slots=True)
class Census:
    """What a segment holds. Times are by the loop's clock."""

    live_bytes: int
    dead_bytes: int
    batches: int
    scattered: bool
    since: float  # when it was first seen scattered
    dead_since: float | None  # when it was first seen with dead data of a client's
    stray_bytes: int
    movable_bytes: int  # the live ones, but for the machines' logs
    newest_ms: int  # when its last live batch was appended
    folder: str | None  # in the bucket, if its live batches are there
    settled: bool = False  # no more has died since the last look


class Rewriter:
    def __init__(self, runtime: Runtime, state: State, store: Store, scribe: Scribe, limits: Limits) -> None:
        self._runtime = runtime
        self._state = state
        self._store = store
        self._scribe = scribe
        self._limits = limits
        self._census: dict[Segment, Census] = {}
        self._open = store.segments[-1]
        self._removals_seen = state.last_removal_cut
        self._layout_seen = state.layout
        self._tier = store.tier
        self._roll_at = 0.0

    async def step(self) -> bool:
        """Do the most useful piece of work. Returns whether there was any."""
        await self._take_census()
        now = asyncio.get_running_loop().time()
        # Closed segments come first, and the emptiest of them: they give space back for the least.
        wasteful = [s for s, c in self._census.items() if self._is_wasteful(s, c, now) and self._at_hand(c)]
        try:
            if closed := [segment for segment in wasteful if segment != self._open]:
                await self._free(min(closed, key=lambda s: self._census[s].live_bytes))
                return True
            if wasteful:
                await self._scribe.roll()
                return self._store.segments[-1] != self._open
            if await self._move(now):
                return True
            for segment, census in self._census.items():
                if census.scattered and now - census.since >= self._limits.sort_after_seconds:
                    if self._scribe.journal.spare_bytes() < 2 * census.live_bytes:
                        break
                    await self._rewrite(self._with_small_neighbours(segment), REST_WHEN_SORTING)
                    return True
            if crumbs := self._crumbs():
                await self._rewrite(crumbs, REST_WHEN_SORTING)
                return True
        except (DiskFull, BucketError):
            pass
        except Corrupt:  # the store has reported it, and the next census leaves the file out
            return True
        return False

    async def sift(self, segment: Segment, sift: Sift) -> tuple[int, int]:
        """Rewrite a segment now, and return the bytes that were copied and freed."""
        if segment == self._store.segments[-1]:
            await self._scribe.roll()
        await self._take_census()
        if segment == self._open:
            raise DiskFull
        if segment not in self._census:
            raise Corrupt(f"{segment.name} is damaged")
        if not self._at_hand(self._census[segment]):
            raise BucketError("the bucket is out of reach")
        sources = self._with_small_neighbours(segment)
        before = sum(self._census[source].live_bytes + self._census[source].dead_bytes for source in sources)
        run = await self._rewrite(sources, REST_WHEN_FREEING, sift)
        await self._take_census()
        after = self._census[run].live_bytes if run in self._census else before
        return after, before - after

    async def _move(self, now: float) -> bool:
        """Put one segment where it belongs: in this server's folder of the bucket, or on the disk."""
        tier, limits = self._tier, self._limits
        if not (tier and tier.ready):
            return False
        for segment, census in self._census.items():
            if census.folder and not self._belongs_in_bucket([census]):
                if self._scribe.journal.spare_bytes() >= 2 * census.live_bytes:
                    await self._rewrite([segment], REST_WHEN_FREEING)
                    return True
            elif census.folder != tier.folder.name and census.movable_bytes and segment != self._open:
                if not (census.folder or tier.is_old(census.newest_ms)):
                    continue
                sources = self._with_small_neighbours(segment, leaving=True)
                if self._belongs_in_bucket(map(self._census.__getitem__, sources)):
                    await self._rewrite(sources, REST_WHEN_FREEING, leaving=True)
                    return True
        index = self._store.open_index
        if now >= self._roll_at and len(index) and tier.is_old(index.entry(0).appended_ms):
            wait = min((tier.after_ms or 0) / 1000, limits.sort_after_seconds)
            self._roll_at = now + max(wait, MIN_LOOKS_PER_ROLL * limits.upkeep_seconds)
            with self._store.view() as view:
                census = await self._count(view, view.open, None)
            if self._belongs_in_bucket([census]):
                await self._scribe.roll()
                return self._store.segments[-1] != self._open
        return False

    def _belongs_in_bucket(self, censuses: Iterable[Census]) -> bool:
        """If they are old."""
        enough = sum(census.movable_bytes for census in censuses) >= self._limits.cold_min_bytes
        return enough and self._tier is not None and self._tier.after_ms is not None

    def _at_hand(self, census: Census) -> bool:
        return not census.folder or (self._tier is not None and self._tier.ready)

    def _is_wasteful(self, segment: Segment, census: Census, now: float) -> bool:
        if not census.dead_bytes:
            return not census.live_bytes and segment.kind is not Kind.RUN and segment != self._open
        return (
            not census.live_bytes
            or (census.settled and census.dead_bytes * 8 >= census.live_bytes + census.dead_bytes)
            or (census.dead_since is not None and now - census.dead_since >= self._limits.dead_data_seconds)
        )

    def _crumbs(self) -> Sequence[Segment]:
        """Neighbouring runs of which little is left."""
        runs = ((s, census) for s, census in self._census.items() if s.kind is Kind.RUN)
        small = {segment for segment, census in runs if census.live_bytes <= SMALL_RUN_BYTES}
        for pair in pairwise(self._store.segments):
            if small.issuperset(pair) and len(found := self._with_small_neighbours(pair[0])) > 1:
                return found
        return ()

    async def _take_census(self) -> None:
        """Count the segments that are new, and again those that a removal since the last look may touch."""
        state = self._state
        removed_below = 0
        changed = state.last_removal_cut > self._removals_seen or state.layout != self._layout_seen
        self._layout_seen = state.layout
        if state.last_removal_cut > self._removals_seen:
            removals = (*state.deleted_topics.values(), *(topic.removal for topic in state.topics.values()))
            removed_below = max((r.below for r in removals if r.cut > self._removals_seen), default=0)
            self._removals_seen = state.last_removal_cut
        with self._store.view() as view:
            was_open, self._open = self._open, view.segments[-1]
            known, self._census = self._census, {}
            for place, segment in enumerate(view.segments):
                census = known.get(segment)
                if (
                    census is None
                    or segment.start < removed_below
                    or segment == was_open != self._open
                    or (changed and census.stray_bytes)
                    or (place == view.open and census.stray_bytes != self._store.open_index.stray_bytes)
                ):
                    if segment.start < removed_below or census or segment not in self._store.damage:
                        with suppress(Corrupt):  # the store has reported it
                            self._census[segment] = await self._count(view, place, census)
                else:
                    census.settled = True
                    self._census[segment] = census
        for segment in self._store.damage:  # such a file stays as it is until all its records are removed
            if segment in self._census and self._census[segment].live_bytes:
                del self._census[segment]

    async def _count(self, view: View, place: int, before: Census | None) -> Census:
        state, directory = self._state, await view.directory(place)
        keys = directory.keys
        live = dead = batches = movable = newest_ms = 0
        lingering = False
        for number, key in enumerate(keys):
            share, partition = directory.share(key), state.partitions.get(key)
            assert share
            # Machines trim their logs all the time, and nobody waits for those bytes to go.
            internal = partition is not None and state.topic_of(key).internal
            kept = share.bytes if partition else 0
            if partition and share.first_offset < partition.start_offset:
                kept = await view.bytes_from(place, share, Bounds(offset=partition.start_offset).passed_by)
            live += kept
            dead += share.bytes - kept
            if kept and not internal:
                movable, newest_ms = movable + kept, max(newest_ms, share.last.appended_ms)
            lingering |= kept < share.bytes and not internal
            batches += share.stop - share.start if kept else 0
            if not number % BLOCK_BATCHES:
                await asyncio.sleep(0)
        strays = directory.strays
        for stray in strays:
            partition = state.partitions.get(stray.key)
            topic = partition and state.topic_of(stray.key)
            if (
                not (partition and topic)
                or partition.start_offset >= stray.offset
                or topic.retention.compaction
            ):
                dead += stray.bytes
                lingering |= not (topic and topic.internal)
        journal = place < view.open and view.segments[place].kind is Kind.JOURNAL
        scattered = journal and len(keys) > 1 and live < batches * WELL_PLACED_BATCH_BYTES
        folder = None
        if (segment := view.segments[place]).cold and self._tier and live:
            folder = (await self._tier.pointer(self._store.disk, segment)).folder
        now = asyncio.get_running_loop().time()
        dead_since, stray_bytes = now if lingering else None, sum(stray.bytes for stray in strays)
        census = Census(
            live, dead, batches, scattered, now, dead_since, stray_bytes, movable, newest_ms, folder
        )
        if before:
            census.settled = before.dead_bytes == dead
            census.since = before.since if before.scattered else now
            census.dead_since = census.dead_since if before.dead_since is None else before.dead_since
        return census

    def _with_small_neighbours(self, segment: Segment, *, leaving: bool = False) -> Sequence[Segment]:
        """A neighbour joins if it is not much larger, so a batch is copied only a few times in its life.

        Young batches are not taken along to the bucket, and work on the disk never waits for that.
        """
        segments, limits, tier = self._store.segments, self._limits, self._tier
        leaving |= bool(self._census[segment].folder)

        def apart(census: Census) -> bool:
            if census.folder:
                return not leaving
            return leaving and tier is not None and not tier.is_old(census.newest_ms)

        first = last = segments.index(segment)
        size, batches = self._census[segment].live_bytes, self._census[segment].batches
        for direction in (-1, 1):
            while 0 <= (place := first - 1 if direction < 0 else last + 1) < len(segments):
                census = self._census.get(segments[place])
                if (
                    census is None
                    or segments[place] == self._open
                    or apart(census)
                    or census.live_bytes > min(2 * size + SMALL_RUN_BYTES, limits.segment_bytes - size)
                    or batches + census.batches > limits.segment_batches
                ):
                    break
                first, last = min(first, place), max(last, place)
                size, batches = size + census.live_bytes, batches + census.batches
        return segments[first : last + 1]

    async def _free(self, segment: Segment) -> None:
        try:
            await self._rewrite(self._with_small_neighbours(segment), REST_WHEN_FREEING)
        except DiskFull:
            # Even an empty run takes space. The indexes of segments with nothing left can give that.
            emptied = [s.index_name for s, census in self._census.items() if not census.live_bytes]
            await self._store.disk.run(partial(self._store.remove_files, emptied))
            await self._rewrite([segment], REST_WHEN_FREEING)

    async def _rewrite(
        self, sources: Sequence[Segment], rest: int, sift: Sift | None = None, *, leaving: bool = False
    ) -> Segment:
        generation = max(source.generation for source in sources) + 1
        run = Segment(sources[0].first, sources[-1].last, sources[0].start, generation)
        censuses = [self._census[source] for source in sources]
        leaving |= any(census.folder for census in censuses)
        if leaving and self._tier and self._belongs_in_bucket(censuses):
            run = self._tier.made_cold(run)
        salt, fill = self._runtime.random.getrandbits(64), partial(self._copy, sources, run, rest, sift)
        await write_segment(self._store, run, salt, partial(stays_on_disk, self._state), fill)
        await self._store.replace(sources, run)
        return run

    async def _copy(
        self, sources: Sequence[Segment], run: Segment, rest: int, sift: Sift | None, writer: Writer
    ) -> None:
        store, loop = self._store, asyncio.get_running_loop()
        indexes: list[tuple[Segment, Index]] = []
        keys: set[int] = set()
        with store.view() as view:
            for source in sources:
                if self._census[source].live_bytes:
                    place = view.segments.index(source)
                    indexes.append((source, await view.index(place)))
                    keys.update((await view.directory(place)).keys)

        entries = self._kept_in_order(indexes) if run.cold else self._kept(sorted(keys), indexes)
        for block in in_blocks(entries, lambda pair: pair[1].size, self._limits):
            began, activity = loop.time(), (self._state.head.cut, store.reads)
            kept: list[tuple[Entry, memoryview]] = []
            for (_, entry), batch in zip(block, await self._read(block), strict=True):
                if self._state.aborted and is_aborted(self._state, read_header(batch), entry.position):
                    continue
                left = await sift(entry, batch) if sift else batch
                if left is batch:
                    kept.append((entry, batch))
                elif left is not None:
                    kept.append((replace(entry, size=len(left), crc=read_header(left).crc), left))
            await writer.put(kept)
            if activity != (self._state.head.cut, store.reads):
                await asyncio.sleep(min(rest * (loop.time() - began), MAX_REST_SECONDS))

    async def _read(self, block: list[tuple[Segment, Entry]]) -> list[memoryview]:
        store = self._store
        batches: dict[int, memoryview] = {}
        for source, pairs in groupby(sorted(block, key=itemgetter(0)), key=itemgetter(0)):
            entries = [entry for _, entry in pairs]
            outcomes = await store.read(source, [[entry] for entry in entries], patient=True)
            for entry, read in zip(entries, outcomes, strict=True):
                if isinstance(read, Error):
                    raise read
                batches[entry.position] = read[0]
        return [batches[entry.position] for _, entry in block]

    def _kept(self, keys: list[int], indexes: list[tuple[Segment, Index]]) -> Iterator[tuple[Segment, Entry]]:
        """The batches that no trim or deletion has removed, by partition and offset."""
        for partition in filter(None, map(self._state.partitions.get, keys)):
            for source, index in indexes:
                for entry in index.partition_entries(partition.key):
                    if entry.end_offset > partition.start_offset:
                        yield source, entry

    def _kept_in_order(self, indexes: list[tuple[Segment, Index]]) -> Iterator[tuple[Segment, Entry]]:
        for source, index in indexes:
            for entry in index.ordered_entries(0, None):
                partition = self._state.partitions.get(entry.key)
                if partition and entry.end_offset > partition.start_offset:
                    yield source, entry


def stays_on_disk(state: State, key: int) -> bool:
    """A machine must be able to start while the bucket is out of reach."""
    return key in state.partitions and state.topic_of(key).internal


def in_blocks(batches: Iterable[T], size_of: Callable[[T], int], limits: Limits) -> Iterator[list[T]]:
    block: list[T] = []
    size = 0
    for batch in batches:
        block.append(batch)
        size += size_of(batch)
        if size >= limits.block_bytes or len(block) >= BLOCK_BATCHES:
            yield block
            block, size = [], 0
    if block:
        yield block
