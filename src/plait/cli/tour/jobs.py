"""A job's totals are exact though its worker is killed. This is also the job's file."""

import json
import signal
from collections import Counter

import polars as pl
from rich.console import Console

import plait
from plait.cli.tour.trial import Trial
from plait.streams import Job, agg

ORDERS = 100_000
USERS = ("ada", "ben", "cleo")
WINDOW_MS = 10_000
FIRST_MS = 1_700_000_000_000

job = Job("totals", recover_within="3s")
(
    job.source("orders", schema={"ts": pl.Int64, "user": pl.String, "cents": pl.Int64}, time="ts")
    .key_by("user")
    .window(f"{WINDOW_MS}ms")
    .agg(cents=agg.sum("cents"))
    .sink("totals")
)


def show(trial: Trial, console: Console) -> dict[str, bool]:
    orders = [(FIRST_MS + n, USERS[n % len(USERS)], n % 997) for n in range(ORDERS)]
    values = [json.dumps({"ts": ts, "user": user, "cents": cents}) for ts, user, cents in orders]
    half = ORDERS // 2 + WINDOW_MS // 2
    with plait.connect(trial.address) as log:
        log.create_topic("totals")
        log.append_many("orders", values[:half])
        first = trial.start_python("-m", "plait", "run", __file__)
        console.print(f"   A job totals {ORDERS:,} orders by user, in windows of {WINDOW_MS // 1000} s.")
        trial.wait("the job's first totals", lambda: bool(list(log.read("totals"))))
        log.append_many("orders", values[half:])
        first.signal(signal.SIGKILL)
        console.print(
            f"   kill -9 {first.process.pid}, with its workers, as orders arrive.", style="bold red"
        )
        second = trial.start_python("-m", "plait", "run", __file__, "--until-end")
        trial.wait("the job to finish", lambda: second.process.poll() is not None)
        rows = [json.loads(record.value or b"") for record in log.read("totals")]
    console.print(f"   It starts again and finishes, with {len(rows)} totals.\n")
    expected: Counter[tuple[str, int]] = Counter()
    for ts, user, cents in orders:
        expected[user, ts - ts % WINDOW_MS] += cents
    totals = {(row["user"], row["window_start"]): row["cents"] for row in rows}
    return {
        "every total equals the sum worked out in plain Python": totals == expected,
        "no total is there twice": len(totals) == len(rows),
    }
