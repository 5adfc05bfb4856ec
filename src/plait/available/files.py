"""The replica on disk: one journal that begins with a snapshot, and is replaced when it has doubled."""

from contextlib import suppress

from msgspec import msgpack

from plait.available.replica import VERSION_OVERHEAD_BYTES, Replica, Step
from plait.runtime.seams import Buffer, Disk, Runtime
from plait.storage.blocks import Block
from plait.storage.journal import (
    MARK_NAME,
    DiskFull,
    Journal,
    Mark,
    create_segment,
    running_out_of_space,
)
from plait.storage.limits import Limits
from plait.storage.segments import Segment
from plait.storage.sidecar import Sidecar

MIN_GARBAGE_BYTES = 4 << 20  # less is not worth a new snapshot
STORED_OVERHEAD_BYTES = 80  # of a version, about
BRIEF_KEYS = 256

_encode = msgpack.encode
_steps = msgpack.Decoder(Step)


class Files:
    """One call at a time, while the replica does not change. An OSError from here is final."""

    def __init__(self, runtime: Runtime, disk: Disk, replica: Replica, limits: Limits) -> None:
        self._disk = Sidecar(disk)
        self._replica = replica
        self._random = runtime.random
        self._limits = limits
        self._number = -1
        self._journal: Journal | None = None  # there are no files before the first write
        self._compact_from = 0  # bytes

    async def load(self) -> None:
        """Fill the empty replica. Raises Corrupt, having changed nothing, if the files are damaged."""
        replica = self._replica

        def apply(block: Block) -> None:
            for _ in replica.apply(_steps.decode(block.body or block.trailer)):
                pass

        def recover() -> None:
            if found := self._disk.replay(apply):
                replica.order_index()
                self._resume(found.segment, found.end, found.mark)

        if self._disk.names():
            await self._disk.run(recover)

    async def append(self, step: Step, *, may_use_reserve: bool) -> None:
        """Write and sync. Raises DiskFull if there is no room, and then nothing of it can be read."""
        if not self._journal:
            await self._begin_anew()
        journal = self._journal
        assert journal

        def write() -> None:
            data = _encode(step)
            # The journal lets a block take its reserve if it has no body.
            if may_use_reserve:
                journal.append((), data, 0)
            else:
                journal.append([data], b"", len(data))

        await self._disk.run(write, brief=len(step.cells) + len(step.emptied) <= BRIEF_KEYS)

    async def compact_if_due(self) -> None:
        replica, end = self._replica, self._journal.end if self._journal else 0
        needed = replica.bytes - replica.versions * (VERSION_OVERHEAD_BYTES - STORED_OVERHEAD_BYTES)
        if end >= max(2 * needed + MIN_GARBAGE_BYTES, self._compact_from):
            self._compact_from = end + MIN_GARBAGE_BYTES // 64  # if there is no room now
            with suppress(DiskFull):
                end = await self._begin_anew()
                self._compact_from = 2 * end if end > 2 * needed else 0  # long names make it larger

    async def _begin_anew(self) -> int:
        segment, salt = Segment(0, self._number + 1, 0), self._random.getrandbits(64)

        def write() -> int:
            disk = self._disk
            if disk.space()[0] < 2 * self._limits.journal_reserve_bytes:
                raise DiskFull
            end = create_segment(disk, segment, salt, self._snapshot(), self._limits)[-1]
            if self._journal:
                self._journal.seal()
                self._resume(segment, end, Mark(segment.last, end))
            else:
                self._number = segment.last
                with running_out_of_space():  # nothing has been promised yet
                    self._resume(segment, end, None)
            return end

        return await self._disk.run(write)

    def _resume(self, segment: Segment, end: int, mark: Mark | None) -> None:
        disk = self._disk
        journal = Journal.resume(disk, segment, end, mark, self._limits)
        journal.sync_mark()  # or damage to a snapshot's last block could pass for a torn write
        self._journal, self._number = journal, segment.last
        for name in disk.names():
            if name not in (segment.name, MARK_NAME):
                disk.remove(name)

    def _snapshot(self) -> list[tuple[list[Buffer], bytes]]:
        return [([], _encode(step)) for step in self._replica.as_steps(self._limits.block_bytes)]
