"""The background rewrite: turns closed segments into runs sorted by partition, without their dead batches."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from plait.errors import Corrupt
from plait.log.scribe import Scribe
from plait.log.state import State
from plait.runtime.seams import Runtime
from plait.storage.batches import read_batches
from plait.storage.blocks import Kind
from plait.storage.index import Entry, Index
from plait.storage.journal import DiskFull
from plait.storage.limits import Limits
from plait.storage.runs import RunWriter, write_run
from plait.storage.segments import Segment
from plait.storage.store import Store, View

# Batches this large are read as well where they lie.
WELL_PLACED_BATCH_BYTES = 256 << 10
SMALL_RUN_BYTES = 64 << 10
BLOCK_BATCHES = 1000
# While clients are active, the rewrite rests this many times as long as it works.
REST_WHEN_SORTING = 19
REST_WHEN_FREEING = 1
MAX_REST_SECONDS = 1.0


@dataclass(slots=True)
class Census:
    """What a segment holds. Times are by the loop's clock."""

    live_bytes: int
    dead_bytes: int
    batches: int
    scattered: bool
    since: float  # when it was first seen closed, or with dead data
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

    async def step(self) -> bool:
        """Do the most useful piece of work. Returns whether there was any."""
        await self._take_census()
        now = asyncio.get_running_loop().time()
        # Closed segments come first, and the emptiest of them: they give space back for the least.
        wasteful = [s for s, census in self._census.items() if self._is_wasteful(s, census, now)]
        try:
            if closed := [segment for segment in wasteful if segment != self._open]:
                await self._free(min(closed, key=lambda s: self._census[s].live_bytes))
                return True
            if wasteful:
                await self._scribe.roll()
                return self._store.segments[-1] != self._open
            for segment, census in self._census.items():
                if census.scattered and now - census.since >= self._limits.sort_after_seconds:
                    if self._scribe.journal.spare_bytes() < 2 * census.live_bytes:
                        break
                    await self._rewrite(self._with_small_neighbours(segment), REST_WHEN_SORTING)
                    return True
        except DiskFull:
            pass
        return False

    def _is_wasteful(self, segment: Segment, census: Census, now: float) -> bool:
        if not census.dead_bytes:
            return not census.live_bytes and segment.kind is Kind.JOURNAL and segment != self._open
        return (
            not census.live_bytes
            or (census.settled and census.dead_bytes * 8 >= census.live_bytes + census.dead_bytes)
            or now - census.since >= self._limits.dead_data_seconds
        )

    async def _take_census(self) -> None:
        """Count the segments that are new, and again those that a removal since the last look may touch."""
        state = self._state
        removed_below = 0
        if state.last_removal_cut > self._removals_seen:
            removals = (*state.deleted_topics.values(), *(topic.removal for topic in state.topics.values()))
            removed_below = max((r.below for r in removals if r.cut > self._removals_seen), default=0)
            self._removals_seen = state.last_removal_cut
        with self._store.view() as view:
            was_open, self._open = self._open, view.segments[-1]
            known, self._census = self._census, {}
            for place, segment in enumerate(view.segments):
                census = known.get(segment)
                if census is None or segment.start < removed_below or segment == was_open != self._open:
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
        directory = await view.directory(place)
        keys = directory.keys
        live = dead = batches = 0
        for number, key in enumerate(keys):
            share, partition = directory.share(key), self._state.partitions.get(key)
            assert share
            end_bytes = share.last.bytes_before + share.last.size
            kept = max(0, min(share.bytes, end_bytes - partition.start_bytes)) if partition else 0
            live += kept
            dead += share.bytes - kept
            batches += share.stop - share.start if kept else 0
            if not number % BLOCK_BATCHES:
                await asyncio.sleep(0)
        journal = place < view.open and view.segments[place].kind is Kind.JOURNAL
        scattered = journal and len(keys) > 1 and live < batches * WELL_PLACED_BATCH_BYTES
        since = before.since if before and before.dead_bytes else asyncio.get_running_loop().time()
        return Census(live, dead, batches, scattered, since, bool(before and before.dead_bytes == dead))

    def _with_small_neighbours(self, segment: Segment) -> Sequence[Segment]:
        """A neighbour joins if it is not much larger, so a batch is copied only a few times in its life."""
        segments, limits = self._store.segments, self._limits
        first = last = segments.index(segment)
        size, batches = self._census[segment].live_bytes, self._census[segment].batches
        for direction in (-1, 1):
            while 0 <= (place := first - 1 if direction < 0 else last + 1) < len(segments):
                census = self._census.get(segments[place])
                if (
                    census is None
                    or segments[place] == self._open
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

    async def _rewrite(self, sources: Sequence[Segment], rest: int) -> None:
        generation = max(source.generation for source in sources) + 1
        run = Segment(sources[0].first, sources[-1].last, sources[0].start, generation)
        salt = self._runtime.random.getrandbits(64)
        with suppress(Corrupt):  # the store has reported it, and the next census leaves the file out
            await write_run(self._store, run, salt, partial(self._copy, sources, rest))
            await self._store.replace(sources, run)

    async def _copy(self, sources: Sequence[Segment], rest: int, writer: RunWriter) -> None:
        store, loop = self._store, asyncio.get_running_loop()
        indexes: list[tuple[Segment, Index]] = []
        keys: set[int] = set()
        with store.view() as view:
            for source in sources:
                if self._census[source].live_bytes:
                    place = view.segments.index(source)
                    indexes.append((source, await view.index(place)))
                    keys.update((await view.directory(place)).keys)

        def copy(block: list[tuple[Segment, Entry]]) -> tuple[Segment, Corrupt] | None:
            batches: dict[int, memoryview] = {}
            for source, pairs in groupby(sorted(block, key=lambda pair: pair[0]), key=lambda pair: pair[0]):
                entries = [entry for _, entry in pairs]
                for entry, read in zip(
                    entries, read_batches(store.disk, source, [[e] for e in entries]), strict=True
                ):
                    if isinstance(read, Corrupt):
                        return source, read
                    batches[entry.position] = read[0]
            writer.add([entry for _, entry in block], [batches[entry.position] for _, entry in block])
            return None

        for block in self._blocks(sorted(keys), indexes):
            began, activity = loop.time(), (self._state.head.cut, store.reads)
            if damaged := await store.disk.run(partial(copy, block)):
                store.report(*damaged)
                raise damaged[1]
            if activity != (self._state.head.cut, store.reads):
                await asyncio.sleep(min(rest * (loop.time() - began), MAX_REST_SECONDS))

    def _blocks(
        self, keys: list[int], indexes: list[tuple[Segment, Index]]
    ) -> Iterator[list[tuple[Segment, Entry]]]:
        """The kept batches by partition and offset, a block's worth at a time."""
        block: list[tuple[Segment, Entry]] = []
        size = 0
        for key in keys:
            if (partition := self._state.partitions.get(key)) is None:
                continue
            for source, index in indexes:
                for entry in index.partition_entries(key):
                    if entry.end_offset > partition.start_offset:
                        block.append((source, entry))
                        size += entry.size
                    if size >= self._limits.block_bytes or len(block) >= BLOCK_BATCHES:
                        yield block
                        block, size = [], 0
        if block:
            yield block
