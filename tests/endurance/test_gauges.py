"""The judgement of levels tells a leak from a warm-up, noise and restarts."""

import pytest

from tests.endurance.gauges import has_levelled_off

TIMES = range(600)
LEVEL = {
    "flat": [80] * 600,
    "a warm-up": [min(40 + time / 4, 100) for time in TIMES],
    "restarts": [60 + time % 50 for time in TIMES],
    "spikes at the end": [80] * 590 + [500] * 10,
}
GROWING = {
    "a steady leak": [80 + time / 10 for time in TIMES],
    "a late leak": [max(80, time / 2 - 150) for time in TIMES],
    "too few samples to tell": [80] * 3,
}


@pytest.mark.parametrize("name", LEVEL | GROWING)
def test_only_what_keeps_growing_fails(name):
    assert has_levelled_off((LEVEL | GROWING)[name], slack=2) == (name in LEVEL)
