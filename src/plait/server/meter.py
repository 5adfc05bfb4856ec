"""Counts a server's work, once a request or batch."""

from bisect import bisect_left
from time import perf_counter  # the loop's clock has only milliseconds

from msgspec.structs import replace

from plait.log.append import Append, Outcome
from plait.wire.counts import BOUNDS_SECONDS, Counts


class Meter:
    now = staticmethod(perf_counter)

    def __init__(self) -> None:
        self._started = self.now()
        self.counts = Counts([0] * (len(BOUNDS_SECONDS) + 1))

    def appended(self, began: float, outcomes: list[Outcome]) -> None:
        counts, seconds = self.counts, self.now() - began
        counts.durations[bisect_left(BOUNDS_SECONDS, seconds)] += 1
        counts.append_seconds += seconds
        for outcome in outcomes:
            if isinstance(outcome, Append):
                counts.records += outcome.header.count
                counts.bytes += len(outcome.data)
            else:
                kind = type(outcome).__name__
                counts.refusals[kind] = counts.refusals.get(kind, 0) + 1

    def reading(self, *, connections: int, ready: bool) -> Counts:
        uptime = self.now() - self._started
        return replace(self.counts, connections=connections, uptime_seconds=uptime, ready=ready)
