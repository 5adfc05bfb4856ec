"""Operators, through the test helper."""

import json
import re
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from operator import add

import polars as pl
import pytest

import plait
from plait.streams import Job, JobFailed, agg, testing
from tests.streams import workload
from tests.streams.running import ROOT


@pytest.mark.parametrize(("epoch", "state_memory"), [(None, 1 << 28), (300, 0)])
def test_every_operator_agrees_with_its_batch_query_wherever_epochs_end(epoch, state_memory):
    pairs = list(workload.events(1, 2500))
    written = testing.run(workload.build(state_memory=state_memory), pairs, epoch=epoch)
    workload.compare(written, workload.expected(pairs))
    assert not written["all.dead"]


SCHEMA = {"ts": pl.Int64, "user": pl.String, "n": pl.Int64}


def source(lateness="0s", schema=SCHEMA, **settings):
    job = Job("j", **settings)
    return job, job.source("in", schema=schema, time="ts", lateness=lateness)


def rows(*times, user="a"):
    return [{"ts": ts, "user": user, "n": n} for n, ts in enumerate(times)]


@pytest.mark.parametrize("epoch", [None, 1])
def test_a_late_row_is_a_dead_letter_for_the_window_alone(epoch):
    job, stream = source("1s")
    stream.sink("all")
    stream.key_by("user").window("10s").agg(n=agg.count()).sink("out")
    written = testing.run(job, {"in": rows(5000, 10_999, 1, 11_000, 9999)}, epoch=epoch)
    assert [row["n"] for row in written["out"]] == [2, 2]
    assert len(written["all"]) == 5
    [letter] = written["j.dead"]
    assert (letter["reason"], letter["position"], json.loads(letter["value"])["ts"]) == ("late", 4, 9999)


DAY = 86_400_000
YEAR = 365 * DAY


@pytest.mark.parametrize("epoch", [None, 1, 2])
@pytest.mark.parametrize(
    ("times", "early"),
    [
        ([0, 1, 45 * YEAR, 2, 45 * YEAR, 45 * YEAR + 1, 3], [2, 4, 5]),
        ([0, 2 * DAY, 1], [1]),
        ([45 * YEAR, 0, 45 * YEAR, 1], [2]),  # nothing before the first could show it to be wrong
        ([-50 * YEAR, -20 * YEAR, 900 * YEAR, -YEAR], [2]),  # history
        ([day * DAY for day in range(30)], []),  # a simulation from now on
        ([5 * YEAR, 5 * YEAR + 1, 900 * YEAR, 7 * YEAR], [2]),  # and one that begins later
    ],
)
def test_a_time_far_ahead_is_a_dead_letter_and_makes_no_row_late(times, early, epoch):
    job, stream = source()
    stream.key_by("user").window("1ms").agg(n=agg.first("n")).sink("out")
    now = time.time_ns() // 1_000_000
    written = testing.run(job, {"in": rows(*(now + ts for ts in times))}, epoch=epoch)
    assert [(dead["reason"], dead["position"]) for dead in written["j.dead"]] == [("early", n) for n in early]
    assert sorted([row["n"] for row in written["out"]] + early) == list(range(len(times)))


@pytest.mark.parametrize("max_ahead", [None, "36500d"])
def test_a_source_can_let_times_leap(max_ahead):
    job = Job("j")
    job.source("in", schema=SCHEMA, time="ts", max_ahead=max_ahead).sink("out")
    assert testing.run(job, {"in": rows(0, 120 * YEAR)}) == {"out": rows(0, 120 * YEAR)}


@pytest.mark.parametrize("names", [["user"], ["user", "it's {a} %s", "state"], ["n", "user"]])
def test_a_function_with_state_gets_each_row_whole_whatever_its_columns(names):
    values = [dict.fromkeys(names, "x") | {"user": [None, "a", "\0"][n % 3]} for n in range(1100)]
    job = Job("j")
    stream = job.source("in", schema=dict.fromkeys(names, pl.String))
    stream.key_by("user").process(lambda row, _: {"items": list(row.items())}).sink("out")
    written = testing.run(job, {"in": values})["out"]
    assert [row["items"] for row in written] == [list(map(list, value.items())) for value in values]


def test_a_column_keeps_an_empty_name():
    job, schema = Job("j"), {"": pl.Int64}
    job.source("in", schema=schema).map(dict, schema=schema).sink("out")
    assert testing.run(job, {"in": [{"": 1}]}) == {"out": [{"": 1}]}


def test_a_record_of_the_wrong_shape_neither_stops_the_job_nor_vanishes():
    job, stream = source()
    stream.sink("out")
    good = {"ts": 1, "user": None, "n": 2, "other": []}
    bad = [b"", None, b"\xff", b"[1]", b"null", b"{}", b'{"ts":1,"user":"a","n":1}\n{}', b"[" * 100_000]
    bad += [b'{"ts":1,"user":"\xff","n":1}', b'{"x":' + b"[" * 100_000]
    bad += [
        good | wrong
        for wrong in ({"n": "2"}, {"n": 1.5}, {"n": 1 << 63}, {"user": 5}, {"ts": None}, {"ts": 1 << 60})
    ]
    written = testing.run(job, {"in": [good, *bad, good]})
    assert written["out"] == [{"ts": 1, "user": None, "n": 2}] * 2
    assert sorted(letter["position"] for letter in written["j.dead"]) == list(range(1, len(bad) + 1))
    assert {letter["reason"] for letter in written["j.dead"]} == {"undecodable"}


def test_nested_and_optional_fields():
    job, schema = Job("j"), {"a b": pl.List(pl.Int8), "s": pl.Struct({"x": pl.Float64}), "day": pl.Date}
    job.source("in", schema=schema, optional=["day"]).map(lambda row: row).sink("out")
    values = [{"a b": [1, None], "s": {"x": 1}}, {"a b": [], "s": None, "day": "2026-01-02"}]
    assert testing.run(job, {"in": values})["out"] == [values[0] | {"day": None}, values[1]]


@pytest.mark.parametrize(
    ("dtype", "unit", "times", "start"),
    [
        (pl.Int64, "s", [-9, -1], -10),
        (pl.Int64, "ns", [10**10, 2 * 10**10 - 1], 10**10),
        (pl.Float64, "s", [10.5, 19.999], 10.0),
        (pl.String, "ms", ["2026-01-01T01:00:11+01:00", "2026-01-01 00:00:19.5"], "2026-01-01T00:00:10Z"),
        (pl.Datetime("ms"), "ms", ["2026-01-01T00:00:11Z", "2026-01-01T00:00:12"], "2026-01-01 00:00:10"),
    ],
)
def test_windows_are_written_in_the_time_columns_form(dtype, unit, times, start):
    job = Job("j")
    job.source("in", schema={"t": dtype}, time="t", time_unit=unit).window("10s").agg(n=agg.count()).sink(
        "out"
    )
    written = testing.run(job, {"in": [{"t": time} for time in [*times, "soon"]]})
    assert [(row["window_start"], row["n"]) for row in written["out"]] == [(start, 2)]
    assert len(written["j.dead"]) == 1


def test_aggregates_skip_nulls_and_do_not_wrap():
    job, stream = source(schema=SCHEMA | {"n": pl.Int8})
    named = {name: getattr(agg, name)("n") for name in ("count", "sum", "mean", "first", "last", "unique")}
    stream.key_by("user").window("1s").agg(**named).sink("out")
    values = [{"ts": ts, "user": None, "n": n} for ts, n in enumerate([None, 127, 100, 127, None])]
    [row] = testing.run(job, {"in": values}, epoch=2)["out"]
    assert [row[name] for name in named] == [3, 354, 118.0, 127, 127, [100, 127]]


@pytest.mark.parametrize("epoch", [None, 1])
def test_state_expires_and_timers_fire_in_event_time(epoch):
    def count(row, state):
        state.value = (state.value or 0) + 1
        state.cancel_timers()
        state.set_timer(state.time + 2000)
        return {"at": state.time, "count": state.value}

    job, stream = source()
    quiet = lambda state: {"at": state.time, "quiet": state.value}  # noqa: E731
    stream.key_by("user").process(count, on_timer=quiet, ttl="5s").sink("out")
    values = rows(0, 1000) + rows(6000, user="b") + rows(6000)
    written = [
        {k: v for k, v in row.items() if v is not None}
        for row in testing.run(job, {"in": values}, epoch=epoch)["out"]
    ]
    assert workload.canonical(written) == workload.canonical(
        [{"at": at, "count": n} for at, n in [(0, 1), (1000, 2), (6000, 1), (6000, 1)]]
        + [{"at": at, "quiet": n} for at, n in [(3000, 2), (8000, 1), (8000, 1)]]
    )


def outputs(build, values, **settings):
    """What a job writes, which must not depend on where epochs end."""
    results = []
    for epoch in (None, 1):
        job, stream = source(**settings)
        build(stream).sink("out")
        results.append(testing.run(job, {"in": values}, epoch=epoch))
    assert json.dumps(results[0], sort_keys=True) == json.dumps(results[1], sort_keys=True)
    return results[0]


def test_rows_keep_their_times_through_batches_of_the_same_rows():
    def build(stream):
        kept = stream.map_batches(lambda f: f.filter(pl.col("n") != 1), schema=SCHEMA, same_rows=True)
        return kept.window("10s").agg(n=agg.count())

    written = outputs(build, rows(0, 1, 2, 10_000), on_error="dead_letter")
    assert [row["n"] for row in written["out"]] == [2, 1]
    assert [letter["position"] for letter in written["j.dead"]] == [1]


def test_rows_without_a_schema_are_written_as_the_function_made_them():
    made = [{"v": "none"}, {"v": 7}, {"v": 2.5}, {"v": True, "w": {"a": 1}}, {"w": {"b": [None]}}]
    written = outputs(lambda s: s.map(lambda row: made[row["n"]]).filter(bool).map(dict), rows(*range(5)))
    assert json.dumps(written["out"]) == json.dumps(made)
    job, stream = source()
    stream.map(lambda row: made[row["n"]]).union(stream.select("n")).sink_callback((called := []).append)
    testing.run(job, {"in": rows(0, 1)})
    assert called == [made[0], {"n": 0}, made[1], {"n": 1}]


def test_a_union_has_the_same_columns_in_every_epoch():
    def build(stream):
        odd, even = stream.branch(pl.col("n") % 2 == 1)
        return odd.select("n", "user").union(even.select(pl.col("n") / 2))

    assert outputs(build, rows(0, 1))["out"] == [{"n": 0.0, "user": None}, {"n": 1.0, "user": "a"}]


@pytest.mark.parametrize(
    "before",
    [
        lambda keyed: keyed.window("1s").agg(n=agg.count()),
        lambda keyed: keyed.join(keyed, within="0s"),
    ],
)
def test_state_expires_after_a_window_or_a_join(before):
    def count(row, state):
        state.value = (state.value or 0) + 1
        return {"count": state.value}

    build = lambda s: before(s.key_by("user")).key_by("user").process(count, ttl="5s")  # noqa: E731
    assert [row["count"] for row in outputs(build, rows(0, 2000, 50_000))["out"]] == [1, 2, 1]


def test_a_failed_row_leaves_no_trace_in_the_state_nor_a_later_row_in_a_result():
    def collect(row, state):
        state.value = state.value or []
        state.value.append(row["n"])
        if row["n"] == 1:
            state.set_timer(9000)
            raise ValueError
        return {"seen": state.value}

    build = lambda s: s.key_by("user").process(collect, on_timer=lambda _: {"fired": 1})  # noqa: E731
    assert outputs(build, rows(0, 1, 2), on_error="dead_letter")["out"] == [{"seen": [0]}, {"seen": [0, 2]}]


@pytest.mark.parametrize(
    ("unit", "bad"), [("ns", "9999-12-31T00:00:00"), ("us", "0001-01-01T00:00:00+05:00")]
)
def test_a_time_that_its_column_cannot_hold_is_undecodable(unit, bad):
    values = [{"ts": 0, "at": at} for at in ("2026-01-01T00:00:00", bad, None)]
    written = outputs(lambda s: s.map(dict), values, schema={"ts": pl.Int64, "at": pl.Datetime(unit)})
    assert len(written["out"]) == 2
    assert [(letter["reason"], letter["position"]) for letter in written["j.dead"]] == [("undecodable", 1)]


def test_expressions_that_polars_is_unsure_of_are_allowed():
    user = pl.col("user")
    unsure = user.is_in(["a"]) & user.is_in(pl.concat_list(user)) & (pl.col("n") == 0)
    year = pl.format("2026-01-0{}", pl.col("n") + 1).str.to_date().dt.year()
    assert outputs(lambda s: s.filter(unsure).select(y=year), rows(0, 1))["out"] == [{"y": 2026}]


@dataclass
class Point:
    x: int


def keeping(value, **options):
    def keep(row, state):
        before, state.value = state.value, value
        return {"before": repr(before)}

    return outputs(lambda s: s.key_by("user").process(keep, **options), rows(0, 1))["out"][1]["before"]


@pytest.mark.parametrize("value", [(1, "a"), {1}, [(1, [frozenset([(2,)])])], {(1, 2): ()}, (float("nan"),)])
def test_state_comes_back_as_it_was(value):
    assert keeping(value) == repr(value)


def test_state_that_would_come_back_changed_is_refused():
    for value, options in [(Point(1), {}), (Counter("a"), {}), ((1,), {"state_type": list[int]})]:
        with pytest.raises(JobFailed, match="state_type"):
            keeping(value, **options)
    assert keeping(Point(1), state_type=Point) == "Point(x=1)"


def customized(**how):
    """Over the values 0, 1 and 2 of one key, and a null of another."""
    job, stream = source()
    custom = agg.custom("n", **{"start": int, "merge": add, **how})
    stream.key_by("user").window("10s").agg(x=custom).sink("out")
    written = testing.run(job, {"in": [*rows(0, 1, 2), {"ts": 3, "user": "b", "n": None}]})
    results = {row["user"]: row["x"] for row in written["out"]}
    assert results["b"] is None
    return results["a"]


@pytest.mark.parametrize("partial", [Decimal(1), Counter("a"), [1, {"a": date.min}], {Decimal(1): 1}])
def test_a_partial_result_that_would_come_back_changed_is_refused(partial):
    with pytest.raises(JobFailed, match="would come back as"):
        customized(start=lambda _: partial, result=float)
    with pytest.raises(TypeError, match="would come back as"):
        customized(merge=lambda *_: partial, result=float)


def test_a_partial_results_tuples_and_sets_come_back_as_lists():
    time = datetime(2026, 1, 1, tzinfo=UTC)
    kept = customized(start=lambda n: ({n}, {"at": time}), merge=max, result=repr, returns=pl.String)
    assert kept == repr([[2], {"at": time}])


POINT = pl.Struct({"x": pl.Int64})


@pytest.mark.parametrize(
    ("value", "returns"),
    [
        (3, pl.Float64),
        ([1, 2.5], pl.List(pl.Float64)),
        ({"x": 1}, pl.Struct({"x": pl.Float64})),
        ([{"x": 1}, None], pl.List(POINT)),
        ([], pl.List(POINT)),
        (None, pl.List(POINT)),
        (None, POINT),
        (datetime(2026, 1, 1, tzinfo=UTC), pl.Datetime),
    ],
)
def test_a_custom_aggregates_result_takes_its_type(value, returns):
    expected = "2026-01-01 00:00:00" if returns == pl.Datetime else value
    assert customized(result=lambda _: value, returns=returns) == expected


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1.5, pl.Int64), ([1.5], pl.List(pl.Int64)), ({"x": 1.5}, POINT), ([{"x": 1.5}], pl.List(POINT))],
)
def test_a_fraction_is_never_cut_to_fit(value, dtype):
    with pytest.raises(plait.Invalid, match=r"custom\(n\) has a result that does not fit `returns="):
        customized(result=lambda _: value, returns=dtype)
    job, stream = source()
    stream.map(lambda _: {"x": value}, schema={"x": dtype}).sink("out")
    with pytest.raises(JobFailed, match=r"1\.5"):
        testing.run(job, {"in": rows(0)})


def far(stream):
    return stream.with_columns(at=pl.from_epoch((pl.col("n") == 0).cast(pl.Int64) * 10**12, "s"))


def fragile(row, *_):
    return {"inverse": 1 / row["n"]}


FAILING = {
    "map": lambda stream: stream.map(fragile),
    "process": lambda stream: stream.key_by("user").process(fragile),
    "map_batches": lambda stream: stream.map_batches(
        lambda f: pl.DataFrame(list(map(fragile, f.to_dicts())))
    ),
    "not a row": lambda stream: stream.map(lambda row: row if row["n"] else 5),
    "wrong type": lambda stream: stream.map(lambda row: {"n": row["n"] or "x"}, schema={"n": pl.Int64}),
    "misspelt": lambda stream: stream.map(lambda row: {"n" if row["n"] else "m": 1}, schema={"n": pl.Int64}),
    "fraction": lambda stream: stream.map(lambda row: {"n": row["n"] or 2.7}, schema={"n": pl.Int64}),
    "no JSON": lambda stream: stream.map(lambda row: {"n": row["n"] or object()}),
    "far time, map": lambda stream: far(stream).map(dict),
    "far time, process": lambda stream: far(stream).key_by("user").process(lambda row, _: row),
    "expression": lambda stream: stream.select((pl.col("n") - 1).cast(pl.UInt8)),
}


@pytest.mark.parametrize("kind", FAILING)
def test_a_failure_on_one_row_names_it_or_buries_it(kind):
    values = [{"ts": 0, "user": "a", "n": n} for n in (1, 2, 0, 4)]
    job, stream = source()
    FAILING[kind](stream).sink("out")
    with pytest.raises(JobFailed, match="position 2") as raised:
        testing.run(job, {"in": values})
    assert ("in fragile" in str(raised.value)) == (kind in ("map", "process", "map_batches"))

    job, stream = source(on_error="dead_letter")
    FAILING[kind](stream).sink("out")
    written = testing.run(job, {"in": values})
    assert len(written["out"]) == 3
    assert [(letter["reason"], letter["position"]) for letter in written["j.dead"]] == [("error", 2)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda job, s: s.filter(pl.col("nope") > 0), "nope"),
        (lambda job, s: s.filter(pl.col("n")), "predicate"),
        (lambda job, s: s.select(pl.col("n").sum()), "one value for each row"),
        (lambda job, s: s.with_columns(pl.col("n").cum_sum()), "one value for each row"),
        (lambda job, s: s.filter(pl.col("n").is_in(pl.Series([1])) & (pl.col("n").diff() > 0)), "row alone"),
        (lambda job, s: s.filter(pl.col("n").is_in(pl.col("ts").implode())), "row alone"),
        (lambda job, s: agg.sum(pl.col("n").diff()), "row alone"),
        (lambda job, s: s.key_by("n").join_table(s.key_by("n"), deleted=pl.col("n").diff() > 0), "row alone"),
        (lambda job, s: s.map(dict).filter(pl.col("n") > 0), "schema="),
        (lambda job, s: s.map(dict).sink_sql("sqlite:///db", "t"), "schema="),
        (lambda job, s: s.map(dict).sink_parquet("files"), "schema="),
        (lambda job, s: s.map_batches(lambda f: f, schema=SCHEMA).union(s).window("1s"), "same_rows"),
        (lambda job, s: s.select(pl.col("user").cast(pl.Binary)).sink("out"), "no bytes"),
        (lambda job, s: s.with_columns(pl.col("ts") + 1).window("1s"), "changed 'ts'"),
        (lambda job, s: s.select(ts=pl.col("n")).window("1s"), "changed 'ts'"),
        (lambda job, s: s.sink_parquet("s3://bucket/files"), "not a URL"),
        (lambda job, s: s.window("1s").agg(agg.count()), "by name"),
        (lambda job, s: s.key_by("nope"), "no column 'nope'"),
        (lambda job, s: s.window("1 month"), "timedelta"),
        (lambda job, s: s.window("0s"), "above 0"),
        (lambda job, s: s.window("1s").agg(x=agg.sum("user")), "agg"),
        (lambda job, s: s.window("1s").agg(x=pl.len()), "agg.sum"),
        (lambda job, s: s.key_by("user").join(s.key_by("n"), within="1s"), "alike"),
        (lambda job, s: s.map(dict).key_by("n").join_table(s.key_by("n")), "schema"),
        (lambda job, s: job.source("x", schema=SCHEMA).window("1s"), "event time"),
        (lambda job, s: job.source("x", schema=SCHEMA, time="t"), "no column 't'"),
        (lambda job, s: s.sink("bad name"), "topic name"),
        (lambda job, s: s.sink_sql("mysql://", "t"), "sqlite"),
        (lambda job, s: job.check(), "leads nowhere"),
        (lambda job, s: (s.sink("in"), job.check()), "read what it writes"),
        (lambda job, s: Job("j", standby="warm"), "hot_passive"),
    ],
)
def test_a_mistake_is_reported_where_it_is_made(mistake, message):
    with pytest.raises(plait.Invalid, match=message):
        mistake(*source())


def test_the_manuals_examples_run():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/streams.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["written"]


@pytest.mark.parametrize("users", [7, 9000])
def test_an_epoch_of_many_pieces_gives_what_small_epochs_give(users):
    """Large epochs are decoded, hashed and turned into dicts piece by piece."""

    def total(row, state):
        state.value = (state.value or 0) + row["n"]
        return {"key": state.key, "n": row["n"], "total": state.value}

    job = Job("j")
    job.source("in", schema={"user": pl.String, "n": pl.Int64}).key_by("user").process(total).sink("out")
    names = [None, "", *(f"u{number}" for number in range(users - 2))]
    records = [{"user": names[n * n % 9973 % users], "n": n} for n in range(10_000)]
    wanted = pl.DataFrame(records).select(key="user", n="n", total=pl.col("n").cum_sum().over("user"))
    for epoch in (None, 5000, 1500):
        written = testing.run(job, {"in": [*records[:6000], "[", *records[6000:]]}, epoch=epoch)
        assert written["out"] == wanted.to_dicts()
        assert [letter["position"] for letter in written["j.dead"]] == [6000]


@pytest.mark.parametrize("time", [None, "n"])
def test_a_failure_deep_in_an_epoch_names_its_own_record(time):
    def invert(row, state):
        return {"n": row["n"], "tags": row["tags"]} if 1 / (row["n"] - 9000) > 0.4 else None

    def run(on_error):
        job, schema = Job("j", on_error=on_error), {"n": pl.Int64, "user": pl.Int8, "tags": pl.List(pl.Int64)}
        job.source("in", schema=schema, time=time).key_by("user").process(invert).sink("out")
        return testing.run(job, {"in": [{"n": n, "user": n % 3, "tags": [n]} for n in range(10_000)]})

    with pytest.raises(JobFailed, match="position 9000:"):
        run("stop")
    written = run("dead_letter")
    assert written["out"] == [{"n": n, "tags": [n]} for n in (9001, 9002)]
    assert [letter["position"] for letter in written["j.dead"]] == [9000]


def test_a_null_key_differs_from_every_text():
    job, users = Job("j"), [None, "", "\0\0", "null", *("\0" + "_plait_nul" * n for n in range(3))]
    job.source("in", schema=SCHEMA).key_by("user").deduplicate().sink("out")
    written = testing.run(job, {"in": [{"ts": 0, "user": user, "n": 0} for user in users * 2]}, epoch=3)
    assert [row["user"] for row in written["out"]] == users


KEYS = {
    "zeros": pl.Series([-0.0, 0.0, 1.0, -0.0]),
    "digests": pl.Series([b"\xff", b"ff", b"\0_plait_hexff", b"\xff"]),
    "durations": pl.Series([1, 2, None, 1], dtype=pl.Duration("ms")),
    "times of day": pl.Series([1, 2, 0, 1]).cast(pl.Time),
}


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize(
    "count",
    [
        lambda keyed: keyed.window("1s").agg(n=agg.count()),
        lambda keyed: keyed.session("1s").agg(n=agg.count()),
    ],
)
def test_keys_are_the_same_just_if_polars_says_so(kind, count):
    def build(stream):
        with_keys = stream.map_batches(
            lambda frame: frame.with_columns(key=KEYS[kind][frame["n"]]),
            schema={**SCHEMA, "key": KEYS[kind].dtype},
            same_rows=True,
        )
        return count(with_keys.key_by("key")).select("n")

    for epoch in (None, 1):
        job, stream = source()
        build(stream).sink("out")
        written = testing.run(job, {"in": rows(0, 1, 2, 3)}, epoch=epoch)["out"]
        assert sorted(row["n"] for row in written) == sorted(KEYS[kind].value_counts()["count"])


def test_a_session_keeps_the_order_of_one_records_rows():
    def build(stream):
        many = stream.flat_map(lambda row: [row | {"n": n} for n in range(300)], schema=SCHEMA)
        return many.key_by("user").session("1s").agg(first=agg.first("n"), last=agg.last("n"))

    job, stream = source("1s")
    build(stream).select("first", "last").sink("out")
    assert testing.run(job, {"in": rows(2, 1, 0)})["out"] == [{"first": 0, "last": 299}]


@pytest.mark.parametrize("epoch", [None, 1])
def test_a_key_that_keeps_nothing_keeps_no_expiry(epoch):
    def keep_second(row, state):
        old, state.value = state.value, row["n"] or None
        return {"old": old}

    job, stream = source("1s")
    stream.key_by("user").process(keep_second, ttl="1s").sink("out")
    assert testing.run(job, {"in": rows(900, 100, 2500)}, epoch=epoch)["out"] == [{"old": None}] * 3


def test_a_value_that_a_timer_sets_expires_too():
    def show(row, state):
        state.set_timer(state.time + 5000)
        return {"value": state.value}

    def mark(state):
        state.value = "set"

    build = lambda s: s.key_by("user").process(show, on_timer=mark, ttl="1s")  # noqa: E731
    assert [row["value"] for row in outputs(build, rows(0, 5500, 60_000))["out"]] == [None, "set", None]


def test_a_records_key_counts_towards_its_size():
    job, stream = source(on_error="dead_letter")
    stream.sink("out", key="user")
    written = testing.run(job, {"in": rows(0, user="x" * (5 << 20)) + rows(1)})
    assert ([row["ts"] for row in written["out"]], written["j.dead"][0]["position"]) == ([1], 0)
