"""Bytewax, with a snapshot each second. Its Kafka sink is at least once."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import bytewax.operators as op
from bytewax.connectors.kafka import KafkaSink, KafkaSinkMessage, KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.operators.windowing import EventClock, TumblingWindower, fold_window
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.run import cli_main
from msgspec import json

name, brokers = os.environ["JOB_NAME"], [os.environ["PLAIT_SERVER"]]
EPOCH = datetime.fromtimestamp(0, UTC)


def running_total(state, event):
    count, total = state or (0, 0)
    count, total = count + 1, total + event["amount"]
    return (count, total), None if count % 100 else {"user": event["user"], "count": count, "total": total}


def result(closed):
    user, (window, (count, total)) = closed
    return {"user": user, "window_start": window * 10_000, "count": count, "total": total}


def keyed(messages):
    return [(event["user"], event) for event in (json.decode(message.value) for message in messages)]


flow = Dataflow("job")
# Its watermarks are for each key, so only the input's end closes the last windows.
source = KafkaSource(
    brokers,
    [os.environ["JOB_INPUT"]],
    tail=False,
    batch_size=10_000,
    add_config={"fetch.queue.backoff.ms": 10},
)
events = op.flat_map_batch("decode", op.input("input", flow, source), keyed)
if os.environ["JOB_WORK"] == "windows":
    clock = EventClock(
        lambda event: datetime.fromtimestamp(event["ts"] / 1000, UTC),
        timedelta(0),
        now_getter=lambda: EPOCH,  # or else the wall clock would make a backlog late
        to_system_utc=lambda _: None,
    )
    windows = fold_window(
        "window",
        events,
        clock,
        TumblingWindower(timedelta(seconds=10), EPOCH),
        lambda: (0, 0),
        lambda sums, event: (sums[0] + 1, sums[1] + event["amount"]),
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        ordered=False,
    )
    results = op.map("result", windows.down, result)
else:
    results = op.filter_map("result", op.stateful_map("total", events, running_total), lambda pair: pair[1])
messages = op.map("encode", results, lambda row: KafkaSinkMessage(None, json.encode(row)))
op.output("output", messages, KafkaSink(brokers, name))
init_db_dir(Path.cwd(), 1)
cli_main(flow, epoch_interval=timedelta(seconds=1), recovery_config=RecoveryConfig(Path.cwd()))
