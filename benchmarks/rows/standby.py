"""For each mode: the CPU that a steady job uses, and how long it takes to get over a frozen worker."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from itertools import count

import polars as pl

import plait
from benchmarks.engines import PLAIT, RunningJob, running
from benchmarks.errors import BenchmarkError
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample
from benchmarks.rows.streams import PATIENCE_SECONDS, append, bench
from benchmarks.trials import new_topic
from plait import streams
from plait.jobs.modes import MODES, Mode

KEYS = 3_000_000
EVENTS_PER_SECOND = 20_000
TICK_SECONDS = 0.1
STEADY_SECONDS = 2.0  # a probe that gets through this soon shows that the first backlog is gone
CAUGHT_UP = 1.5  # after a failure, one must take at most this many times the slowest before it


def modes(plan: Plan) -> Iterator[Outcome]:
    """The job deduplicates, and passes on only probes. Each mode is measured once."""
    keys, source, name = KEYS // (100 if plan.quick else 1), new_topic(), new_topic()
    with (
        bench(plan) as rig,
        running(PLAIT.command(), rig.server.address, "probes", source, name, plan.scratch) as job,
    ):
        for first in range(0, keys, step := keys // 10):
            append(rig.log, source, _events(pl.int_range(first, first + step)))
        stop, rate = threading.Event(), EVENTS_PER_SECOND // (10 if plan.quick else 1)
        writer = threading.Thread(target=_write, args=[rig.log, source, keys, rate, stop])
        writer.start()
        try:
            probes = rig.log.subscribe(name)
            case = f"{keys:,} keys, {rate:,} events/s"
            samples = {mode: _measure(plan, rig.log, name, job, probes, mode) for mode in MODES}
        finally:
            stop.set()
            writer.join()
    yield Outcome([Result(case, mode, PLAIT.guarantee, [sample]) for mode, sample in samples.items()], [])


def _measure(
    plan: Plan, log: plait.Log, name: str, job: RunningJob, probes: plait.Reader[plait.Record], mode: Mode
) -> Sample:
    _await_probe(probes, time.monotonic(), STEADY_SECONDS)
    streams.set_standby(log, name, mode)
    _await(
        lambda: (
            (info := streams.describe(log, name)).mode == mode
            and len(info.workers) == 1 + (mode != "passive")
        )
    )
    time.sleep(1.5 * plan.run_seconds)  # for the standby to load its state
    before, began, delays = job.usage.cpu_seconds(), time.monotonic(), []
    while time.monotonic() < began + 2 * plan.run_seconds or not delays:
        delays.append(_await_probe(probes, began, PATIENCE_SECONDS))
    cores = (job.usage.cpu_seconds() - before) / (time.monotonic() - began)
    info = streams.describe(log, name)
    victim = max(info.workers, key=lambda worker: len(worker.primary)).pid
    os.kill(victim, signal.SIGSTOP)  # unlike a kill, which its launcher would notice at once
    frozen = time.monotonic()
    _await_probe(probes, frozen, CAUGHT_UP * max(delays))
    recovered = time.monotonic()
    os.kill(victim, signal.SIGKILL)
    return Sample(
        recovery_seconds=recovered - frozen, predicted_seconds=info.predicted_recovery, job_cores=cores
    )


def _await_probe(probes: plait.Reader[plait.Record], since: float, within: float) -> float:
    """The delay of the next that was sent since then, and got through that soon."""
    while time.monotonic() < since + PATIENCE_SECONDS and (record := probes.poll(PATIENCE_SECONDS)):
        sent, now = json.loads(record.value or b"")["ts"] / 1e6, time.monotonic()
        if sent > since and now - sent < within:
            return now - sent
    raise BenchmarkError("the job does not catch up; is the machine busy?")


def _await(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError("the job did not switch modes")
        time.sleep(TICK_SECONDS)


def _write(log: plait.Log, topic: str, keys: int, rate: int, stop: threading.Event) -> None:
    size = round(rate * TICK_SECONDS)
    for number in count():
        if stop.wait(TICK_SECONDS - time.monotonic() % TICK_SECONDS):
            return
        probe = pl.DataFrame({"ts": time.monotonic_ns() // 1000, "user": f"probe-{number}", "amount": -1})
        append(log, topic, pl.concat([_events(pl.int_range(size).hash(number) % keys), probe]))


def _events(users: pl.Expr) -> pl.DataFrame:
    return pl.select(ts=pl.lit(0, pl.Int64), user="user-" + users.cast(pl.String), amount=pl.lit(1, pl.Int64))
