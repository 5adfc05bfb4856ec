"""Reading in the total order, a page at a time."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from plait.errors import Corrupt, NotFound, Trimmed
from plait.log import partition_reads
from plait.log.state import Removal, State, Topic
from plait.storage.index import Entry
from plait.storage.limits import Limits
from plait.storage.store import Store, View
from plait.wire.messages import Cursor, Page, Span

_NO_DATA = memoryview(b"")


class OrderedReader:
    """No names of topics means all topics."""

    def __init__(self, state: State, store: Store, limits: Limits) -> None:
        self._state = state
        self._store = store
        self._limits = limits

    def has_news(self, names: Sequence[str], cursor: Cursor) -> bool:
        """Whether a page might hold records. Raises Trimmed if some ahead of the cursor are gone."""
        self._check_intact(names, cursor)
        if not names:
            return cursor.position < self._state.head.tail
        return any(topic.end_position > cursor.position for topic in self._topics(names))

    def caught_up(self, cursor: Cursor) -> Page:
        """The page for a reader without news."""
        head = self._state.head
        return Page([], _NO_DATA, replace(cursor, position=max(cursor.position, head.tail), as_of=head.cut))

    async def page(self, names: Sequence[str], cursor: Cursor) -> Page:
        """Records from the cursor on, out of one segment. An empty page still moves the cursor."""
        state = self._state
        end = state.head.tail if cursor.end is None else min(state.head.tail, cursor.end)
        numbers = {topic.number for topic in self._topics(names)} if names else None
        with self._store.view() as view:
            place = await _first_place(view, view.place_of(cursor.position), numbers)
            index = await view.index(place)
            if place < view.open:
                end = min(end, view.segments[place + 1].start)
            # Nothing is awaited from here until the plan is made, so no removal can slip in between.
            self._check_intact(names, cursor)
            as_of = state.head.cut
            entries, spans, end = self._plan(
                index.ordered_entries(cursor.position, numbers), cursor.position, end
            )
            batches = await view.read(place, entries) if entries else []
        if len(batches) < len(entries):  # the next page will begin with the damage, and report it
            spans, end = spans[: len(batches)], entries[len(batches)].position
        return Page(
            spans,
            memoryview(b"".join(batches)),
            replace(cursor, position=max(end, cursor.position), as_of=as_of),
        )

    async def record_at(self, position: int) -> Page:
        head = self._state.head
        if position >= head.tail:
            raise NotFound(f"position {position} has not been given yet; the tail is {head.tail}")
        while True:
            try:
                page = await self.page((), Cursor(self._state.cluster_id, position, position + 1, head.cut))
            except Trimmed:
                continue  # something near it was removed meanwhile; look again
            if not page.spans:
                raise Trimmed(f"the record at position {position} has been removed", position + 1)
            return page

    async def position_at_time(self, names: Sequence[str], time_ms: int) -> int:
        """The first position whose record's time is `time_ms` or later, or else the tail."""
        position = self._state.head.tail
        with self._store.view() as view:
            for partition in [partition for topic in self._topics(names) for partition in topic.partitions]:
                if found := await partition_reads.first_at_time(view, partition, time_ms, below=position):
                    position = min(position, found.position)
                await asyncio.sleep(0)
        return position

    def _topics(self, names: Sequence[str]) -> Iterable[Topic]:
        topics = self._state.topics
        return [topics[name] for name in names if name in topics] if names else topics.values()

    def _plan(self, candidates: Iterator[Entry], start: int, end: int) -> tuple[list[Entry], list[Span], int]:
        """The kept batches that fit a page, and the position where the next page begins."""
        state, limits = self._state, self._limits
        entries: list[Entry] = []
        spans: list[Span] = []
        size = count = 0
        for seen, entry in enumerate(candidates):
            if entry.position >= end:
                break
            if size >= limits.page_bytes or count >= limits.page_records or seen >= limits.page_batches:
                return entries, spans, entry.position
            if partition := state.partitions.get(entry.key):
                skip = max(start - entry.position, partition.start_offset - entry.offset, 0)
                stop = min(entry.count, end - entry.position)
                if skip < stop:
                    topic = state.topic_of(entry.key).name
                    spans.append(Span(topic, partition.index, entry.position, skip, stop, entry.size))
                    entries.append(entry)
                    size += entry.size
                    count += entry.count
        return entries, spans, end

    def _check_intact(self, names: Sequence[str], cursor: Cursor) -> None:
        state = self._state
        if cursor.log_id != state.cluster_id or cursor.as_of > state.head.cut:
            raise Corrupt("the server's data was replaced or rolled back since this read began")
        if state.last_removal_cut <= cursor.as_of:
            return

        def missed(removal: Removal) -> bool:
            ahead = removal.below > cursor.position and (cursor.end is None or removal.first < cursor.end)
            return ahead and removal.cut > cursor.as_of

        deleted = state.deleted_topics
        losses = [
            (deleted[name].below, f"topic {name!r} was deleted" if name else "topics were deleted")
            for name in ((*names, "") if names else deleted)
            if name in deleted and missed(deleted[name])
        ]
        losses += [
            (topic.removal.below, f"topic {topic.name!r} was trimmed")
            for topic in self._topics(names)
            if missed(topic.removal) and any(missed(partition.removal) for partition in topic.partitions)
        ]
        if losses:
            intact_from, cause = max(losses)
            raise Trimmed(
                f"{cause}, so records between positions {cursor.position} and {intact_from} are gone",
                intact_from,
            )


async def _first_place(view: View, place: int, topics: set[int] | None) -> int:
    """Skip the segments that hold none of these topics."""
    while topics is not None and place < view.open:
        if any(map((await view.directory(place)).has_topic, topics)):
            break
        place += 1
    return place
