"""Reading in the total order, a page at a time."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy

from msgspec.structs import replace

from plait.errors import Corrupt, Invalid, NotFound, Trimmed
from plait.log import shards
from plait.log.archive import Archive
from plait.log.queries import Selection, Timed
from plait.log.state import Partition, Removal, State, Topic
from plait.storage.index import Entry
from plait.storage.limits import Limits
from plait.wire.messages import Cursor, Page, Span, Starts

REPLACED = "the server's data was replaced or rolled back since this read began"
_NO_DATA = memoryview(b"")


class OrderedReader:
    """No names of topics means all topics."""

    def __init__(self, state: State, archive: Archive, limits: Limits) -> None:
        self._state = state
        self._archive = archive
        self._limits = limits
        self._holding = shards.Holding(state)
        self._shown: Callable[[str], bool] | None = None

    def showing(self, shown: Callable[[str], bool]) -> "OrderedReader":
        """A reader for which the topics of other names do not exist."""
        reader = copy(self)
        reader._shown = shown
        return reader

    def has_news(self, names: Sequence[str], cursor: Cursor, starts: Starts | None = None) -> bool:
        """Whether a page might hold records. Raises Trimmed if some ahead of the cursor are gone."""
        self._check_intact(names, cursor, starts)
        if not names:
            return cursor.position < self._state.head.tail
        return any(topic.end_position > cursor.position for topic in self._topics(names))

    def caught_up(self, cursor: Cursor) -> Page:
        """The page for a reader without news."""
        head = self._state.head
        return Page([], _NO_DATA, replace(cursor, position=max(cursor.position, head.tail), as_of=head.cut))

    async def page(
        self, names: Sequence[str], cursor: Cursor, starts: Starts | None = None, *, patient: bool = False
    ) -> Page | None:
        """Committed records from the cursor on. An empty page still moves the cursor.

        None means that the next record is undecided, so the reader must wait for its transaction to end.
        Unless it is `patient`, it first gets a page that moves its cursor up to that record.
        """
        state = self._state
        end = state.head.tail if cursor.end is None else min(state.head.tail, cursor.end)
        topics = self._topics(names) if names or self._shown else None
        numbers = None if topics is None else [topic.number for topic in topics]
        offsets = None if starts is None else {p.key: offset or 0 for p, offset in self._started(starts)}
        first = min((topic.first_position for topic in topics or () if topic.end_position), default=0)
        start = max(cursor.position, min(first, end))
        wanted = Selection(numbers, offsets, True)
        if (scanned := self._archive.scan_recent(wanted, start, end)) is None:
            holding = self._holding.beyond([None] if topics is None else topics, start)
            scanned = await self._archive.scan(holding, wanted, start, end)
        found, end, blocked, swept = scanned
        # Only now, so that whatever removal made the scan leave something out is seen.
        self._check_intact(names, cursor, starts)
        if blocked and (end <= cursor.position or (patient and not found)):
            return None
        spans, batches, end = self._fit(found, cursor.position, end, offsets or {})
        following = replace(cursor, position=max(end, cursor.position), as_of=state.head.cut)
        if cursor.soft_end and cursor.end is not None:
            # A holder knows of its own sweeps, but not of those that thinned what it has copied.
            declared = (sweep.below for topic in self._topics(names) for sweep in topic.sweeps.values())
            following = replace(following, end=max(cursor.end, swept, *declared))
        more = following.position < state.head.tail and self.has_news(names, following)
        return Page(spans, memoryview(b"".join(batches)), following, more)

    async def record_at(self, position: int) -> Page | None:
        state = self._state
        if position >= state.head.tail:
            raise NotFound(f"position {position} has not been given yet; the tail is {state.head.tail}")
        while True:
            with suppress(Trimmed):  # something near it was removed meanwhile; look again
                return await self.page((), Cursor(state.cluster_id, position, position + 1, state.head.cut))

    async def position_at_offsets(self, starts: Starts, *, skip_removed: bool) -> int:
        """The first position of any record that the starts allow, or else the tail."""
        position = self._state.head.tail
        for partition, offset in self._started(starts):
            if offset is not None and offset < partition.start_offset and not skip_removed:
                raise Trimmed(
                    f"partition {partition.index} of topic {self._state.topic_of(partition.key).name!r} now"
                    f" begins at offset {partition.start_offset}, so the records from {offset} on are gone",
                    partition.removal.below,
                )
            if (found := await self._archive.first_position(partition, offset or 0)) is not None:
                position = min(position, found)
            elif offset and offset > (end := (await self._archive.ends([partition], exact=True))[0][0]):
                name = self._state.topic_of(partition.key).name
                raise Invalid(
                    f"partition {partition.index} of topic {name!r} ends at offset {end},"
                    f" before {offset}; reset the group"
                )
            await asyncio.sleep(0)
        return position

    async def position_at_time(self, names: Sequence[str], time_ms: int) -> int:
        """The first position whose record's time is `time_ms` or later, or else the tail."""
        tail, found = self._state.head.tail, await self.first_at_time(names, time_ms)
        return min(tail, found.position) if found else tail

    async def first_at_time(self, names: Sequence[str], time_ms: int) -> Timed | None:
        first = None
        for partition in [partition for topic in self._topics(names) for partition in topic.partitions]:
            found = await self._archive.first_at_time(partition, time_ms, below=first and first.position)
            if found and (first is None or found.position < first.position):
                first = found
            await asyncio.sleep(0)
        return first

    def _topics(self, names: Sequence[str]) -> list[Topic]:
        return self._among(map(self._state.find, names) if names else self._state.visible_topics())

    def _among(self, topics: Iterable[Topic | None]) -> list[Topic]:
        return [topic for topic in topics if topic and self._shows(topic.name)]

    def _shows(self, name: str) -> bool:
        return self._shown is None or self._shown(name)

    def _started(self, starts: Starts) -> list[tuple[Partition, int | None]]:
        return [
            (topic.partitions[index], offset)
            for topic in self._among(map(self._state.find, starts))
            for index, offset in starts[topic.id].items()
            if index < len(topic.partitions)
        ]

    def _fit(
        self, found: list[tuple[Entry, memoryview]], start: int, end: int, offsets: dict[int, int]
    ) -> tuple[list[Span], list[memoryview], int]:
        """The kept records that fit a page, and the position where the next page begins."""
        state = self._state
        spans: list[Span] = []
        batches: list[memoryview] = []
        size = 0
        for entry, batch in found:
            if size >= 2 * self._limits.page_bytes:
                return spans, batches, entry.position
            if partition := state.partitions.get(entry.key):
                first_offset = max(partition.start_offset, offsets.get(entry.key, 0))
                skip = max(start - entry.position, first_offset - entry.offset, 0)
                stop = min(entry.count, end - entry.position)
                if skip < stop:
                    topic = state.topic_of(entry.key).name
                    spans.append(Span(topic, partition.index, entry.position, skip, stop, entry.size))
                    batches.append(batch)
                    size += entry.size
        return spans, batches, end

    def _check_intact(self, names: Sequence[str], cursor: Cursor, starts: Starts | None) -> None:
        state = self._state
        if cursor.log_id != state.cluster_id or cursor.as_of > state.head.cut:
            raise Corrupt(REPLACED)
        if state.last_removal_cut <= cursor.as_of:
            return

        def missed(removal: Removal) -> bool:
            ahead = removal.below > cursor.position and (cursor.end is None or removal.first < cursor.end)
            return ahead and removal.cut > cursor.as_of

        def partitions_of(topic: Topic) -> list[Partition]:
            if starts is None:
                return topic.partitions
            started = self._started({topic.id: starts.get(topic.id, {})})
            return [partition for partition, offset in started if partition.start_offset > (offset or 0)]

        deleted = state.deleted_topics
        losses = [
            (deleted[name].below, f"topic {name!r} was deleted" if name else "topics were deleted")
            for name in ((*names, "") if names else deleted)
            if name in deleted and missed(deleted[name]) and (not name or self._shows(name))
        ]
        losses += [
            (topic.removal.below, f"topic {topic.name!r} was trimmed, by hand or by its retention")
            for topic in self._topics(names)
            if missed(topic.removal) and any(missed(partition.removal) for partition in partitions_of(topic))
        ]
        if losses:
            intact_from, cause = max(losses)
            raise Trimmed(
                f"{cause}, so records between positions {cursor.position} and {intact_from} are gone",
                intact_from,
            )
