"""Each checker objects to a small history that breaks its promise."""

import pytest

from tests.simulation.checkers import check
from tests.simulation.history import History, Removal, Scan, Sighting, Tail, Violation, Write

A = Sighting(2, b"a", "kept", position=0, partition=0, offset=0, timestamp=10)
B = Sighting(4, b"b", "kept", position=1, partition=0, offset=1, timestamp=20)
SWAPPED = [A._replace(position=1, offset=1), B._replace(position=0, offset=0)]


def history(sightings=(A, B), b=None, **parts):
    """One writer's record a, and then its record b."""
    writes = {
        b"a": Write("w", "kept", None, b"a", began=1, outcome="stored"),
        b"b": Write("w", "kept", None, b"b", **{"began": 3, "outcome": "stored", **(b or {})}),
    }
    return History(writes, list(sightings), **parts)


def scan(*records, outcome="complete", **where):
    return [Scan(("kept",), 5, ended=6, outcome=outcome, records=list(records), **where)]


BROKEN = {
    "nobody wrote": history([A, B, B._replace(value=b"c")]),
    "stored twice": history([A, B, B._replace(position=2)]),
    "one position": history([A, B._replace(position=0)]),
    "refused record was stored": history(b={"outcome": "refused"}),
    "not where it was sent": history(b={"expect_offset": 0}),
    "went before an earlier one": history(SWAPPED),
    "changed places": history(SWAPPED, b={"began": 1.5}),
    "tail went back": history(tails=[Tail(5, 6, 1)]),
    "more was stored": history(tails=[Tail(5, 6, 3)]),
    "offsets do not rise": history([A, B._replace(offset=0)]),
    "offsets have a gap": history([A, B._replace(offset=2)], scans=scan(A, B._replace(offset=2))),
    "out of turn": history(scans=scan(A, B, position=1)),
    "came back": history(scans=scan(A, B), removals=[Removal("kept", 4.1, below=1, ended=4.2)]),
    "began too early": history(scans=scan(A, B, time_ms=15)),
    "lost or skipped": history(scans=scan(A)),
    "Trimmed had no cause": history(scans=scan(A, outcome="trimmed")),
}


def test_a_sound_history_passes():
    check(history(scans=scan(A, B), tails=[Tail(5, 6, 2)]))


@pytest.mark.parametrize("promise", BROKEN)
def test_a_broken_one_does_not(promise):
    with pytest.raises(Violation, match=promise):
        check(BROKEN[promise])
