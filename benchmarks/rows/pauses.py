"""C3 and C4: the longest that any partition goes without an acknowledgement, when the cluster changes."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import plait
from benchmarks import clients
from benchmarks.client_process import ClientProcess
from benchmarks.clusters import Cluster
from benchmarks.errors import BenchmarkError
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample, Target, Verdict
from benchmarks.rig import Rig
from benchmarks.rows.judging import ratio, split
from benchmarks.servers import COPIES, Kafka, Plait
from benchmarks.trials import Side, new_topic

LOAD = Load(partitions=8, copies=COPIES)
WORKLOAD = "pulse"
OWN_CLIENT = Side("Plait, own client", Cluster(Plait()), clients.PLAIT, WORKLOAD, LOAD)
CRASHING = [
    Side("Plait, Java client", Cluster(Plait()), clients.JAVA, WORKLOAD, LOAD),
    OWN_CLIENT,
    Side("Kafka, Java client", Cluster(Kafka()), clients.JAVA, WORKLOAD, LOAD),
]
# Whether the victim is the server that coordinates the others. It leads some partitions in both cases.
VICTIMS = {"kill -9 of a primary or leader": False, "kill -9 of the sequencer or controller": True}


def after_a_crash(plan: Plan) -> Iterator[Outcome]:
    sides = [side for side in CRASHING if plan.includes(side.server)]
    with Rig(plan) as rig:
        for side in sides:
            _watch(rig, side, lambda *_: time.sleep(plan.jvm_warmup_seconds / 4))
        for case in filter(plan.includes_case, VICTIMS):
            print(f"  {case}", file=sys.stderr)
            rounds = [[_crash(rig, side, VICTIMS[case]) for side in sides] for _ in range(plan.runs)]
            results = [
                Result(case, side.name, side.server.durability, [samples[n] for samples in rounds])
                for n, side in enumerate(sides)
            ]
            target = Target(must=10, aim=30)
            yield Outcome(
                results,
                [ratio("pause", "pause_ms", peer, own, target) for own, peer in product(*split(results))],
            )


def while_reconfiguring(plan: Plan) -> Iterator[Outcome]:
    side = OWN_CLIENT
    if not plan.includes(side.server):
        return
    with Rig(plan) as rig, plait.connect(rig.server(side.server).address) as log:

        def homes(load: Load) -> set[int]:
            return {partition.shard for partition in log.describe_topic(load.topic).partitions}

        def add(_: ClientProcess, load: Load) -> None:
            if log.add_shard().id not in homes(load):
                raise BenchmarkError("no partition moved to the new shard")

        def retire(_: ClientProcess, load: Load) -> None:
            log.finalize_shard(max(homes(load)))

        events = {"steady": lambda *_: None, "adding a shard": add, "retiring a shard": retire}
        _watch(rig, side, events["steady"])
        rounds = [
            {case: _watch(rig, side, event) for case, event in events.items()} for _ in range(plan.runs)
        ]
    steady, *changing = results = [
        Result(case, side.name, side.server.durability, [samples[case] for samples in rounds])
        for case in events
    ]
    target = Target(must=5, aim=2, at_most=True)
    verdicts = [
        Verdict(r.case, "longest pause / steady p99", r.figure("pause_ms") / steady.figure("p99_ms"), target)
        for r in changing
    ]
    yield Outcome(results, verdicts)


def _crash(rig: Rig, side: Side, coordinator: bool) -> Sample:
    rig.server(side.server).start()  # the last run's victim
    return Sample(pause_ms=_watch(rig, side, partial(_kill, rig, side, coordinator)).pause_ms)


def _kill(rig: Rig, side: Side, coordinator: bool, client: ClientProcess, load: Load) -> None:
    cluster = rig.server(side.server)
    leaders, chief = client.call("leaders", load), cluster.coordinator()
    victims = [m for m in cluster.members if m.address in leaders and (m is chief) == coordinator]
    if not victims:
        raise BenchmarkError(f"{side.name}: the server to be killed leads no partition")
    victims[0].kill()


def _watch(rig: Rig, side: Side, event: Callable[[ClientProcess, Load], object]) -> Sample:
    """Write to a new topic before, during and after the event, and read it all back."""
    client = rig.client(side.server, side.client, side.workload)
    load = replace(side.load, topic=new_topic())
    client.call("create", load)
    rig.settle()
    client.call("start_pulse", load)
    time.sleep(rig.plan.run_seconds)
    event(client, load)
    time.sleep(rig.plan.run_seconds)
    records, timing = client.call("stop_pulse")
    client.call("verify", replace(load, records=records + load.partitions))
    client.call("delete", load)
    return Sample(
        records_per_second=records / timing.seconds,
        p50_ms=timing.p50_ms,
        p99_ms=timing.p99_ms,
        pause_ms=timing.longest_ms,
    )
