"""The job that each sample holds in mid-run, with a window open and a function's state stored."""

import polars as pl

from plait.streams import Job, agg


def add_up(row, state):
    state.value = (state.value or 0) + row["cents"]
    return {"ts": row["ts"], "sum": state.value}


job = Job("sample", key_groups=2, recover_within="3s")
SALE = {"ts": pl.Int64, "user": pl.String, "cents": pl.Int64}
sales = job.source("sales", schema=SALE, time="ts").key_by("user")
sales.window("10s").agg(cents=agg.sum("cents")).sink("windows")
sales.process(add_up).sink("running")
