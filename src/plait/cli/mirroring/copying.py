"""The mirror's loop. After any failure it begins a new attempt, from what Plait has committed."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

import plait
from plait.cli.mirroring import marks
from plait.cli.mirroring.brokers import Brokers, Layout, Place
from plait.cli.mirroring.marks import Claim, Mark
from plait.cli.mirroring.source import EARLIEST, LATEST, OutOfRange, Piece, Source
from plait.cli.mirroring.writer import Entry, Writer
from plait.cli.output import say
from plait.runtime.system import SystemRuntime
from plait.wire.address import Address
from plait.wire.topics import INTERNAL_PREFIX, ORDERED_SUFFIX

LOOK_SECONDS = 5.0  # between looks for new topics and partitions
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 2.0
PATIENCE_SECONDS = 30.0  # of a mirror that does not follow
FETCHES_AHEAD = 2

_Fetched = asyncio.Queue[list[Piece] | Exception]


class _Changed(Exception):
    """The source's topics, partitions or leaders are no longer those that the attempt began with."""


@dataclass(frozen=True)
class Task:
    topics: Sequence[str]  # none is all
    follow: bool
    skip_removed: bool


class Mirror:
    """`report` is called after each commit."""

    def __init__(
        self,
        task: Task,
        source: Brokers,
        target: Brokers,
        log: plait.AsyncLog,
        report: Callable[["Mirror"], None],
    ) -> None:
        self._task = task
        self._brokers, self._source = source, Source(source)
        self._target, self._log = target, log
        self._report = report
        self._runtime = SystemRuntime()
        self._marks: dict[Place, Mark] = {}
        self._stable: dict[Place, int] = {}  # where the source ends, as far as is known
        self._stops: dict[Place, int] = {}
        self._trouble: str | None = None
        self._well_at = time.monotonic()
        self._passed_over: set[str] = set()
        self.topics: list[str] = []
        self.records = 0

    @property
    def behind(self) -> int:
        """In offsets, of which some may hold no record."""
        return sum(max((self._stops or self._stable)[p] - mark.offset, 0) for p, mark in self._marks.items())

    async def run(self) -> None:
        try:
            claim = await self._claim()
            while not await self._succeeds(claim):
                self._hang_up()
                pause = max(time.monotonic() - self._well_at, FIRST_PAUSE_SECONDS) if self._trouble else 0
                await asyncio.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        finally:
            self._hang_up()

    async def _claim(self) -> Claim:
        try:
            cluster, _ = await self._brokers.layouts(self._task.topics or None)
        except plait.Unavailable as error:  # a broker that wants TLS or a login only hangs up
            raise plait.Unavailable(f"{error}; check the address, --tls and --sasl") from None
        if cluster == (await self._target.layouts([]))[0]:
            raise plait.Invalid("the source is the very log that it would be copied to")
        claim = Claim(cluster, self._runtime.random.getrandbits(63))
        await marks.claim(self._log, claim)
        return claim

    async def _succeeds(self, claim: Claim) -> bool:
        try:
            await self._attempt(claim)
        except _Changed:
            return False
        except (plait.Unavailable, plait.OutcomeUnknown, OutOfRange) as error:
            if self._trouble is None:
                self._well_at = time.monotonic()
            if not self._task.follow and time.monotonic() - self._well_at > PATIENCE_SECONDS:
                raise plait.Unavailable(f"{error}; run the command again to go on") from None
            if str(error) != self._trouble:
                say(f"{error}; trying again")
            self._trouble = str(error)
            return False
        return True

    async def _attempt(self, claim: Claim) -> None:
        layouts = await self._look(claim)
        if self._stops:  # what has been made since it began is left for another run
            layouts = {name: layout for name, layout in layouts.items() if name in self.topics}
        led = self._brokers.by_leader(layouts)
        # In this order: only once earlier writers are fenced can the marks no longer move.
        writer = await Writer.take_over(self._target, f"{marks.TOPIC}-{claim.cluster}")
        stored = await marks.load(self._log, claim)
        starts, stable = await self._source.offsets(led, EARLIEST), await self._source.offsets(led, LATEST)
        placed = {}
        for name, layout in layouts.items():
            target = await self._match(name, layout)
            for index in range(len(layout.leaders)):
                place = Place(name, index)
                fresh = Mark(place, claim.cluster, layout.id, target.id, starts[place])
                placed[place] = self._resume(stored.get(place), fresh, target, stable[place])
            if len(target.partitions) < len(layout.leaders):  # only now that it has proved to be the copy
                await self._log.configure_topic(name, partitions=len(layout.leaders))
        await writer.find_leaders([*layouts, marks.TOPIC])
        if new := [mark for place, mark in placed.items() if mark != stored.get(place)]:
            await writer.commit(self._entries(new))
        self._marks, self._stable, self.topics = placed, stable, list(layouts)
        if not self._task.follow:
            self._stops = stable | self._stops
        await self._copy(claim, layouts, led, writer)

    async def _look(self, claim: Claim) -> dict[str, Layout]:
        cluster, layouts = await self._brokers.layouts(self._task.topics or None)
        if cluster != claim.cluster:
            raise plait.Conflict(f"the source is now a different cluster: {cluster}, not {claim.cluster}")
        for name in list(layouts):
            if name.endswith(ORDERED_SUFFIX) and name not in self._passed_over:
                self._passed_over.add(name)
                say(f"leaving out {name!r}: in Plait, a topic's name may not end in {ORDERED_SUFFIX!r}")
            if name in self._passed_over or name.startswith(INTERNAL_PREFIX) or name == marks.TOPIC:
                del layouts[name]
        return layouts

    async def _match(self, name: str, layout: Layout) -> plait.TopicInfo:
        """A topic that exists keeps its settings."""
        with suppress(plait.NotFound):
            return await self._log.describe_topic(name)
        compaction = await self._source.compaction_of(name)
        return await self._log.create_topic(name, len(layout.leaders), compact=compaction or False)

    def _resume(self, mark: Mark | None, fresh: Mark, target: plait.TopicInfo, end: int) -> Mark:
        place, start = fresh.place, fresh.offset
        anew = f"to copy it afresh, first delete {place.topic!r} from Plait"
        if mark is None or mark.target_id != target.id:
            held = target.partitions[place.partition] if place.partition < len(target.partitions) else None
            if held and held.end_offset > held.start_offset:
                raise plait.Conflict(f"{place} already has records in Plait that no mirror put there; {anew}")
            if held and held.stale:
                raise plait.Unavailable(f"no replica says whether {place} is empty in Plait", "replicas")
            return fresh
        if mark.cluster != fresh.cluster:
            raise plait.Conflict(
                f"{place.topic!r} was copied from cluster {mark.cluster}, and the source is a different"
                f" cluster, {fresh.cluster}; {anew}"
            )
        if mark.source_id and fresh.source_id and mark.source_id != fresh.source_id:
            raise plait.Conflict(f"the source's {place.topic!r} has been deleted and made again; {anew}")
        if mark.offset > end:
            raise plait.Conflict(
                f"the source has lost records: {place} ends at offset {end}, but was copied up to"
                f" {mark.offset}; {anew}"
            )
        if mark.offset < start:
            loss = (
                f"the source removed offsets {mark.offset} to {start - 1} of {place} before they were copied"
            )
            if not self._task.skip_removed:
                raise plait.Trimmed(f"{loss}; go on without them with --skip-removed")
            say(loss)
            return fresh
        return mark

    async def _copy(
        self, claim: Claim, layouts: dict[str, Layout], led: dict[Address, list[Place]], writer: Writer
    ) -> None:
        fetched: _Fetched = asyncio.Queue(FETCHES_AHEAD)
        jobs = [partial(self._read, leader, places, fetched) for leader, places in led.items()]
        jobs += [partial(self._watch, claim, layouts)] if self._task.follow else []
        tasks = [asyncio.create_task(_passing_failure(job, fetched)) for job in jobs]
        try:
            while self._task.follow or self.behind:
                outcomes = [await fetched.get(), *(fetched.get_nowait() for _ in range(fetched.qsize()))]
                await self._store([p for o in outcomes if isinstance(o, list) for p in o], writer)
                for outcome in outcomes:
                    if isinstance(outcome, Exception):
                        raise outcome
                if self._trouble:
                    say("copying again")
                    self._trouble = None
                self._report(self)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, leader: Address, places: list[Place], fetched: _Fetched) -> None:
        def unfinished(place: Place, offset: int) -> bool:
            return self._task.follow or offset < self._stops[place]

        offsets = {
            place: offset for place in places if unfinished(place, offset := self._marks[place].offset)
        }
        while offsets:
            pieces = await self._source.fetch(leader, offsets, self._stops)
            for piece in pieces:  # the others go first next time
                del offsets[piece.place]
                if unfinished(piece.place, piece.next_offset):
                    offsets[piece.place] = piece.next_offset
            await fetched.put(pieces)

    async def _watch(self, claim: Claim, layouts: dict[str, Layout]) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if await self._look(claim) != layouts:
                raise _Changed

    async def _store(self, pieces: list[Piece], writer: Writer) -> None:
        if not pieces:
            return
        moved = {piece.place: replace(self._marks[piece.place], offset=piece.next_offset) for piece in pieces}
        entries = [(piece.place, batch) for piece in pieces for batch in piece.batches]
        await writer.commit(entries + self._entries(list(moved.values())))
        self._marks |= moved
        self._stable |= {piece.place: piece.stable_offset for piece in pieces}
        self.records += sum(batch.records for _, batch in entries)

    def _entries(self, moved: list[Mark]) -> list[Entry]:
        return [(marks.HOME, batch) for batch in marks.as_batches(moved, self._runtime.now_ms())]

    def _hang_up(self) -> None:
        self._brokers.close()
        self._target.close()


async def _passing_failure(job: Callable[[], Awaitable[None]], fetched: _Fetched) -> None:
    try:
        await job()
    except Exception as error:
        await fetched.put(error)
