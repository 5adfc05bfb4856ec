"""The consensus box of a single server: its own journal.

A cut is the trailer of the block that holds the records it orders. One sync makes both durable, and
one checksum covers both, so a crash keeps both or neither.
"""

from collections.abc import Sequence

import msgspec

from plait.ordering.cut import Cut
from plait.runtime.seams import Buffer
from plait.storage.journal import Journal


class Trailer(msgspec.Struct, array_like=True, gc=False):
    """A journal block's trailer: the shard and partition key of each batch in it, and cuts."""

    labels: list[tuple[int, int]]
    cuts: list[Cut]


decode_trailer = msgspec.msgpack.Decoder(Trailer).decode
_encode = msgspec.msgpack.Encoder().encode


class EmbeddedBox:
    def __init__(self, journal: Journal, last_cut: int) -> None:
        self.journal = journal
        self._last_cut = last_cut

    def commit(self, cut: Cut, labels: list[tuple[int, int]], batches: Sequence[Buffer], size: int) -> None:
        """Blocks until the cut and its batches are durable. Raises DiskFull if neither was written."""
        # The directory's lock leaves no rival, so this compare-and-swap fails only on a bug.
        if cut.number != self._last_cut + 1:
            raise AssertionError(f"cut {cut.number} does not follow cut {self._last_cut}")
        self.journal.append(batches, _encode(Trailer(labels, [cut])), size)
        self._last_cut = cut.number
