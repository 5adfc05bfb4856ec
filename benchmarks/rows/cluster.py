"""C1 and C2: throughput and latency on three servers."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from benchmarks import clients
from benchmarks.clusters import Cluster
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Target
from benchmarks.rig import Rig
from benchmarks.rows.judging import by_throughput, ratio, split
from benchmarks.rows.kafka_client import BATCHING, RECORD_BYTES
from benchmarks.servers import COPIES, Kafka, Plait
from benchmarks.trials import Side, compare

# With less, a slow start could shrink the runs until they timed only a new producer's first requests.
MIN_RUN_BYTES = 10_000_000


def equal_durability(plan: Plan) -> Iterator[Outcome]:
    with Rig(replace(plan, stretch=2)) as rig:
        for (batching, settings), (size, record_bytes) in product(BATCHING.items(), RECORD_BYTES.items()):
            load = Load(
                records=MIN_RUN_BYTES // record_bytes,
                record_bytes=record_bytes,
                partitions=64,
                copies=COPIES,
                settings=settings,
            )
            sides = [
                Side(member.name, Cluster(member), clients.JAVA, "write_bulk", load)
                for member in (Plait(), Kafka(sync=True))
            ]
            results = compare(rig, f"{size}, 64 partitions, {batching}", sides)
            yield by_throughput(results, Target(must=2, aim=4))


def single_append(plan: Plan) -> Iterator[Outcome]:
    cluster = Cluster(Plait())
    sides = [
        Side("Plait", cluster, clients.PLAIT, "write_singly", Load()),
        Side("etcd swap", cluster, clients.ETCD, "write_singly", Load(), durability="synced, 2 of 3 copies"),
    ]
    target = Target(must=2.5, aim=1.5, at_most=True)
    with Rig(plan) as rig:
        results = compare(rig, "blocking", sides)
    yield Outcome(
        results, [ratio("p50", "p50_ms", own, peer, target) for own, peer in product(*split(results))]
    )
