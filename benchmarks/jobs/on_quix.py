"""Quix Streams, exactly once, with its RocksDB state and changelog."""

import os

from quixstreams import Application
from quixstreams.dataframe.windows import Count, Sum

name = os.environ["JOB_NAME"]


def running_total(event, state):
    count, total = state.get("sums", (0, 0))
    count, total = count + 1, total + event["amount"]
    state.set("sums", (count, total))
    return [] if count % 100 else [{"user": event["user"], "count": count, "total": total}]


def result(window, key, *_):
    return {
        "user": key.decode(),
        "window_start": window["start"],
        "count": window["count"],
        "total": window["total"],
    }


app = Application(
    os.environ["PLAIT_SERVER"],
    consumer_group=name,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=1,
    consumer_poll_timeout=0.05,
    consumer_extra_config={"fetch.queue.backoff.ms": 10},
    loglevel="WARNING",
)
# The input is keyed by user already, which spares it a shuffle.
events = app.dataframe(app.topic(os.environ["JOB_INPUT"], timestamp_extractor=lambda event, *_: event["ts"]))
if os.environ["JOB_WORK"] == "windows":
    windows = events.tumbling_window(10_000).agg(count=Count(), total=Sum("amount"))
    results = windows.final(closing_strategy="partition").apply(result, metadata=True)
else:
    results = events.apply(running_total, stateful=True, expand=True)
results.to_topic(app.topic(name))
app.run()
