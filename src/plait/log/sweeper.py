"""Rids this server's files of superseded records, old tombstones and aborted batches, and declares it."""

import asyncio
import logging
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from plait.errors import Corrupt, Error
from plait.log import watermarks
from plait.log.archive import Archive
from plait.log.backlog import Backlog, measure, too_young
from plait.log.backups import pauses_compaction
from plait.log.copies import Copies
from plait.log.local import Local
from plait.log.order import Order
from plait.log.rewrite import Rewriter, in_blocks
from plait.log.sieve import Plan, Sieve
from plait.log.state import Topic
from plait.log.transactions import is_aborted
from plait.ordering.changes import Sweep, Swept
from plait.runtime.bucket import BucketError
from plait.storage.index import Entry, Index, keys_of_topic
from plait.storage.journal import DiskFull
from plait.storage.segments import Segment
from plait.storage.store import Store, View
from plait.wire.batch import read_header

MAX_TOPICS_PER_SWEEP = 1000
MIN_GATHERING_SHARE = 0.1  # of `compact_after_seconds`, however low the dirty ratio
REST_WHEN_LOOKING = 19  # as a multiple of the time that a look at the backlogs took
# A sweep may copy this many bytes for each that it frees. For the rest, the next one waits at this rate.
COPIED_PER_FREED = 8
WASTE_BYTES_PER_SECOND = 256 << 10

logger = logging.getLogger("plait")


class _Job(NamedTuple):
    topic: Topic
    backlog: Backlog
    old: Sweep
    goal: Sweep
    due: bool  # if not, it only joins a sweep that is made anyway


class Sweeper:
    """One sweep serves all topics that are ready, since they share files."""

    def __init__(
        self,
        local: Local,
        archive: Archive,
        order: Order,
        copies: Copies,
        rewriter: Callable[[Store], Rewriter],
    ) -> None:
        self._local = local
        self._state = local.ledger.state
        self._limits = local.limits
        self._archive = archive
        self._order = order
        self._copies = copies
        self._rewriter = rewriter
        self._now = asyncio.get_running_loop().time
        self._look_at = 0.0
        self._rested_at = 0.0
        self._stuck: dict[int, float] = {}  # by topic: until when it is left alone
        self._unripe: dict[int, object] = {}  # by topic: how it stood when too little of it was new
        self._aborts_seen = (0, 0)  # how many there were, and at which cut
        self._aborts_since = 0.0  # when the last transaction that was open then had ended

    async def sweep(self, meanwhile: Callable[[], Awaitable[object]]) -> None:
        """If one is due. It may take long, so other work on the files is done `meanwhile`."""
        try:
            if self._now() >= self._look_at:
                await self._sweep(meanwhile)
        except (Error, DiskFull) as error:
            logger.debug("the sweep must wait: %r", error)
            self._look_at = self._now() + self._limits.compact_after_seconds

    async def _sweep(self, meanwhile: Callable[[], Awaitable[object]]) -> None:
        state, local = self._state, self._local
        if state.servers and not (state.me in state.servers and state.servers[state.me].up):
            return
        began, sieve = self._now(), Sieve(state, local.holdings.main.disk, self._limits.compaction_keys)
        stores = local.holdings.stores()
        jobs, aborts = [] if pauses_compaction(state) else await self._jobs(), self._aborts_due()
        self._look_at = self._now() + min(
            REST_WHEN_LOOKING * (self._now() - began), self._limits.compact_after_seconds
        )
        if not (aborts or any(job.due for job in jobs)):
            return
        if stores != local.holdings.stores() or not self._copies.allow_sweep():
            return
        for job in jobs:
            if sieve.room:
                await self._plan(sieve, job)
        if pauses_compaction(state):  # the plans may rest on what came after the backup's cut
            sieve.plans.clear()
        doomed = self._aborted_positions(aborts)
        if not (sieve.plans or aborts):
            return
        local.holdings.note_sweep({number: plan.new.below for number, plan in sieve.plans.items()})
        waste, damage = 0, None
        for store, segment in self._segments(stores):
            try:
                if await self._needs_sifting(store, segment, sieve, doomed):
                    copied, freed = await self._rewriter(store).sift(segment, sieve.sift)
                    waste += copied - COPIED_PER_FREED * freed
                    await meanwhile()
            except (Corrupt, BucketError) as error:  # the other files still shrink
                damage = error
        if sieve.room:
            rest = min(waste / WASTE_BYTES_PER_SECOND, self._limits.dead_data_seconds)
            self._rested_at = max(self._rested_at, self._now() + rest)
        if damage:
            raise damage
        swept = {number: plan.new for number, plan in sieve.plans.items()}
        await self._order.propose(Swept(state.me, sieve.as_of, swept, aborts))

    def _segments(self, stores: list[Store]) -> Iterator[tuple[Store, Segment]]:
        """Oldest first. They go by their numbers, since they may be merged meanwhile."""
        for store in stores:
            number, last = 0, store.segments[-1].last
            while number <= last and store in self._local.holdings.stores():
                segment = store.segments[bisect_left(store.segments, number, key=attrgetter("last"))]
                number = segment.last + 1
                yield store, segment

    async def _jobs(self) -> list[_Job]:
        now = self._now()
        self._stuck = {number: until for number, until in self._stuck.items() if until > now}
        self._unripe = {n: known for n, known in self._unripe.items() if n in self._state.topics_by_number}
        jobs = []
        for topic in [topic for topic in self._state.topics.values() if topic.retention.compaction]:
            if topic.number not in self._stuck and (job := await self._job(topic)):
                jobs.append(job)
        return sorted(jobs, key=lambda job: (not job.due, job.old.below))[:MAX_TOPICS_PER_SWEEP]

    async def _job(self, topic: Topic) -> _Job | None:
        state, policy, now_ms = self._state, topic.retention.compaction, self._local.runtime.now_ms()
        old, end = watermarks.sweep_of(topic, state.me), min(topic.end_position, topic.held_from)
        # The others' tombstones wait for this server, so it keeps up with the foremost.
        goal = Sweep(
            max([old.below, *(min(sweep.below, topic.held_from) for sweep in topic.sweeps.values())]),
            max(old.cleared, min(watermarks.tombstones_expired(topic, now_ms), topic.held_from)),
        )
        if policy is None or (goal == old and end <= old.below):
            return None
        standing = (old, goal, end, topic.configured, topic.removal.cut)
        if self._unripe.get(topic.number) == standing:
            return None
        stores = self._local.holdings.stores()
        try:
            backlog = await measure(state, stores, topic, old.below, too_young(policy, now_ms), now_ms)
        except Corrupt:  # the store has reported it
            return None
        due = goal != old
        if backlog.is_ripe(policy) or backlog.is_overdue(policy):
            goal = Sweep(max(end, old.below), goal.cleared)
            gather_seconds = self._limits.compact_after_seconds * max(policy.dirty_ratio, MIN_GATHERING_SHARE)
            due |= backlog.waited_ms >= 1000 * gather_seconds
        due = (due and self._now() >= self._rested_at) or backlog.is_overdue(policy)
        if goal != old:
            return _Job(topic, backlog, old, goal, due)
        if policy.max_lag_ms is None and not policy.min_lag_ms:  # time alone will change nothing
            self._unripe[topic.number] = standing
        return None

    async def _plan(self, sieve: Sieve, job: _Job) -> None:
        topic, backlog, old, goal, _ = job
        if (policy := topic.retention.compaction) is None:
            return
        young, wanted = too_young(policy, self._local.runtime.now_ms()), range(old.below, goal.below)
        room, pause = sieve.room, self._limits.compact_after_seconds
        try:
            latest, below = await sieve.learn(self._archive, topic, backlog.partitions, wanted, young)
        except Error as error:
            logger.debug("topic %s cannot be compacted yet: %r", topic.name, error)
            sieve.room, self._stuck[topic.number] = room, self._now() + pause
            return
        if (new := Sweep(below, goal.cleared)) != old:
            sieve.plans[topic.number] = Plan(old, new, latest)
        if below < goal.below and sieve.room:  # it has met a record that is undecided or young
            lag_seconds = pause if policy.max_lag_ms is None else policy.max_lag_ms / 1000
            self._stuck[topic.number] = self._now() + min(pause, lag_seconds)

    def _aborts_due(self) -> int:
        """How many of the first should be gone, or 0.

        Forgetting one hides the outcome of all transactions that began before it, so their clients get time.
        """
        state, limits, now = self._state, self._limits, self._now()
        swept = watermarks.aborts_swept(state, state.me)
        if state.aborts - swept > limits.aborts:
            return state.aborts - limits.aborts // 2
        seen, cut = self._aborts_seen
        if seen <= swept:
            self._aborts_seen, self._aborts_since = (state.aborts, state.head.cut), now
        elif any(transaction.id.cut <= cut for transaction in state.transactions.values()):
            self._aborts_since = now
        elif now - self._aborts_since >= limits.abort_seconds:
            return seen
        return 0

    def _aborted_positions(self, aborts: int) -> list[range]:
        """Where the batches may lie that are due: sorted, and apart."""
        state = self._state
        numbers = range(watermarks.aborts_swept(state, state.me), aborts)
        listed = state.aborted.values() if numbers else ()
        merged: list[range] = []
        for since, until in sorted(
            (a.since, a.until) for some in listed for a in some if a.number in numbers
        ):
            if merged and since <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(until, merged[-1].stop))
            else:
                merged.append(range(since, until))
        return merged

    async def _needs_sifting(self, store: Store, segment: Segment, sieve: Sieve, doomed: list[range]) -> bool:
        async def aborted(entry: Entry, batch: memoryview) -> bool:
            return is_aborted(self._state, read_header(batch), entry.position)

        with store.view() as view:
            place = view.segments.index(segment)
            end = view.segments[place + 1].start if place < view.open else self._state.head.tail
            spans = [span for span in doomed if span.start < end and span.stop > segment.start]
            if spans and await self._any(view, place, _within(await view.index(place), spans), aborted):
                return True
            present = (await view.directory(place)).keys if sieve.plans else ()
            keys = [
                key
                for number, plan in sieve.plans.items()
                for key in keys_of_topic(present, number)
                if (reach := plan.reach(key)) and reach.start < end and reach.stop > segment.start
            ]
            await asyncio.sleep(0)
            if not keys:
                return False
            index = await view.index(place)
            entries = (entry for key in keys for entry in index.partition_entries(key))
            return await self._any(view, place, filter(sieve.touches, entries), sieve.thins)

    async def _any(
        self,
        view: View,
        place: int,
        entries: Iterable[Entry],
        test: Callable[[Entry, memoryview], Awaitable[bool]],
    ) -> bool:
        partitions = self._state.partitions
        kept = (e for e in entries if e.key in partitions and e.end_offset > partitions[e.key].start_offset)
        for block in in_blocks(kept, attrgetter("size"), self._limits):
            for entry, read in zip(block, await view.read_each(place, [[e] for e in block]), strict=True):
                if isinstance(read, Error):
                    raise read
                if await test(entry, read[0]):
                    return True
            await asyncio.sleep(0)
        return False


def _within(index: Index, spans: list[range]) -> Iterator[Entry]:
    for span in spans:
        for entry in index.ordered_entries(span.start, None):
            if entry.position >= span.stop:
                break
            yield entry
