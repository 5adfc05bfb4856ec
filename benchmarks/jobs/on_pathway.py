"""Pathway, with persistence each second. With no licence key it is at least once, and has no telemetry."""

import os

import pathway as pw

name = os.environ["JOB_NAME"]
kafka = {"bootstrap.servers": os.environ["PLAIT_SERVER"]}
reading = kafka | {"group.id": name, "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": "10"}


class Event(pw.Schema):
    ts: int
    user: str
    amount: int


@pw.reducers.stateful_many
def running_total(state, rows):
    """It cannot emit from within, so it gives each key's sums once for each commit."""
    count, total = state or (0, 0)
    for (amount,), times in rows:
        count, total = count + times, total + times * amount
    return count, total


events = pw.io.kafka.read(
    reading, os.environ["JOB_INPUT"], schema=Event, format="json", autocommit_duration_ms=200, name="events"
)
if os.environ["JOB_WORK"] == "windows":
    results = events.windowby(
        events.ts,
        window=pw.temporal.tumbling(10_000),
        instance=events.user,
        behavior=pw.temporal.exactly_once_behavior(),
    ).reduce(
        user=pw.this._pw_instance,
        window_start=pw.this._pw_window_start,
        count=pw.reducers.count(),
        total=pw.reducers.sum(pw.this.amount),
    )
else:
    sums = events.groupby(events.user).reduce(events.user, sums=running_total(events.amount))
    results = sums.select(sums.user, count=sums.sums[0], total=sums.sums[1])
pw.io.kafka.write(results, kafka, name, format="json")
persistence = pw.persistence.Config(pw.persistence.Backend.filesystem("state"), snapshot_interval_ms=1000)
pw.run(monitoring_level=pw.MonitoringLevel.NONE, persistence_config=persistence)
