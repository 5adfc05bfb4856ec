"""Writes the journal: a block for each group commit, and a new segment when one is full.

There is no timer. A commit begins when the last one has ended and something is waiting.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import msgspec

from plait.log import producers
from plait.log.append import Append
from plait.log.ledger import Ledger, Snapshot
from plait.ordering.cut import Cut
from plait.runtime.seams import Buffer, Runtime
from plait.storage.blocks import BLOCK_HEADER_BYTES
from plait.storage.journal import DiskFull, Journal, create_segment
from plait.storage.limits import Limits
from plait.storage.segments import Segment
from plait.storage.store import Store
from plait.wire.batch import STAMP_BYTES, stamp

BRIEF_COMMIT_BYTES = 64 << 10
DISK_FULL = "disk is full; free some space, or trim or delete a topic"

logger = logging.getLogger("plait")

Step = Cut | Snapshot


class Trailer(msgspec.Struct, array_like=True, gc=False):
    """A block's trailer: the shard and partition key of each batch in it, and steps of the order."""

    labels: list[tuple[int, int]]
    steps: list[Step]


decode_trailer = msgspec.msgpack.Decoder(Trailer).decode
_encode = msgspec.msgpack.Encoder().encode


def stamped(appends: Sequence[Append]) -> list[Buffer]:
    pieces: list[Buffer] = []
    for append in appends:
        pieces += stamp(append.header, append.offset, append.leader_epoch), append.data[STAMP_BYTES:]
    return pieces


class Scribe:
    """Any error but a full disk ends `run`. The server must then stop: what the disk holds is unknown."""

    def __init__(
        self, runtime: Runtime, store: Store, ledger: Ledger, journal: Journal, steps: int, limits: Limits
    ) -> None:
        self._runtime = runtime
        self._store = store
        self._ledger = ledger
        self._limits = limits
        self.journal = journal
        self._steps = steps  # in the open segment
        self._work = asyncio.Event()
        self._roll_requests: list[asyncio.Future[None]] = []
        self._roll_refused = False
        self._unmarked = False
        self._upkeep_due = False
        self._stopping = False
        self._refused_bytes = 0  # the size of the last commit, if it found no room
        self._busy_since: float | None = None
        self.full = False
        self.rolling = False  # meanwhile no cut may be applied

    def wake(self) -> None:
        self._work.set()

    def busy_seconds(self) -> float:
        """How long the present write has taken."""
        return 0.0 if self._busy_since is None else asyncio.get_running_loop().time() - self._busy_since

    def roll(self) -> asyncio.Future[None]:
        """Close the open segment, if there is room for another."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._roll_requests.append(done)
        self._work.set()
        return done

    def upkeep(self) -> None:
        """Sync the mark, and see whether the disk has room."""
        self._upkeep_due = True
        self._work.set()

    def stop(self) -> None:
        """Have `run` return once it has committed what is waiting."""
        self._stopping = True
        self.upkeep()

    async def run(self, commit: Callable[[bool], Awaitable[bool]], resumed: Callable[[], object]) -> None:
        """`commit(everything)` writes what waits, and says whether every applied cut is now on disk."""
        loop = asyncio.get_running_loop()
        while self._work.is_set() or not self._stopping:
            await self._work.wait()
            self._work.clear()
            upkeep, self._upkeep_due = self._upkeep_due, False
            self._busy_since = loop.time()
            await commit(upkeep)
            if self._roll_requests or (self._segment_is_full() and (upkeep or not self._roll_refused)):
                requests, self._roll_requests, self.rolling = self._roll_requests, [], True
                if await commit(True):
                    await self._roll()
                self.rolling = False
                for done in requests:
                    if not done.done():
                        done.set_result(None)
                resumed()
            if upkeep:
                await self._keep_up()
            self._busy_since = None

    async def write(self, appends: Sequence[Append], steps: list[Step]) -> bool:
        """Make the batches and steps durable, and stage the batches. Returns False if there was no room."""
        size = _locate(appends, self.journal.end)
        write = partial(self.journal.append, stamped(appends), _trailer(appends, steps), size)
        try:
            await self._store.disk.run(write, brief=size <= BRIEF_COMMIT_BYTES)
        except DiskFull:
            self._refused_bytes = size
            self._note_room(False)
            return False
        if size and self.full:
            self._note_room(True)
        self._steps += len(steps)
        self._unmarked = True
        for append in appends:
            self._ledger.stage(append, self._store.open_index)
        return True

    async def _keep_up(self) -> None:
        if self._unmarked:
            self._unmarked = False
            await self._store.disk.run(self.journal.sync_mark)
        self._note_room(
            await self._store.disk.run(partial(self.journal.has_room, self._refused_bytes), brief=True)
        )

    def _note_room(self, room: bool) -> None:
        if room and self.full:
            logger.warning("the disk has room again, and appends succeed")
            self._refused_bytes = 0
        elif not room and not self.full:
            logger.error("refusing appends: the %s", DISK_FULL)
        self.full = not room

    def _segment_is_full(self) -> bool:
        return self._steps > 0 and (
            self.journal.end >= self._limits.segment_bytes
            or max(self._steps, len(self._store.open_index)) >= self._limits.segment_batches
        )

    async def _roll(self) -> None:
        """Batches that no cut has reached are written again, so that each segment stands alone."""
        store, state = self._store, self._ledger.state
        old, old_journal, old_index = store.segments[-1], self.journal, store.open_index
        new = Segment(old.last + 1, old.last + 1, state.head.tail)
        producers.forget_idle(state, self._limits)
        carried, strays = list(self._ledger.unordered()), self._ledger.carried()
        blocks: list[tuple[Sequence[Buffer], bytes]] = [((), state.checkpoint())]
        if carried:
            blocks.append((stamped(carried), _trailer(carried, [])))
        salt = self._runtime.random.getrandbits(64)

        def switch() -> list[int]:
            ends = create_segment(store.disk, new, salt, blocks, self._limits)
            self.journal = Journal(store.disk, new, ends[-1], self._limits)
            old_journal.seal()
            store.save_index(old, old_index.encode(old_journal.end, strays))
            return ends

        try:
            ends = await store.disk.run(switch)
        except DiskFull:
            self._roll_refused = True
            return  # the segment goes on past its limit, while it has room
        _locate(carried, ends[0])
        store.begin_segment(new)
        self._steps, self._roll_refused = 0, False


def _locate(appends: Sequence[Append], block_at: int) -> int:
    """Note where the batches lie in a block, and return their size."""
    start = location = block_at + BLOCK_HEADER_BYTES
    for append in appends:
        append.location = location
        location += len(append.data)
    return location - start


def _trailer(appends: Sequence[Append], steps: list[Step]) -> bytes:
    return _encode(Trailer([(append.shard, append.key) for append in appends], steps))
