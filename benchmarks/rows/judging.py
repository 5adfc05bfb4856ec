"""Ratios of Plait's medians to its best peer's."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.results import Outcome, Result, Target, Verdict
from benchmarks.servers import Plait

# Microseconds added to every sync. A virtual disk may sync far faster than a physical one.
SYNC_DELAYS_US = {"real syncs": 0, "syncs +1 ms": 1000}


def split(results: Sequence[Result]) -> tuple[list[Result], list[Result]]:
    """Plait's results, and its peers'."""
    ours = [result for result in results if result.side.startswith(Plait.name)]
    return ours, [result for result in results if result not in ours]


def by_throughput(results: list[Result], target: Target) -> Outcome:
    ours, peers = split(results)
    if not peers:
        return Outcome(results, [])
    best = max(peers, key=lambda peer: peer.figure("records_per_second"))
    return Outcome(results, [ratio("records/s", "records_per_second", own, best, target) for own in ours])


def without_bytes(results: list[Result]) -> list[Result]:
    """For work that is counted in operations."""
    return [replace(r, runs=[replace(run, mb_per_second=None) for run in r.runs]) for r in results]


def ratio(label: str, figure: str, above: Result, below: Result, target: Target) -> Verdict:
    value = above.figure(figure) / below.figure(figure)
    return Verdict(above.case, f"{label}: {above.side} / {below.side}", value, target)
