"""Warming up and timing the sides of one case, in turn."""

import itertools
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks import clients
from benchmarks.client_process import ClientProcess
from benchmarks.clients.base import Timing, total_bytes
from benchmarks.clusters import Cluster
from benchmarks.load import Load
from benchmarks.results import Result, Sample
from benchmarks.rig import Rig
from benchmarks.servers import Hazelcast, Kafka, Server
from benchmarks.usage import Usage, machine_cpu_seconds

MAX_RUN_BYTES = 600_000_000
FIRST_RUN_RECORDS = 200
MAX_GROWTH = 20
SETTLED_GROWTH = 2

_topics = (f"topic-{number}" for number in itertools.count())


@dataclass(frozen=True)
class Side:
    name: str
    server: Server | Cluster
    client: str
    workload: str
    load: Load
    durability: str = ""  # if it is not the server's

    @property
    def reads(self) -> bool:
        return self.workload.startswith("read")


def new_topic() -> str:
    return next(_topics)


def compare(rig: Rig, case: str, sides: Sequence[Side]) -> list[Result]:
    if not rig.plan.includes_case(case):
        return []
    print(f"  {case}", file=sys.stderr)
    trials = [
        (_Reading if side.reads else _Writing)(rig, side) for side in sides if rig.plan.includes(side.server)
    ]
    for trial in trials:
        trial.warm_up()
    # Alternating, so that a slow spell of the machine falls on every side alike.
    rounds = [[trial.run() for trial in trials] for _ in range(rig.plan.runs)]
    for trial in trials:
        trial.finish()
    return [
        Result(case, trial.side.name, trial.side.durability or trial.side.server.durability, list(runs))
        for trial, runs in zip(trials, zip(*rounds, strict=True), strict=True)
    ]


def measure(server: Usage, client: ClientProcess, workload: str, load: Load) -> Sample:
    server.reset_peak()
    client.usage.reset_peak()
    server_before, client_before = server.cpu_seconds(), client.usage.cpu_seconds()
    machine_before, started = machine_cpu_seconds(), time.perf_counter()
    timing: Timing = client.call(workload, load)
    machine_cpu, elapsed = machine_cpu_seconds() - machine_before, time.perf_counter() - started
    server_cpu, client_cpu = server.cpu_seconds() - server_before, client.usage.cpu_seconds() - client_before
    millions = load.records / 1e6
    return Sample(
        records_per_second=load.records / timing.seconds,
        mb_per_second=total_bytes(load) / 1e6 / timing.seconds,
        p50_ms=timing.p50_ms,
        p99_ms=timing.p99_ms,
        server_cpu=server_cpu / millions,
        client_cpu=client_cpu / millions,
        server_mb=server.peak_mb(),
        client_mb=client.usage.peak_mb(),
        other_cores=round(max(0, machine_cpu - server_cpu - client_cpu) / elapsed, 1),
    )


class _Trial:
    def __init__(self, rig: Rig, side: Side) -> None:
        self.side = side
        self._rig = rig
        self._load = side.load
        self._client = rig.client(side.server, side.client, side.workload)
        self._has_jvm = side.server.name in (Kafka.name, Hazelcast.name) or side.client in clients.ON_A_JVM

    def warm_up(self) -> None:
        """Work for half a run; much longer if a JVM is meeting this workload for the first time."""
        plan = self._rig.plan
        goal = self._client.worked_seconds + plan.run_seconds / 2
        if self._has_jvm:  # reads have far less code to compile
            goal = max(goal, plan.jvm_warmup_seconds / (2 if self.side.reads else 1))
        while self._client.worked_seconds < goal:
            self._client.worked_seconds += self._rehearse()

    def run(self) -> Sample:
        self._rig.settle()
        return measure(self._rig.server(self.side.server).usage, self._client, self.side.workload, self._load)

    def finish(self) -> None:
        pass

    def _rehearse(self) -> float:
        return float(self._client.call(self.side.workload, self._load).seconds)


class _Writing(_Trial):
    """Each run fills a new topic, checks it and deletes it. The warm-up finds how many records fill a run."""

    def __init__(self, rig: Rig, side: Side) -> None:
        super().__init__(rig, side)
        self._fewest = max(side.load.records, FIRST_RUN_RECORDS)
        self._load = replace(side.load, records=self._fewest)

    def warm_up(self) -> None:
        super().warm_up()
        # A cold start can use up the warm-up's time while the count is still far too small.
        previous = 0
        while self._load.records > previous * SETTLED_GROWTH:
            previous = self._load.records
            self._rehearse()

    def run(self) -> Sample:
        self._create_topic()
        sample = super().run()
        self._client.call("verify", self._load)
        self._client.call("delete", self._load)
        return sample

    def _rehearse(self) -> float:
        self._create_topic()
        seconds = super()._rehearse()
        if self._has_jvm:  # its first reads make it compile much of the writing again
            self._client.call("verify", self._load)
        self._client.call("delete", self._load)
        records = self._load.records * min(self._rig.plan.run_seconds / seconds, MAX_GROWTH)
        most = MAX_RUN_BYTES // self._load.record_bytes
        self._load = replace(self._load, records=max(self._fewest, min(int(records), most)))
        return seconds

    def _create_topic(self) -> None:
        self._load = replace(self._load, topic=new_topic())
        self._client.call("create", self._load)


class _Reading(_Trial):
    """The topic is filled and checked once, and each run reads all of it from the page cache."""

    def __init__(self, rig: Rig, side: Side) -> None:
        super().__init__(rig, side)
        records = side.load.records // (4 if rig.plan.quick else 1)
        self._load = replace(side.load, topic=new_topic(), records=records)
        self._writer = rig.client(side.server, side.client, "write_bulk")
        for step in ("create", "write_bulk", "verify"):
            self._writer.call(step, self._load)

    def finish(self) -> None:
        self._writer.call("delete", self._load)
