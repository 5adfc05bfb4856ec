"""Group commit on a single server: everything that is waiting goes into one block, one sync and one cut.

There is no timer. A commit begins when the last one has ended and something is waiting.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from plait.errors import Error, Unavailable
from plait.log import producers
from plait.log.append import Append
from plait.log.intake import Intake
from plait.log.ledger import ChangeResult
from plait.log.recovery import Recovered
from plait.log.watchers import EVERYTHING, Watchers
from plait.ordering.box import EmbeddedBox
from plait.ordering.changes import Change
from plait.ordering.sequencer import next_cut
from plait.runtime.seams import Buffer, Runtime
from plait.storage.blocks import BLOCK_HEADER_BYTES
from plait.storage.journal import DiskFull, Journal, create_segment
from plait.storage.limits import Limits
from plait.storage.segments import Segment
from plait.storage.store import Store
from plait.wire.batch import STAMP_BYTES, stamp

BRIEF_COMMIT_BYTES = 64 << 10
DISK_FULL = "the server's disk is full; free some space, or trim or delete a topic"

logger = logging.getLogger("plait")

# Told None once all that came before it is ordered, or the reason why that was voided.
Waiter = Callable[[Error | None], None]
_Proposal = tuple[Change, asyncio.Future[ChangeResult]]


class Committer:
    def __init__(
        self, runtime: Runtime, store: Store, recovered: Recovered, watchers: Watchers, limits: Limits
    ) -> None:
        self._runtime = runtime
        self._store = store
        self._ledger = recovered.replayed.ledger
        self._state = self._ledger.state
        self._box = EmbeddedBox(recovered.journal, self._state.head.cut)
        self._watchers = watchers
        self._limits = limits
        self.intake = Intake(self._state)

        self._work = asyncio.Event()
        self._waiters: list[Waiter] = []
        self._proposals: list[_Proposal] = []
        self._roll_requests: list[asyncio.Future[None]] = []
        self._segment_first_cut = recovered.replayed.first_cut
        self._mark_wanted = False
        self._stopping = False
        self.busy_since: float | None = None  # by the loop's clock
        self._refused_bytes = 0  # the size of the last commit, if it found no room

    @property
    def journal(self) -> Journal:
        return self._box.journal

    def has_room(self) -> bool:
        return self.journal.has_room(self._refused_bytes or BRIEF_COMMIT_BYTES)

    def when_ordered(self, waiter: Waiter) -> None:
        """Waiters are told in the order in which they came."""
        self._waiters.append(waiter)
        self._work.set()

    def propose(self, change: Change) -> asyncio.Future[ChangeResult]:
        result: asyncio.Future[ChangeResult] = asyncio.get_running_loop().create_future()
        self._proposals.append((change, result))
        self._work.set()
        return result

    def roll(self) -> asyncio.Future[None]:
        """Close the open segment, if there is room for another."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._roll_requests.append(done)
        self._work.set()
        return done

    def sync_mark(self) -> None:
        self._mark_wanted = True
        self._work.set()

    def stop(self) -> None:
        """Have `run` return once it has committed what is waiting."""
        self._stopping = True
        self.sync_mark()

    async def run(self) -> None:
        """Any error ends it, and the server must then stop: what the disk holds is no longer known."""
        loop = asyncio.get_running_loop()
        while self._work.is_set() or not self._stopping:
            await self._work.wait()
            self._work.clear()
            self.busy_since = loop.time()
            await self._commit()
            if self._roll_requests or self._segment_is_full():
                await self._roll()
            if self._mark_wanted:
                self._mark_wanted = False
                await self._store.disk.run(self.journal.sync_mark)
            self.busy_since = None

    async def _commit(self) -> None:
        appends, self.intake.unwritten = self.intake.unwritten, []
        waiters, self._waiters = self._waiters, []
        proposals, self._proposals = self._proposals, []
        live = [append for append in appends if append.partition.key in self._state.partitions]
        changes = [change for change, _ in proposals]
        results = await self._write(live, changes)
        if results is not None:
            self.intake.settle(appends)
            for waiter in waiters:
                waiter(None)
        else:
            # What arrived meanwhile was judged against this commit, so it is void too.
            self.intake.void()
            waiters, self._waiters = waiters + self._waiters, []
            for waiter in waiters:
                waiter(Unavailable(DISK_FULL, "replicas"))
            if live:
                live, results = [], await self._write([], changes)  # alone they may use the reserve
        for number, (_, future) in enumerate(proposals):
            if not future.done():
                future.set_result(results[number] if results else Unavailable(DISK_FULL, "replicas"))
        if self._watchers:
            self._wake_readers(live, changed=bool(proposals))

    async def _write(self, appends: list[Append], changes: list[Change]) -> list[ChangeResult] | None:
        """Commit and apply one cut. Returns None if there was no room for it."""
        if not (appends or changes):
            return []
        # A batch takes its shard only now, between two cuts, so no change of homes can strand it.
        advances: dict[int, int] = {}
        labels: list[tuple[int, int]] = []
        pieces: list[Buffer] = []
        start = location = self.journal.end + BLOCK_HEADER_BYTES
        for append in appends:
            partition = append.partition
            shard = append.shard = partition.home
            append.leader_epoch = partition.leader_epoch
            append.location = location
            location += len(append.data)
            advances[shard] = advances.get(shard, 0) + append.header.count
            labels.append((shard, partition.key))
            pieces += stamp(append.header, append.offset, append.leader_epoch), append.data[STAMP_BYTES:]
        size = location - start
        cut = next_cut(self._state.head, advances, changes, self._runtime.now_ms())
        try:
            commit = partial(self._box.commit, cut, labels, pieces, size)
            await self._store.disk.run(commit, brief=size <= BRIEF_COMMIT_BYTES)
        except DiskFull:
            if not self._refused_bytes:
                logger.error("refusing appends: %s", DISK_FULL)
            self._refused_bytes = max(size, 1)
            return None
        if size and self._refused_bytes:
            logger.warning("the disk has room again, and appends succeed")
            self._refused_bytes = 0
        for append in appends:
            self._ledger.stage(append)
        return self._ledger.apply(cut, self._store.open_index)

    def _wake_readers(self, appends: list[Append], *, changed: bool) -> None:
        if changed:  # a topic may be gone, or a partition moved
            self._watchers.wake_all()
        elif appends:
            keys = dict.fromkeys(append.partition.key for append in appends)
            self._watchers.wake([*keys, *(self._state.topic_of(key).name for key in keys), EVERYTHING])

    def _segment_is_full(self) -> bool:
        cuts = self._state.head.cut - self._segment_first_cut
        return cuts > 0 and (
            self.journal.end >= self._limits.segment_bytes
            or max(cuts, len(self._store.open_index)) >= self._limits.segment_batches
        )

    async def _roll(self) -> None:
        requests, self._roll_requests = self._roll_requests, []
        store, head = self._store, self._state.head
        old, old_journal, old_index = store.segments[-1], self.journal, store.open_index
        new = Segment(old.last + 1, old.last + 1, head.tail)
        producers.forget_idle(self._state, self._limits)
        checkpoint, salt = self._state.checkpoint(), self._runtime.random.getrandbits(64)

        def switch() -> None:
            end = create_segment(store.disk, new, salt, checkpoint, self._limits)
            self._box.journal = Journal(store.disk, new, end, self._limits)
            old_journal.seal()
            store.save_index(old, old_index.encode(old_journal.end))

        try:
            await store.disk.run(switch)
        except DiskFull:
            pass  # the segment goes on past its limit, while it has room
        else:
            store.begin_segment(new)
            self._segment_first_cut = head.cut
        for done in requests:
            if not done.done():
                done.set_result(None)
