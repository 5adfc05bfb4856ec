"""Whether code fits a job's stored record does not depend on how Polars prints things."""

from contextlib import contextmanager
from unittest.mock import patch

import polars as pl
import pytest
from polars.datatypes import DataTypeClass

import plait
from plait.jobs.stored import FORMAT, JobRecord
from plait.streams import Job, agg
from plait.streams.admin import register
from plait.streams.shapes import type_text

TYPES = {
    "Int64": pl.Int64(),
    "Datetime(time_unit='ms', time_zone='UTC')": pl.Datetime("ms", "UTC"),
    "List(Duration(time_unit='us'))": pl.List(pl.Duration()),
    "Array(Decimal(precision=9, scale=2), shape=(2, 3))": pl.Array(pl.Decimal(9, 2), (2, 3)),
    "Struct({'a': Enum(categories=['x']), \"b'\": String})": pl.Struct(
        {"a": pl.Enum(["x"]), "b'": pl.String}
    ),
    "Map(String, Categorical)": pl.Map(pl.String, pl.Categorical()),
    'Categorical(Categories("a"))': pl.Categorical("a"),
    'Categorical(Categories(name="a", namespace="b", physical=pl.UInt8))': pl.Categorical(
        pl.Categories("a", "b", pl.UInt8)
    ),
    "Extension('a', Int8, 'b')": pl.Extension("a", pl.Int8, "b"),
}
# What release 0.2.1 stored for `build()`, with Polars 2.2.0.
RELEASED = [
    "sources ['in with event time in ms']",
    "windows of 10s every 10s by ['user'] of ['sum([(col(\"n\")) * (dyn int: 2)])', 'max(n)'] as "
    "[String, Int64, Int64, Int64, Int64], with keys of [String], after stage [0]",
    "a join from 1s before to 1s after of {'ts': Int64, 'user': String, 'n': Int64, 'tags': "
    "List(String)} by ('user',) and {'ts': Int64, 'user': String, 'n': Int64, 'tags': "
    "List(String)} by ('user',) as ['ts_right', 'n_right', 'tags_right'], after stage [0]",
]


def build(factor=2, function=agg.sum, column="n", size="10s", key=pl.String):
    job = Job("j")
    schema = {"ts": pl.Int64, "user": key, "n": pl.Int64, "tags": pl.List(pl.String)}
    users = job.source("in", schema=schema, time="ts").key_by("user")
    users.window(size).agg(a=function(pl.col("n") * factor), b=agg.max(column)).sink("windows")
    users.join(users, within="1s").sink("pairs")
    return job


@contextmanager
def another_polars():
    text = pl.Expr.__str__
    with (
        patch.object(pl, "__version__", "2.99.0"),
        patch.object(pl.Expr, "__str__", lambda self: "<" + text(self).replace('"', "'") + "\n>"),
        patch.object(pl.DataType, "__repr__", lambda _: "a type"),
        patch.object(pl.List, "__repr__", lambda _: "a list"),
        patch.object(DataTypeClass, "__repr__", lambda _: "a class"),
    ):
        yield


def test_types_are_stored_in_the_words_that_they_always_were():
    with another_polars():
        assert list(map(type_text, TYPES.values())) == list(TYPES)


def test_a_released_record_fits_unchanged_code_with_any_polars():
    record = JobRecord(FORMAT, "", RELEASED, ["in"], 8, [1, 8, 8])
    build().check_fits(record)
    with another_polars():
        build().check_fits(record)
        for change in [{"function": agg.min}, {"column": "ts"}, {"size": "5s"}, {"key": pl.Int64}]:
            with pytest.raises(plait.Conflict, match="has changed"):
                build(**change).check_fits(record)


def test_a_changed_expression_is_refused_before_and_after_an_upgrade_of_polars(log):
    def start_and_change():
        register(build(), log, until_end=False)
        with pytest.raises(plait.Conflict, match="has changed"):
            register(build(factor=3), log, until_end=False)

    log.create_topic("in")
    start_and_change()
    with another_polars():
        start_and_change()
    start_and_change()
