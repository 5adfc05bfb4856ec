"""Flake ids: 41 bits of milliseconds since 2020, 10 of the server's id, and 12 of sequence."""

from plait.available.causality import Version
from plait.available.draft import Draft
from plait.errors import Unavailable

EPOCH_MS = 1_577_836_800_000
TIME_BITS, SLOT_BITS, SEQUENCE_BITS = 41, 10, 12
SLOTS = 1 << SLOT_BITS
RESERVED_MS = 1000  # one write reserves this much time
RESERVATIONS = "ids"  # an object of no kind, so out of the clients' reach


class Flakes:
    """Counts in ticks, 4096 to the millisecond. A tick is given out only under a reservation on disk.

    Reservations are replicated too, so a server that is restored from an old copy learns of its later ones.
    """

    def __init__(self) -> None:
        self._next = 0

    def take(self, draft: Draft, slot: int, count: int, now_ms: int) -> tuple[tuple[int, int], ...]:
        key, run = slot.to_bytes(2), draft.run
        cell = draft.cell(RESERVATIONS, key)
        limits = [(int.from_bytes(version.value or b""), version.run) for version in cell]
        used_by_others = (limit for limit, holder in limits if holder != run)
        start = max(self._next, (now_ms - EPOCH_MS) << SEQUENCE_BITS, *used_by_others)
        end = start + count
        if end >> SEQUENCE_BITS >= 1 << TIME_BITS:
            raise Unavailable("this server's clock is past the year 2089, where flake ids end", "replicas")
        if all(limit < end for limit, _ in limits):
            limit = end + (RESERVED_MS << SEQUENCE_BITS)
            draft.set(
                RESERVATIONS, key, (Version(RESERVATIONS, key, *draft.take_dots(1), limit.to_bytes(8)),)
            )
        self._next = end
        return tuple(
            _ids(ms, slot, max(start, ms << SEQUENCE_BITS), min(end, (ms + 1) << SEQUENCE_BITS))
            for ms in range(start >> SEQUENCE_BITS, ((end - 1) >> SEQUENCE_BITS) + 1)
        )


def _ids(ms: int, slot: int, first_tick: int, end_tick: int) -> tuple[int, int]:
    first = (ms << SLOT_BITS | slot) << SEQUENCE_BITS | first_tick - (ms << SEQUENCE_BITS)
    return first, first + end_tick - first_tick
