"""Keeps every shard at full strength: copies the shards that are short, and mends damaged files."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import takewhile

from plait.errors import Conflict, Corrupt, Error, Unavailable
from plait.log import shards
from plait.log.archive import Archive
from plait.log.local import Local
from plait.log.order import Order
from plait.log.queries import Selection
from plait.log.rewrite import stays_on_disk
from plait.log.state import Shard, State
from plait.ordering.changes import AddCopy, Unswept
from plait.storage.annex import Annex
from plait.storage.cold.formats import Batch
from plait.storage.cold.reader import read_parts
from plait.storage.journal import DiskFull, running_out_of_space
from plait.storage.runs import Writer, write_segment
from plait.storage.segments import Segment
from plait.storage.store import Store

MAX_MEND_RETRY_SECONDS = 300.0
BUCKET_RETRIES = 5  # of one run, before all that was copied of its shard is given up

logger = logging.getLogger("plait")


def copiers(state: State, shard: Shard, lost_before_ms: int) -> list[int]:
    """The servers that should copy a finalized shard. Each works this out for itself, and all agree."""
    holders = [state.servers[server] for server in state.holders(shard)]
    sound = [s for s in holders if s.role == "active" and (s.up or s.down_ms > lost_before_ms)]
    zones = {server.zone for server in sound}
    others = [s for s in state.members() if s.up and s.role == "active" and s not in holders]
    others.sort(key=lambda server: (server.id + shard.id) % len(state.servers))
    chosen = []
    for server in others:  # even beyond full strength: it may have been written while a zone was down
        if server.zone not in zones and len(zones) < state.replicas:
            zones.add(server.zone)
            chosen.append(server.id)
    rest = [server.id for server in others if server.id not in chosen]
    return chosen + rest[: max(0, state.replicas - len(sound) - len(chosen))]


class Copies:
    def __init__(self, local: Local, archive: Archive, order: Order) -> None:
        self._local = local
        self._state = local.ledger.state
        self._holdings = local.holdings
        self._holding = shards.Holding(self._state)
        self._archive = archive
        self._order = order
        self._mend_at: dict[tuple[Store, Segment], tuple[float, float]] = {}  # when next, and after what wait
        self._withdrawn = False  # and no sweep has begun since
        self._copying = False

    def allow_sweep(self) -> bool:
        """Whether one may begin now. If so, the next copy or mending makes it void."""
        if not self._copying:
            self._withdrawn = False
        return not self._copying

    async def copy_short_shards(self) -> None:
        state = self._state
        if state.me not in state.servers or not state.servers[state.me].up:
            return
        # Only the replicas know where a partition ended until they have handed it over.
        written = {partition.shard for partition in state.partitions.values()}
        for number in sorted(self._holding.all() - written):
            shard = state.shards.get(number)
            if shard and shard.final_cut is not None:
                try:
                    if number not in self._holdings.annexes and self._should_copy(shard):
                        await self._copy(shard)
                    if number in self._holdings.annexes and state.me not in shard.copies:
                        await self._order.propose(AddCopy(number, state.me))
                except (Error, DiskFull) as error:
                    logger.debug("shard %d cannot be copied yet: %r", number, error)

    async def drop_spent_annexes(self) -> None:
        annexes = self._holdings.annexes
        for number in sorted(annexes.keys() - self._holding.all() if annexes else ()):
            store = annexes.pop(number)
            await store.retire(store.segments)
            await store.disk.run(Annex(self._holdings.main.disk, number).wipe)

    async def mend(self, store: Store, annexed: int | None) -> None:
        """Write each damaged segment anew, from whichever copy has each batch whole."""
        now = asyncio.get_running_loop().time()
        for segment in list(store.damage):
            due, waited = self._mend_at.get((store, segment), (now, self._local.limits.upkeep_seconds))
            if now < due:
                continue
            self._mend_at[store, segment] = (now + waited, min(2 * waited, MAX_MEND_RETRY_SECONDS))
            if segment == store.segments[-1]:
                await self._local.scribe.roll()
            if segment == store.segments[-1]:
                continue
            state = self._state
            held = self._holding.all()
            held = (
                {s for s in held if state.me in state.shards[s].replicas}
                if annexed is None
                else held & {annexed}
            )
            end = store.segments[store.segments.index(segment) + 1].start
            run = segment._replace(generation=segment.generation + 1, cold=0)
            if segment.cold and store.tier and store.tier.ready:
                run = store.tier.made_cold(run)
            elif segment.cold and self._local.scribe.journal.spare_bytes() < self._local.limits.segment_bytes:
                continue
            try:
                if not (segment.cold and await self._mend_stub(store, segment, run)):
                    await self._withdraw_sweeps()
                    await self._write(store, run, held, end, whole=True)
            except (Error, DiskFull):
                continue
            await store.replace([segment], run)
            del self._mend_at[store, segment]
            logger.warning("mended %s", segment.name)

    async def _mend_stub(self, store: Store, segment: Segment, run: Segment) -> bool:
        """From its own parts, if it is only the stub that is damaged."""
        if not ((tier := store.tier) and tier.ready):
            return False
        folder = tier.folder.name
        with suppress(Corrupt):
            folder = (await tier.pointer(store.disk, segment)).folder

        async def fill(writer: Writer) -> None:
            async for batches in read_parts(tier.bucket, folder, segment):
                await writer.put(batches)

        try:
            await self._publish(store, run, fill)
        except Corrupt:
            return False
        return True

    async def _withdraw_sweeps(self) -> None:
        """Another server's batches may have records that a tombstone has yet to remove."""
        state = self._state
        if self._withdrawn or not state.servers:
            return
        await self._order.fresh()
        if any(topic.retention.compaction or topic.sweeps for topic in state.topics.values()):
            if isinstance(refusal := await self._order.propose(Unswept(state.me)), Error):
                raise refusal
            self._withdrawn = True

    def _should_copy(self, shard: Shard) -> bool:
        lost_before_ms = self._local.runtime.now_ms() - round(1000 * self._local.limits.copy_after_seconds)
        return self._state.me in (*shard.copies, *copiers(self._state, shard, lost_before_ms))

    async def _copy(self, shard: Shard) -> None:
        annex = Annex(self._holdings.main.disk, shard.id)
        store = self._holdings.new_annex(shard.id, ())
        segments: list[Segment] = []
        start = shard.first_position
        self._copying = True
        try:
            await self._withdraw_sweeps()
            while start < shard.end_position:
                if not self._should_copy(shard):
                    raise Conflict("its own server has come back")
                run, start = await self._copy_run(
                    store, shard, Segment(len(segments), len(segments), start, 1)
                )
                segments.append(run)
            segments.append(Segment(len(segments), len(segments), start))
            with running_out_of_space():
                await annex.run(partial(annex.seal, segments[-1]))
        except (Error, DiskFull):
            await annex.run(annex.wipe)
            raise
        finally:
            self._copying = False
        self._holdings.annexes[shard.id] = self._holdings.new_annex(shard.id, segments)
        logger.info("copied shard %d", shard.id)

    async def _copy_run(self, store: Store, shard: Shard, run: Segment) -> tuple[Segment, int]:
        """Old records go straight to the bucket, since a shard may be larger than the disk."""
        tier, end, failures = store.tier, shard.end_position, 0
        while True:
            attempt = run
            try:
                if tier and tier.ready:
                    found: list[Batch] = []
                    position = run.start
                    while position < end and not found:
                        found, position, *_ = await self._archive.scan({shard.id}, Selection(), position, end)
                    if found and tier.is_old(found[0][0].appended_ms):
                        attempt = tier.made_cold(run)
                return attempt, await self._write(store, attempt, {shard.id}, end, whole=False)
            except Unavailable as error:
                failures += 1
                if error.layer != "bucket" or failures > BUCKET_RETRIES:
                    raise
            await asyncio.sleep(self._local.limits.upkeep_seconds)

    async def _write(
        self, store: Store, run: Segment, held: Collection[int], end: int, *, whole: bool
    ) -> int:
        """Write the shards' batches up to `end`, or unless `whole` until the run is full, and say how far."""
        limits, tier = self._local.limits, store.tier
        position = run.start

        async def fill(writer: Writer) -> None:
            nonlocal position
            while position < end and (
                whole
                or position == run.start
                or (writer.size < limits.segment_bytes and writer.batches < limits.segment_batches)
            ):
                if self._local.scribe.journal.spare_bytes() <= 0 and not whole:
                    raise DiskFull
                found, position, *_ = await self._archive.scan(held, Selection(), position, end)
                for entry, batch in found:
                    if not entry.matches(batch):
                        raise Corrupt(f"the batch at position {entry.position} was damaged on its way here")
                if run.cold and tier and not whole:
                    old = list(takewhile(lambda pair: tier.is_old(pair[0].appended_ms), found))
                    if len(old) < len(found) and (old or writer.batches):
                        position = found[len(old)][0].position
                        await writer.put(old)
                        return
                await writer.put(found)

        await self._publish(store, run, fill)
        return position

    async def _publish(self, store: Store, run: Segment, fill: Callable[[Writer], Awaitable[None]]) -> None:
        salt = self._local.runtime.random.getrandbits(64)
        await write_segment(store, run, salt, partial(stays_on_disk, self._state), fill)
