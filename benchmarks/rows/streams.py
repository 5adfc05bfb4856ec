"""S1 and S2, and a stream job's latency and memory."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import polars as pl

import plait
from benchmarks.engines import ENGINES, PLAIT, Engine, running
from benchmarks.errors import BenchmarkError
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample, Target
from benchmarks.rows.judging import SYNC_DELAYS_US, by_throughput, ratio
from benchmarks.server_process import ServerProcess, prepared
from benchmarks.servers import SYNCED, Plait
from benchmarks.trials import new_topic
from benchmarks.usage import machine_cpu_seconds

WINDOW_MS = 10_000
FIRST_MS = 1_800_000_000_000  # in a window that starts at 0, Quix Streams scans every key for each event
WINDOW_EVENTS = 200_000
QUICK_WINDOW_EVENTS = 2000
FEW_KEYS = 1000
PATIENCE_SECONDS = 180
# The job, its case, the silence before each append in seconds, and how many of each a run has.
LONE_CASES = [
    ("copy", "exactly once", 0.004, 500),
    ("copy", "exactly once, after a silence", 0.2, 25),
    ("copy-rollback", "at least once", 0.004, 500),
]


@dataclass(frozen=True)
class Input:
    """`answer` has the rows that a job must write, with the columns `user`, `count` and `total`."""

    topic: str
    events: int
    answer: pl.DataFrame


@dataclass(frozen=True)
class Bench:
    plan: Plan
    server: ServerProcess
    log: plait.Log

    def fill(self, work: str, keys: int, windows: int, window_events: int) -> Input:
        """For the function, each key has a multiple of 100 events, so its last one gives a result."""
        topic, number, answers = new_topic(), pl.int_range(window_events), []
        for window in range(windows):
            start = FIRST_MS + window * WINDOW_MS
            scattered = (number + window * window_events).hash(1)
            user = (
                scattered % keys
                if work == "windows"
                else (number % min(keys, window_events // 100)).shuffle(window)
            )
            events = pl.select(
                ts=start + number * WINDOW_MS // window_events,
                user="user-" + user.cast(pl.String),
                amount=(scattered // keys % 1000).cast(pl.Int64),
            )
            append(self.log, topic, events)
            sums = events.group_by("user").agg(count=pl.len().cast(pl.Int64), total=pl.col("amount").sum())
            answers.append(sums.with_columns(window_start=pl.lit(start, pl.Int64)))
        answer = pl.concat(answers)
        if work == "windows":  # one more event closes the last of them
            end = FIRST_MS + (windows + 1) * WINDOW_MS
            append(self.log, topic, pl.DataFrame({"ts": end, "user": "end", "amount": 0}))
        else:
            answer = answer.drop("window_start").group_by("user").sum()
        return Input(topic, windows * window_events, answer)

    def time(self, engine: Engine, work: str, given: Input) -> tuple[float, float, float, float, float]:
        """From the launch to the whole answer: seconds, three CPU times, and the job's peak MB."""
        log, name, command = self.log, new_topic(), engine.command()
        log.create_topic(name)
        reader, values, server = log.subscribe_batches(name), [], self.server.usage
        server_cpu, machine_cpu, began = server.cpu_seconds(), machine_cpu_seconds(), time.perf_counter()
        with running(command, self.server.address, work, given.topic, name, self.plan.scratch) as job:
            batches, count, peak_mb = [], 0, 0.0
            while True:
                job.check()
                if time.perf_counter() > began + PATIENCE_SECONDS:
                    raise BenchmarkError(f"{engine.name} wrote {count} rows, but not the right ones")
                if (batch := reader.poll(0.25)) is None:
                    peak_mb = max(peak_mb, job.usage.peak_mb())  # Bytewax exits when it is done
                    continue
                batches.append(batch)
                if (count := count + len(batch)) >= len(given.answer):
                    figures = (
                        time.perf_counter() - began,
                        job.usage.cpu_seconds(),
                        server.cpu_seconds() - server_cpu,
                        machine_cpu_seconds() - machine_cpu,
                        max(peak_mb, job.usage.peak_mb()),
                    )
                    values += [value for batch in batches for value in batch.values]
                    batches = []
                    written = pl.read_ndjson(b"\n".join(values), schema=given.answer.schema)
                    if given.answer.join(written, on=given.answer.columns, how="anti").is_empty():
                        break
        reader.close()
        if work == "windows" and len(written.filter(pl.col("user") != "end")) != len(given.answer):
            raise BenchmarkError(f"{engine.name} wrote rows beyond the answer")
        return figures

    def sample(self, engine: Engine, work: str, given: Input, start: tuple[float, ...]) -> Sample:
        """Less what a run over next to nothing took."""
        *spent, peak_mb = self.time(engine, work, given)
        seconds, job_cpu, server_cpu, _ = (a - b for a, b in zip(spent, start, strict=False))
        millions = given.events / 1e6
        return Sample(
            records_per_second=given.events / (spent[0] if self.plan.quick else seconds),
            client_cpu=job_cpu / millions,
            server_cpu=server_cpu / millions,
            client_mb=peak_mb,
            other_cores=round(max(spent[3] - spent[1] - spent[2], 0) / spent[0], 1),
        )


@contextmanager
def bench(plan: Plan, sync_delay_us: int = 0) -> Iterator[Bench]:
    with prepared(Plait(), plan.scratch, sync_delay_us) as server:
        server.start()
        with plait.connect(server.address) as log:
            yield Bench(plan, server, log)


def append(log: plait.Log, topic: str, events: pl.DataFrame) -> None:
    log.append_many(topic, events.write_ndjson().encode().splitlines(), events["user"].to_list())


def windows(plan: Plan) -> Iterator[Outcome]:
    yield from _compare(plan, "windows", (1000, 1_000_000), Target(must=3, aim=10))


def function(plan: Plan) -> Iterator[Outcome]:
    yield from _compare(plan, "function", (1000,), Target(must=2, aim=4))


def _compare(plan: Plan, work: str, key_counts: tuple[int, ...], target: Target) -> Iterator[Outcome]:
    engines = [engine for engine in ENGINES if not plan.only or engine.key in plan.only]
    size = QUICK_WINDOW_EVENTS if plan.quick else WINDOW_EVENTS
    with bench(plan) as rig:
        least = rig.fill(work, 1, 1, 100)
        # The quicker of two, since the first also warms the page cache.
        starts = {e: min(rig.time(e, work, least) for _ in range(1 if plan.quick else 2)) for e in engines}
        for keys in key_counts:
            if not plan.includes_case(case := f"{keys:,} keys"):
                continue
            print(f"  {case}", file=sys.stderr)
            able = [engine for engine in engines if engine.takes_many_keys or keys <= FEW_KEYS]
            inputs = {n: rig.fill(work, keys, n, size) for n in {engine.windows[work] for engine in able}}
            rounds = [
                {e: rig.sample(e, work, inputs[e.windows[work]], starts[e]) for e in able}
                for _ in range(plan.runs)
            ]
            yield by_throughput(
                [Result(case, e.name, e.guarantee, [r[e] for r in rounds]) for e in able], target
            )


def memory(plan: Plan) -> Iterator[Outcome]:
    size = QUICK_WINDOW_EVENTS if plan.quick else WINDOW_EVENTS
    results = []
    with bench(plan) as rig:
        for count in (5, 50):
            given = rig.fill("windows", 1000, count, size)
            peak = Sample(client_mb=rig.time(PLAIT, "windows", given)[-1])
            results.append(Result("1,000 keys", f"{given.events:,} events", PLAIT.guarantee, [peak]))
    yield Outcome(
        results, [ratio("peak memory", "client_mb", results[1], results[0], Target(1.5, at_most=True))]
    )


def lone_record(plan: Plan) -> Iterator[Outcome]:
    for disk, delay_us in SYNC_DELAYS_US.items():
        yield from _lone_record(plan, disk, delay_us)


def _lone_record(plan: Plan, disk: str, sync_delay_us: int) -> Iterator[Outcome]:
    """From the start of an append until a subscriber has the job's result; and in turn the append alone."""
    value = json.dumps({"ts": 0, "user": "u", "amount": 1})
    with bench(plan, sync_delay_us) as rig:
        log, unread = rig.log, new_topic()
        for work, case, pause, count in LONE_CASES:
            count //= 10 if plan.quick else 1
            source, name = new_topic(), new_topic()
            log.create_topic(source)
            with running(PLAIT.command(), rig.server.address, work, source, name, plan.scratch):
                reader = log.subscribe(name)

                def through(source: str = source, reader: plait.Reader[plait.Record] = reader) -> None:
                    log.append(source, value)
                    if reader.poll(PATIENCE_SECONDS) is None:
                        raise BenchmarkError("the job wrote nothing")

                sides = {"one append": lambda: log.append(unread, value), "a job": through}
                runs = [_latencies(sides.values(), pause, count) for _ in range(plan.runs + 1)][1:]
            alone, job = (
                Result(f"{case}, {disk}", side, SYNCED, [run[n] for run in runs])
                for n, side in enumerate(sides)
            )
            yield Outcome([alone, job], [ratio("latency", "p50_ms", job, alone, Target(5, at_most=True))])


def _latencies(works: Iterable[Callable[[], object]], pause: float, count: int) -> list[Sample]:
    times: dict[Callable[[], object], list[float]] = {work: [] for work in works}
    for work in list(times) * count:
        time.sleep(pause)  # so that each is alone
        began = time.perf_counter()
        work()
        times[work].append(1000 * (time.perf_counter() - began))
    return [
        Sample(p50_ms=statistics.median(t), p99_ms=statistics.quantiles(t, n=100)[-1]) for t in times.values()
    ]
