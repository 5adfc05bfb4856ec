"""Turns reports of durable records into cuts. It decides, and does no I/O."""

from collections.abc import Mapping

from plait.ordering.changes import Change
from plait.ordering.cut import Cut, Head


def next_cut(head: Head, advances: Mapping[int, int], changes: list[Change], now_ms: int) -> Cut:
    """The cut after `head`. Its time never goes back, whatever the clock does."""
    return Cut(head.cut + 1, max(head.time_ms, now_ms), head.tail, sorted(advances.items()), changes)
