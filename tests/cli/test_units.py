from datetime import UTC, datetime, timedelta

import pytest

from plait.cli.failures import Misuse
from plait.cli.units import parse_duration, parse_place, parse_size


def test_durations_sizes_and_places():
    assert parse_duration("7d") == parse_duration("1 week") == timedelta(days=7)
    assert parse_duration("1h30m") == parse_duration("1.5h") == timedelta(minutes=90)
    assert parse_duration("forever") is parse_size("forever") is None
    assert list(map(parse_size, ["10GB", "512MiB", "1.5 kb", "7"])) == [10**10, 512 << 20, 1500, 7]
    assert parse_place("20260301") == 20260301
    assert parse_place("2026-03-01T13:00+01:00") == datetime(2026, 3, 1, 12, tzinfo=UTC)
    earliest = datetime.now(UTC)
    assert earliest <= parse_place("10m") + timedelta(minutes=10) <= datetime.now(UTC)


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (parse_duration, ["7", "1M", "-1d", "1y", "", "9" * 18 + "w"]),
        (parse_size, ["10G", "1,5GB", "1.5", "", "9" * 18 + "PB"]),
        (parse_place, ["2026-03-01", "2026-03-01T12:00", "01/02/2026", "-5", "", "999999999d"]),
    ],
)
def test_what_is_ambiguous_or_absurd_is_refused(parse, texts):
    for text in texts:
        with pytest.raises(Misuse):
            parse(text)
