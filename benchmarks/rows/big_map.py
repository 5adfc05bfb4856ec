"""Plait alone: a large map's snapshot must not stall its server, nor its history slow a restart."""

import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import clients
from benchmarks.client_process import ClientProcess
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample, Target, Verdict
from benchmarks.rows.memory import SERVER_MB
from benchmarks.server_process import ServerProcess, prepared
from benchmarks.servers import Plait
from benchmarks.trials import measure

ENTRY_BYTES = 40  # a key and its value, as encoded
LAPS = 10
STALL = Target(must=100, at_most=True, unit=" ms")  # one heartbeat
# A restart reads a snapshot and up to as much log again, wherever in that cycle it comes.
RESTART_GROWTH = Target(must=2, at_most=True)


def million_entries(plan: Plan) -> Iterator[Outcome]:
    if not plan.includes(Plait()):
        return
    load = Load(topic="large", records=30_000 if plan.quick else 1_000_000, record_bytes=ENTRY_BYTES)
    with prepared(Plait(), plan.scratch) as server, ClientProcess(clients.BIG_MAP, server.address) as client:
        server.start()
        steps = {"filling": [measure(server.usage, client, "write_all", load)]}
        steps["restart, 1x history"] = [_restart(server, client, load) for _ in range(plan.runs)]
        steps["overwriting"] = [measure(server.usage, client, "write_all", load) for _ in range(LAPS - 1)]
        steps[f"restart, {LAPS}x history"] = [_restart(server, client, load) for _ in range(plan.runs)]
        steps["snapshots"] = [_time_snapshots(server, client, load) for _ in range(plan.runs)]
        client.call("verify", load)
    case = f"{load.records:,} entries"
    results = [
        Result(case, step, Plait().durability, [replace(run, client_mb=None) for run in runs])
        for step, runs in steps.items()
    ]
    _, early, _, late, snapshots = results
    peak_mb = max(run.server_mb or 0 for result in results for run in result.runs)
    growth = late.figure("first_ack_seconds") / early.figure("first_ack_seconds")
    verdicts = [
        Verdict(case, "longest stall of the server's loop", snapshots.figure("pause_ms"), STALL),
        Verdict(case, "server peak", peak_mb, SERVER_MB),
        Verdict(case, f"restart time, {LAPS}x / 1x history", growth, RESTART_GROWTH),
    ]
    yield Outcome(results, verdicts)


def _restart(server: ServerProcess, client: ClientProcess, load: Load) -> Sample:
    server.kill()
    started = time.perf_counter()
    server.start()
    client.call("first_read", load)
    return Sample(first_ack_seconds=time.perf_counter() - started, server_mb=server.usage.peak_mb())


def _time_snapshots(server: ServerProcess, client: ClientProcess, load: Load) -> Sample:
    server.usage.reset_peak()
    timing = client.call("time_snapshots", load)
    return Sample(
        p50_ms=timing.p50_ms,
        p99_ms=timing.p99_ms,
        pause_ms=timing.longest_ms,
        server_mb=server.usage.peak_mb(),
    )
