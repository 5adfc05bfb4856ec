"""Plait alone: a log ten times larger must need no more memory, and restart about as fast."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import clients
from benchmarks.client_process import ClientProcess
from benchmarks.load import POOL_BYTES, Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample, Target, Verdict
from benchmarks.rows.startup import time_first_append
from benchmarks.server_process import ServerProcess, prepared
from benchmarks.servers import Plait
from benchmarks.trials import measure

LOAD = Load(topic="large", record_bytes=1000, partitions=4, records_per_call=10_000)
# Writing goes in whole laps of the payloads, so that the stages add up to the checksum of one long load.
LAP_RECORDS = POOL_BYTES // LOAD.record_bytes
LAPS_BEFORE_KILL = 5

SERVER_MB = Target(must=512, at_most=True, unit=" MB")
CLIENT_MB = Target(must=150, at_most=True, unit=" MB")
RESTART_GROWTH = Target(must=1.5, at_most=True)


def growing_log(plan: Plan) -> Iterator[Outcome]:
    if not plan.includes(Plait()):
        return
    sizes_gb = (0.1, 1) if plan.quick else (1, 10)
    (*_, small_restart), (write, read, restart) = steps = [_exercise(plan, size) for size in sizes_gb]
    verdicts = [
        Verdict(result.case, f"{label} peak, {result.side}", result.figure(figure), target)
        for result in (write, read)
        for label, figure, target in (("server", "server_mb", SERVER_MB), ("client", "client_mb", CLIENT_MB))
    ]
    growth = restart.figure("first_ack_seconds") / small_restart.figure("first_ack_seconds")
    verdicts.append(
        Verdict(restart.case, f"restart time / that of the {small_restart.case}", growth, RESTART_GROWTH)
    )
    yield Outcome([result for results in steps for result in results], verdicts)


def _exercise(plan: Plan, size_gb: float) -> list[Result]:
    """Write a log once, restart it `plan.runs` times, and read it back once."""
    laps = round(size_gb * 1e9 / POOL_BYTES)
    with prepared(Plait(), plan.scratch) as server:
        server.start()
        _call(server, "create", LOAD)
        write = _measure(server, "write_bulk", laps)
        restarts = [_crash_and_restart(server) for _ in range(plan.runs)]
        laps += plan.runs * LAPS_BEFORE_KILL
        read = _measure(server, "read_bulk", laps)
        _call(server, "verify", _load(laps))
    steps = {"writing": [write], "reading": [read], "restart after kill -9": restarts}
    return [Result(f"{size_gb:g} GB log", step, Plait().durability, runs) for step, runs in steps.items()]


def _crash_and_restart(server: ServerProcess) -> Sample:
    # Fresh writes first, or a later restart would find everything tidied by the one before.
    with ClientProcess(clients.PLAIT, server.address) as client:
        client.call("write_bulk", _load(LAPS_BEFORE_KILL))
        server.kill()
    seconds = time_first_append(server, clients.PLAIT)
    return Sample(first_ack_seconds=seconds, server_mb=server.usage.peak_mb())


def _measure(server: ServerProcess, workload: str, laps: int) -> Sample:
    with ClientProcess(clients.PLAIT, server.address) as client:
        return measure(server.usage, client, workload, _load(laps))


def _call(server: ServerProcess, method: str, load: Load) -> None:
    with ClientProcess(clients.PLAIT, server.address) as client:
        client.call(method, load)


def _load(laps: int) -> Load:
    return replace(LOAD, records=laps * LAP_RECORDS)
