"""A value gets to the sink as it was, or else its row fails."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import plait
from plait.streams import Job, JobFailed, agg, testing, windows

NOON, MIDNIGHT = map(datetime.fromisoformat, ["2026-01-01T12:00:00.001500", "2026-01-01"])
POINT, CENTS = pl.Struct({"x": pl.Int64}), pl.Decimal(10, 2)


class Pair(NamedTuple):
    x: float


@dataclass(frozen=True)
class Point:
    x: float


def through(build, count=1, epoch=None, **settings):
    """The `v` of each row that a callback gets, and the dead letters. Rows come with `ts` from 0 on."""
    job, called = Job("j", **settings), []
    build(job.source("in", schema={"ts": pl.Int64}, time="ts")).sink_callback(called.append)
    written = testing.run(job, {"in": [{"ts": ts} for ts in range(count)]}, epoch=epoch)
    return [row["v"] for row in called], written["j.dead"]


def having(stream, values, dtype):
    return stream.map(lambda row: {"v": values[row["ts"]]}, schema={"v": dtype})


def by_row(value, dtype):
    return through(lambda stream: having(stream, [value], dtype))[0]


def by_batch(value, dtype):
    return through(lambda s: s.map_batches(lambda _: pl.DataFrame({"v": [value]}), schema={"v": dtype}))[0]


@pytest.mark.parametrize("make", [by_row, by_batch])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, pl.Int64),
        (Decimal("1.5"), pl.Int64),
        ([[1.5]], pl.List(pl.List(pl.Int64))),
        ([{"x": 1.5}], pl.List(POINT)),
        (2, pl.Boolean),
        (1e39, pl.Float32),
        ([1e39], pl.List(pl.Float32)),
        (1.5, pl.Decimal),
        (Decimal("1.239"), CENTS),
        ("1.239", CENTS),
        ([Decimal("1.239")], pl.List(CENTS)),
        (NOON, pl.Date),
        ([NOON], pl.List(pl.Date)),
        (NOON, pl.Time),
        (MIDNIGHT.replace(tzinfo=ZoneInfo("Asia/Tokyo")), pl.Date),
    ],
)
def test_a_value_that_the_schema_would_change_fails(make, value, dtype):
    with pytest.raises(JobFailed, match="failed on the record at position 0"):
        make(value, dtype)


@pytest.mark.parametrize("value", [(1.5,), Pair(1.5), Point(1.5), 5, "ab", {"a": 1}])
def test_nothing_is_bent_into_a_struct_or_a_list(value):
    with pytest.raises(JobFailed, match=r"1\.5|is not a"):
        by_row(value, pl.List(pl.String) if isinstance(value, str | dict) else POINT)


def test_a_list_without_a_type_makes_no_nulls():
    assert by_batch([1], pl.List) == [[1]]
    with pytest.raises(JobFailed, match="1 would become None"):
        by_row([1], pl.List)


@pytest.mark.parametrize("make", [by_row, by_batch])
@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (1, pl.Float32, 1.0),
        (0.1, pl.Float32, 0.10000000149011612),
        (float("inf"), pl.Float32, float("inf")),
        (1, pl.Int8, 1),
        (1, CENTS, Decimal("1.00")),
        (0.1 + 0.2, CENTS, Decimal("0.30")),
        (2.0, pl.Decimal, Decimal(2)),
        ("1.10", CENTS, Decimal("1.10")),
        (Decimal("1.230"), CENTS, Decimal("1.23")),
        (Decimal("1.1"), pl.Float64, 1.1),
        (MIDNIGHT, pl.Date, date(2026, 1, 1)),
        (NOON, pl.Datetime("ms"), NOON.replace(microsecond=1000)),
        (None, CENTS, None),
        ([], pl.List(CENTS), []),
        ([{"x": 1}, None], pl.List(pl.Struct({"x": pl.Float32})), [{"x": 1.0}, None]),
    ],
)
def test_a_value_that_fits_takes_its_type(make, value, dtype, expected):
    assert repr(make(value, dtype)) == repr([expected])


def test_whole_floats_of_a_batch_are_integers_and_only_a_fraction_is_buried():
    def halves(stream):
        return stream.map_batches(lambda frame: frame.select(v=pl.col("ts") / 2), schema={"v": pl.Int64})

    values, [letter] = through(halves, 3, on_error="dead_letter")
    assert values == [0, 1] and "0.5 would become 0" in letter["detail"]


def united(left, right):
    return through(lambda stream: having(stream, *left).union(having(stream, *right)))[0]


def test_a_union_widens_values_and_changes_none():
    assert united(([1 << 53], pl.Int64), ([float("inf")], pl.Float64)) == [1 << 53, float("inf")]
    assert united(([Decimal("1.10")], CENTS), ([None], pl.Float64)) == [1.1, None]
    assert united(([MIDNIGHT.date()], pl.Date), ([NOON], pl.Datetime)) == [MIDNIGHT, NOON]
    for left, right in [
        (([(1 << 53) + 1], pl.Int64), ([0.5], pl.Float64)),
        (([[{"x": (1 << 53) + 1}]], pl.List(POINT)), ([[]], pl.List(pl.Struct({"x": pl.Float64})))),
        (([NOON], pl.Datetime("us")), ([NOON], pl.Datetime("ms"))),
    ]:
        with pytest.raises(JobFailed, match="would become"):
            united(left, right)
    for dtype in (pl.Date, pl.Datetime, POINT):
        with pytest.raises(plait.Invalid, match=r"union: column 'v' is .* in one stream"):
            united(([None], dtype), ([1], pl.Int64))


def aggregated(values, dtype, aggregate, *, session=False, **settings):
    def build(stream):
        keyed = having(stream, values, dtype).with_columns(k=pl.lit(0)).key_by("k")
        return (keyed.session("1s") if session else keyed.window("1s")).agg(v=aggregate)

    return through(build, len(values), **settings)


@pytest.mark.parametrize("session", [False, True])
def test_partial_sums_are_stored_in_64_bits_while_they_fit(monkeypatch, session):
    """Release 0.2.3 shares their format, and would write wider ones to its sinks as they are."""
    stored, merged = set(), windows._Windows._merged

    def noting(*arguments):
        stored.update((frame := merged(*arguments)).dtypes)
        return frame

    monkeypatch.setattr(windows._Windows, "_merged", noting)
    values = [1 << 62, -(1 << 62), 7, (1 << 63) - 8]
    assert aggregated(values, pl.Int64, agg.sum("v"), session=session) == ([(1 << 63) - 1], [])
    assert pl.Int64() in stored and pl.Int128() not in stored


def test_an_array_is_not_bent_into_a_struct():
    with pytest.raises(JobFailed, match=r"1\.5"):
        by_row(np.array([1.5]), POINT)


@pytest.mark.parametrize("how", [{}, {"epoch": 1}, {"epoch": 1, "session": True}])
def test_a_sum_never_wraps(how):
    big, total = 1 << 62, agg.sum("v")
    assert aggregated([big, big, big, -big, -big], pl.Int64, total, **how) == ([big], [])
    assert aggregated([big] * 5, pl.UInt64, total, **how) == ([5 * big], [])
    with pytest.raises(JobFailed, match=f"v is {4 * big}, which Int64 cannot hold"):
        aggregated([big] * 4, pl.Int64, total, **how)
    values, [letter] = aggregated([-big] * 3, pl.Int64, total, on_error="dead_letter", **how)
    assert not values and str(-3 * big) in letter["value"]


@pytest.mark.parametrize("epoch", [None, 1])
@pytest.mark.parametrize(
    ("values", "dtype", "mean"),
    [
        ([1 << 24, 1, 1, 1], pl.Float32, 4194304.75),
        ([60_000, 60_000], pl.Float16, 60_000),
        ([Decimal("1.25"), None, Decimal(2)], CENTS, 1.625),
        ([timedelta(1), timedelta(3)], pl.Duration, timedelta(2)),
    ],
)
def test_a_mean_is_added_up_in_64_bits(values, dtype, mean, epoch):
    assert aggregated(values, dtype, agg.mean("v"), epoch=epoch) == ([mean], [])


@pytest.mark.parametrize(
    ("parts", "merge", "words"),
    [
        (pl.col("v"), lambda v: (v.sum(),), "`parts` is a tuple"),
        (("v",), lambda v: (v.sum(),), "`parts` is a tuple"),
        ((pl.col("v"),), lambda v: v.sum(), "`merge` must return a tuple"),
        ((pl.col("v"), pl.col("v")), lambda v, _: (v.sum(),), "`merge` must return a tuple"),
        ((pl.col("v"),), lambda v: (v,), "`merge` must aggregate"),
    ],
)
def test_a_misshapen_aggregate_is_refused_before_the_start(parts, merge, words):
    with pytest.raises(plait.Invalid, match=words):
        aggregated([], pl.Int64, agg.Aggregate("m", parts, merge))


def test_an_aggregate_may_collect_its_values_in_a_list():
    every = agg.Aggregate("all", [pl.concat_list("v")], lambda v: [v.explode().sort()])
    assert aggregated([3, 1, 2], pl.Int64, every, epoch=1) == ([[1, 2, 3]], [])


def test_a_callback_gets_rows_without_a_schema_as_they_were_made():
    kept = [Decimal("1.50"), UUID(int=1), date.max, time(1), NOON, NOON.replace(tzinfo=UTC), timedelta(1)]
    kept += [(1, (2,)), {1}, frozenset([date.min]), {date.min: [Decimal(1)], (1, 2): {"a": ()}}, "plain"]
    for epoch in (None, 1):
        values, _ = through(lambda s: s.map(lambda row: {"v": kept[row["ts"]]}), len(kept), epoch)
        assert repr(values) == repr(kept)
    assert through(lambda s: s.map(lambda _: {"v": {Point(1)}}))[0] == [[{"x": 1}]]


def read(dtype, *values, build=lambda stream: stream, **source):
    job = Job("j")
    build(job.source("in", schema={"v": dtype}, **source)).sink("out")
    written = testing.run(job, {"in": [{"v": value} for value in values]})
    return written["out"], [letter["position"] for letter in written["j.dead"]]


def test_a_source_makes_no_number_infinite():
    assert read(pl.Float32, 1e39, 3.4028235e38, -1e39) == ([{"v": 3.4028235e38}], [0, 2])
    assert read(pl.List(pl.Float32), [1e39], [1]) == ([{"v": [1]}], [0])


def test_an_unsigned_number_past_63_bits_is_a_value_but_no_time():
    assert read(pl.UInt64, 1 << 63, 5) == ([{"v": 1 << 63}, {"v": 5}], [])
    assert read(pl.UInt64, 1 << 63, 5, time="v") == ([{"v": 5}], [0])


def test_a_source_keeps_nanoseconds():
    ends = [".123456789Z", ".9999999+00:00", ".5", "Z", ".0000000019Z", ".1234567 and more"]
    times = [*(f"1970-01-01T00:00:00{end}" for end in ends), None, 5, "2262-04-11T23:47:16.854775999Z"]
    rows, buried = read(pl.Datetime("ns"), *times, build=lambda s: s.select(pl.col("v").dt.epoch("ns")))
    assert [row["v"] for row in rows] == [123456789, 999999900, 500000000, 0, 1, None]
    assert buried == [5, 7, 8]


@pytest.mark.parametrize(
    ("dtype", "unit", "value", "bounds"),
    [
        (pl.Int32, "s", (1 << 31) - 1, ((1 << 31) - 1, 1 << 31)),
        (pl.UInt32, "s", 5, (5, 6)),
        (pl.UInt64, "ms", 5, (0, 1000)),
        (pl.Int64, "ns", (1 << 63) - 1, (9223372036 * 10**9, None)),
    ],
)
def test_a_windows_bounds_never_wrap(dtype, unit, value, bounds):
    [row], _ = read(dtype, value, build=lambda s: s.window("1s").agg(n=agg.count()), time="v", time_unit=unit)
    assert (row["window_start"], row["window_end"]) == bounds
