"""C5: how many emulated shards the real ordering code sustains."""

import statistics
from collections.abc import Iterator
from itertools import takewhile
from time import perf_counter

import uvloop

from benchmarks.clients.base import percentile_ms
from benchmarks.emulation import Emulation
from benchmarks.local_etcd import running_etcd
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample, Target, Verdict
from benchmarks.servers import Plait
from plait.cluster.settings import HEARTBEAT_SECONDS
from plait.ordering.box import Box
from plait.runtime.etcd import Etcd, EtcdSettings

SHARDS = (100, 1000, 2000, 3500, 5000, 7500, 10_000, 20_000)
# A sequencer that takes longer over a cut is late for its heartbeats.
SUSTAINED_P99_MS = HEARTBEAT_SECONDS * 1000
MIN_CUTS_PER_RUN = 3
SCALOG = Target(must=3500, aim=10_000, unit="")


def emulated_shards(plan: Plan) -> Iterator[Outcome]:
    if not plan.includes(Plait()):
        return
    with running_etcd(plan.scratch) as (etcd, _):
        results = {shards: uvloop.run(_measure(plan, etcd.urls, shards)) for shards in SHARDS}
    sustained = takewhile(lambda shards: results[shards].figure("p99_ms") <= SUSTAINED_P99_MS, SHARDS)
    measure = f"most shards tried, all in every cut, with p99 at most {SUSTAINED_P99_MS:g} ms"
    yield Outcome(list(results.values()), [Verdict("emulated", measure, max(sustained, default=0), SCALOG)])


async def _measure(plan: Plan, urls: list[str], shards: int) -> Result:
    store = Etcd(EtcdSettings(urls))
    try:
        await store.delete(b"\0", b"\xff")  # the last size's cuts
        emulation = Emulation(Box(store), shards)
        await emulation.cut()  # connects, and finds the leader
        runs = [await _run(emulation, 1.5 * plan.run_seconds) for _ in range(plan.runs)]
        await emulation.finish()
    finally:
        await store.close()
    return Result(f"{shards:,} shards", "Plait, emulated storage", "cuts synced in etcd", runs)


async def _run(emulation: Emulation, seconds: float) -> Sample:
    rounds, deadline = [], perf_counter() + seconds
    while len(rounds) < MIN_CUTS_PER_RUN or perf_counter() < deadline:
        rounds.append(await emulation.cut())
    latencies = sorted(each.latency for each in rounds)
    return Sample(
        cuts_per_second=1 / statistics.fmean(each.sequencer for each in rounds),
        p50_ms=percentile_ms(latencies, 50),
        p99_ms=percentile_ms(latencies, 99),
        cut_kb=rounds[-1].cut_bytes / 1000,
    )
