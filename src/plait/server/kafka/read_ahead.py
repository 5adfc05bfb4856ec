"""Reads a consumer's next reply while it takes the last one apart, if it is behind and keeps asking.

A client sends no fetch before it has the last reply, so it would otherwise sit through every read and check.
What was read ahead is as true as a reply that was slow to arrive, and the next request is judged afresh.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from plait.log.archive import Wanted
from plait.wire.batch import read_header
from plait.wire.kafka.fetch import FetchRequest, Found

TOTAL_BYTES = 32 << 20  # for all consumers; one gets at most half of what is free
KEEP_SECONDS = 0.5
# Each reply costs both sides work, so it may be as large as what its consumer takes in this time.
REPLY_SECONDS = 0.1

Behind = Sequence[tuple[Wanted, Found]]
Read = Callable[[Behind, int], Awaitable[int]]  # fills in batches up to a size, and returns theirs
_Place = tuple[int, int, int]  # a partition's key, an offset, and its limit in bytes


@dataclass(slots=True)
class _Trail:
    """Where a consumer's last reply ended, and what has been read from there."""

    terms: tuple[int, bool]
    ends: set[_Place]
    sent_bytes: int
    sent_at: float
    expiry: asyncio.TimerHandle
    ready: dict[_Place, Sequence[memoryview]] = field(default_factory=dict)
    held_bytes: int = 0


class ReadAhead:
    """A consumer is any object that stands for its connection, whose fetches do not overlap."""

    def __init__(self) -> None:
        self._trails: dict[object, _Trail] = {}
        self._free_bytes = TOTAL_BYTES

    def held_bytes(self, consumer: object) -> int:
        return trail.held_bytes if (trail := self._trails.get(consumer)) else 0

    def take(self, consumer: object, request: FetchRequest, behind: Behind) -> tuple[int, float]:
        """Fill in what is ready. Returns its size, and the consumer's bytes a second if it has gone on."""
        trail = self._forget(consumer)
        if trail is None or trail.terms != _terms(request):
            return 0, 0.0
        size, went_on = 0, False
        for wanted, found in behind:
            place = _place(wanted)
            went_on |= place in trail.ends
            if batches := trail.ready.pop(place, None):
                found.batches = batches
                size += sum(map(len, batches))
        waited = max(asyncio.get_running_loop().time() - trail.sent_at, 0.001)
        return size, trail.sent_bytes / waited if went_on else 0.0

    def note_reply(self, consumer: object, request: FetchRequest, sent: Behind) -> Behind:
        """Returns what the consumer should ask for next, as far as this reply has left any."""
        left, ends, size = [], set(), 0
        for wanted, found in sent:
            if found.batches:
                size += sum(map(len, found.batches))
                wanted = replace(wanted, offset=read_header(found.batches[-1]).end_offset)
                ends.add(_place(wanted))
            if wanted.offset < wanted.end and not found.code:
                left.append((wanted, Found(0)))
        if left:
            now = asyncio.get_running_loop().time()
            self._trails[consumer] = _Trail(_terms(request), ends, size, now, self._expire(consumer))
        return left

    async def prepare(
        self, consumer: object, left: Behind, reply_bytes: int, pace: float, read: Read
    ) -> None:
        """Read what `note_reply` returned, if there is room for a whole reply."""
        trail = self._trails[consumer]
        most = min(trail.terms[0], sum(wanted.max_bytes for wanted, _ in left))
        usual = min(most, reply_bytes)
        size = min(most, max(usual, int(pace * REPLY_SECONDS)), self._free_bytes // 2)
        if not 0 < usual <= size:
            return
        self._free_bytes -= size
        trail.expiry.cancel()  # a slow read must not use up the consumer's time
        try:
            read_bytes = await read(left, size)
        finally:
            self._free_bytes += size
            trail.expiry = self._expire(consumer)
        # A first batch comes whole, whatever its size. Errors are left for the consumer's own read to meet.
        if read_bytes <= self._free_bytes:
            trail.ready = {_place(wanted): found.batches for wanted, found in left if found.batches}
            trail.held_bytes = read_bytes
            self._free_bytes -= read_bytes

    def _expire(self, consumer: object) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(KEEP_SECONDS, self._forget, consumer)

    def _forget(self, consumer: object) -> _Trail | None:
        if trail := self._trails.pop(consumer, None):
            trail.expiry.cancel()
            self._free_bytes += trail.held_bytes
        return trail


def _place(wanted: Wanted) -> _Place:
    return wanted.partition.key, wanted.offset, wanted.max_bytes


def _terms(request: FetchRequest) -> tuple[int, bool]:
    return request.max_bytes, request.committed
