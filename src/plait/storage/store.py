"""The segments that hold the log, and safe access to them while the rewrite replaces some."""

import asyncio
import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import TypeVar

from plait.errors import Corrupt, Error
from plait.runtime.seams import Disk, is_out_of_space
from plait.storage.batches import Batches, read_batches
from plait.storage.blocks import unreadable
from plait.storage.cache import IndexCache
from plait.storage.cold.formats import read_stub_index
from plait.storage.cold.tier import Tier
from plait.storage.index import (
    ClosedIndex,
    Directory,
    Entry,
    Index,
    OpenIndex,
    Share,
    Test,
    read_index,
    write_index,
)
from plait.storage.segments import Segment

# A read this small from the open segment, whose pages are cached, is quicker than a trip to a thread.
BRIEF_READ_BYTES = 256 << 10

logger = logging.getLogger("plait")

# Builds the index of a closed segment from its data, given the position where the segment ends.
Reindex = Callable[[Disk, Segment, int], tuple[bytes, bytes]]
_Part = TypeVar("_Part", Directory, ClosedIndex)


class Store:
    def __init__(
        self,
        disk: Disk,
        segments: Sequence[Segment],
        open_index: OpenIndex,
        reindex: Reindex,
        cache: IndexCache,
    ) -> None:
        self.disk = disk
        self.segments = tuple(segments)  # the last is the journal's open segment
        self.open_index = open_index
        self.reads = 0  # by clients; the rewrite yields to them
        self.damage: dict[Segment, str] = {}  # what reads have found
        self._reindex = reindex
        self.cache = cache
        self.tier: Tier | None = None  # there is one if any segment is cold
        self._views: set[View] = set()
        self._view_closed = asyncio.Event()

    def view(self) -> "View":
        return View(self)

    def report(self, segment: Segment, damage: Corrupt) -> None:
        if segment not in self.damage and segment in self.segments:
            logger.error("%s", damage)
            self.damage[segment] = str(damage)

    async def read(
        self,
        segment: Segment,
        lists: Sequence[Sequence[Entry]],
        *,
        brief: bool = False,
        patient: bool = False,
    ) -> list[Batches]:
        """Each list's batches up to the first that cannot be had; or the reason, if that comes first."""
        if segment.cold:
            assert self.tier
            outcomes = await self.tier.read(self.disk, segment, lists, patient=patient)
        else:
            outcomes = await self.disk.run(partial(read_batches, self.disk, segment, lists), brief=brief)
        for outcome in outcomes:
            if isinstance(outcome, Corrupt):
                self.report(segment, outcome)
        return outcomes

    def begin_segment(self, segment: Segment) -> None:
        self.segments += (segment,)
        self.open_index = OpenIndex()

    def save_index(self, segment: Segment, parts: tuple[bytes, bytes]) -> None:
        """Blocks. On a full disk the index is left out, and built again when it is needed."""
        try:
            write_index(self.disk, segment, parts)
        except OSError as error:
            if not is_out_of_space(error):
                raise

    async def replace(self, old: Sequence[Segment], run: Segment) -> None:
        """Put a published run in the place of its sources, and remove them once no reader has them."""
        first = self.segments.index(old[0])
        self.segments = (*self.segments[:first], run, *self.segments[first + len(old) :])
        for segment in old:
            self.damage.pop(segment, None)
        await self.retire(old)
        names = [name for segment in old for name in (segment.name, segment.index_name)]
        await self.disk.run(lambda: self.remove_files(names))

    async def retire(self, segments: Sequence[Segment]) -> None:
        """Outlast the views that may have these, which no new one can, and free their indexes."""
        readers = set(self._views)
        while readers & self._views:
            self._view_closed.clear()
            await self._view_closed.wait()
        for segment in segments:
            for kind in (Directory, ClosedIndex):
                self.cache.forget((self, segment, kind))

    def stored_bytes(self) -> int:
        """Blocks."""
        total = 0
        for name in self.disk.names():
            try:
                file = self.disk.open(name)
            except OSError:  # replaced since the listing, or not ours
                continue
            total += file.size()
            file.close()
        return total

    def remove_files(self, names: Sequence[str]) -> None:
        """Blocks. Some may be missing."""
        for name in sorted(set(names).intersection(self.disk.names())):
            self.disk.remove(name)

    async def _load(self, segment: Segment, end: int, kind: type[_Part]) -> _Part:
        try:
            read = partial(self._read_part, segment, end, kind)
            part = await self.cache.get((self, segment, kind), partial(self.disk.run, read))
        except Corrupt as damage:
            self.report(segment, damage)
            raise
        assert isinstance(part, kind)
        return part

    def _read_part(self, segment: Segment, end: int, kind: type) -> Directory | ClosedIndex:
        count = 1 if kind is Directory else 2
        parts = (
            read_stub_index(self.disk, segment, count)
            if segment.cold
            else self._read_index(segment, end, count)
        )
        directory = Directory(parts[0])
        return directory if kind is Directory else ClosedIndex(directory, parts[1])

    def _read_index(self, segment: Segment, end: int, count: int) -> Sequence[bytes | memoryview]:
        try:
            return read_index(self.disk, segment, count)
        except (Corrupt, OSError) as error:
            reason = "there is none" if isinstance(error, FileNotFoundError) else error
            logger.warning("rebuilding the index of %s (%s)", segment.name, reason)
            try:
                rebuilt = self._reindex(self.disk, segment, end)
            except OSError as error:
                raise unreadable(segment.name, error) from error
            with suppress(OSError):  # the read can go on without
                self.save_index(segment, rebuilt)
            return rebuilt


class View:
    """The segments as of one moment, numbered by their place. None is removed until the view is left."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._open_index = store.open_index
        self.segments = store.segments
        self.open = len(self.segments) - 1

    def __enter__(self) -> "View":
        self._store._views.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._store._views.remove(self)
        self._store._view_closed.set()

    def place_of(self, position: int) -> int:
        return max(0, bisect_right(self.segments, position, key=attrgetter("start")) - 1)

    async def directory(self, place: int) -> Directory | OpenIndex:
        if place == self.open:
            return self._open_index
        return await self._store._load(self.segments[place], self.segments[place + 1].start, Directory)

    async def file_bytes(self, place: int) -> int:
        """The size that a closed segment should have."""
        segments = self.segments
        return (await self._store._load(segments[place], segments[place + 1].start, Directory)).file_bytes

    async def index(self, place: int) -> Index:
        if place == self.open:
            return self._open_index
        return await self._store._load(self.segments[place], self.segments[place + 1].start, ClosedIndex)

    async def bytes_from(self, place: int, share: Share, test: Test) -> int:
        """The size of a share from its first batch that passes. Any gaps count as spread evenly."""
        if not test(share.last):
            return 0
        index, key = await self.index(place), share.last.key
        first, passing = next(index.partition_entries(key)), next(index.partition_entries(key, test))
        end = share.last.bytes_before + share.last.size
        return max(1, share.bytes * (end - passing.bytes_before) // (end - first.bytes_before))

    async def read(self, place: int, entries: Sequence[Entry]) -> list[memoryview]:
        """The entries' batches up to the first that cannot be had. Raises the reason if that comes first."""
        [outcome] = await self.read_each(place, [entries])
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    async def read_each(self, place: int, lists: Sequence[Sequence[Entry]]) -> list[Batches]:
        """`read` for several lists in one trip to the disk."""
        self._store.reads += 1
        brief = place == self.open and sum(e.size for entries in lists for e in entries) <= BRIEF_READ_BYTES
        return await self._store.read(self.segments[place], lists, brief=brief)
