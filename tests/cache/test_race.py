"""A short racing campaign, and proof that its check can fail."""

import pytest

from tests.cache import history, race


def test_no_read_is_stale_or_mixed_through_every_fault(tmp_path, moto):
    report = race.run(tmp_path, moto, race.FAULTS)
    assert (report.stale, report.mixed) == ([], [])
    assert report.cached > 0 and report.writes >= len(race.FAULTS) * race.WRITES_PER_FAULT


def test_a_cache_that_ignores_its_lease_is_caught(tmp_path, moto):
    assert race.run(tmp_path, moto, ["cut"], workers=2, bug="no-lease").stale


def written(version, size, began, ended=None):
    begin = {"kind": "begin", "at": began, "path": "p", "version": version, "size": size}
    return [begin] + [{"kind": "end", "at": ended, "version": version}] * (ended is not None)


def read(size, began, **seen):
    return [
        {"kind": "read", "path": "p", "began": began, "at": began + 0.5, "cached": True, "size": size, **seen}
    ]


@pytest.mark.parametrize(
    ("events", "stale", "mixed"),
    [
        (read(None, 0) + read(1, 3), 0, 0),
        (read(None, 3), 1, 0),
        (written("b", 2, 3, 6) + read(1, 4), 0, 0),
        (written("b", 2, 3, 6) + read(1, 7), 1, 0),
        (written("b", 1, 3, 6) + read(1, 7, version="a"), 1, 0),
        (written("b", 2, 3) + read(1, 8) + read(2, 9), 0, 0),
        (written("b", 2, 3) + read(2, 8, version="b") + read(1, 9), 1, 0),
        (read(1, 3, version="a", whole=False), 0, 1),
        (written("b", 2, 3) + read(2, 4, version="a"), 0, 1),
    ],
)
def test_the_check_tells_good_histories_from_bad(events, stale, mixed):
    report = history.check(written("a", 1, 1, 2) + events)
    assert (len(report.stale), len(report.mixed)) == (stale, mixed)
