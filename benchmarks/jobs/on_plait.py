"""The measured jobs, for `plait run`. Like the peers' files, it takes its orders from the environment."""

import os

import polars as pl

from plait.streams import Job, agg

work, name = os.environ["JOB_WORK"], os.environ["JOB_NAME"]


def running_total(event, state):
    count, total = state.value or (0, 0)
    state.value = count, total = count + 1, total + event["amount"]
    return None if count % 100 else {"user": event["user"], "count": count, "total": total}


job = Job(
    name,
    guarantee="rollback" if work == "copy-rollback" else "precise",
    recover_within="1500ms" if work == "probes" else None,
)
schema = {"ts": pl.Int64, "user": pl.String, "amount": pl.Int64}
events = job.source(os.environ["JOB_INPUT"], schema=schema, time="ts" if work == "windows" else None)
if work == "windows":
    results = events.key_by("user").window("10s").agg(count=agg.count(), total=agg.sum("amount"))
elif work == "function":
    results = events.key_by("user").process(running_total)
elif work == "probes":
    results = events.key_by("user").deduplicate().filter(pl.col("amount") < 0)
else:
    results = events.filter(pl.col("amount") >= 0)
results.sink(name)
