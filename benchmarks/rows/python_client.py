"""L3 to L6: each system through its own Python client, with 100 B records.

The peers' batch sizes and delays are the best of several tried. In L3 to L5 no peer syncs before it answers.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from benchmarks.clients import CONFLUENT, NATS, PLAIT, REDIS
from benchmarks.clients.base import IN_FLIGHT
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Target
from benchmarks.rig import Rig
from benchmarks.rows.judging import SYNC_DELAYS_US, by_throughput, ratio, split
from benchmarks.servers import Kafka, Nats, Plait, Redis
from benchmarks.trials import Side, compare


def bulk_append(plan: Plan) -> Iterator[Outcome]:
    sides = [
        Side("Plait append_many", Plait(), PLAIT, "write_bulk", Load(records_per_call=100_000)),
        Side("Kafka", Kafka(), CONFLUENT, "write_bulk", Load(settings={"linger.ms": 50})),
        Side("Redis", Redis(), REDIS, "write_bulk", Load()),
        Side("NATS", Nats(), NATS, "write_bulk", Load()),
    ]
    with Rig(plan) as rig:
        yield by_throughput(compare(rig, "100 B", sides), Target(must=3, aim=6))
        yield by_throughput(compare(rig, "50 to 150 B", _uneven(sides[:2])), Target(must=3, aim=6))


def pipelined_append(plan: Plan) -> Iterator[Outcome]:
    # Two batches to the window: one fills while the other is away.
    half_window = {"linger.ms": 5, "batch.num.messages": IN_FLIGHT // 2}
    sides = [
        Side("Plait send", Plait(), PLAIT, "write_pipelined", Load()),
        Side("Plait asyncio", Plait(), PLAIT, "write_from_tasks", Load()),
        Side("Kafka", Kafka(), CONFLUENT, "write_pipelined", Load(settings=half_window)),
        Side("Redis", Redis(), REDIS, "write_bulk", Load(records_per_call=IN_FLIGHT)),
        Side("NATS", Nats(), NATS, "write_pipelined", Load()),
    ]
    with Rig(plan) as rig:
        yield by_throughput(compare(rig, "1 partition", sides), Target(must=1, aim=2))


def read(plan: Plan) -> Iterator[Outcome]:
    # Written 1,000 at a time to each partition in turn, so that Plait has a real merge to do.
    sides = [
        Side("Plait read_batches", Plait(), PLAIT, "read_bulk", Load(records=4_000_000, partitions=4)),
        Side("Plait read", Plait(), PLAIT, "read_records", Load(records=2_000_000, partitions=4)),
        Side("Kafka", Kafka(), CONFLUENT, "read_bulk", Load(records=2_000_000, partitions=4)),
        Side("Redis", Redis(), REDIS, "read_bulk", Load(records=500_000, partitions=4, records_per_call=300)),
        Side("NATS", Nats(), NATS, "read_bulk", Load(records=120_000, partitions=4)),
    ]
    with Rig(plan) as rig:
        yield by_throughput(compare(rig, "100 B", sides), Target(must=3, aim=6))
        yield by_throughput(compare(rig, "50 to 150 B", _uneven(sides[:4])), Target(must=3, aim=6))


def single_append(plan: Plan) -> Iterator[Outcome]:
    target = Target(must=1.5, aim=1, at_most=True)
    for disk, delay_us in SYNC_DELAYS_US.items():
        with Rig(plan, delay_us) as rig:
            for style, workload in (("blocking", "write_singly"), ("asyncio", "write_singly_async")):
                sides = [
                    Side("Plait", Plait(), PLAIT, workload, Load()),
                    Side("Redis", Redis(sync=True), REDIS, workload, Load()),
                ]
                results = compare(rig, f"{style}, {disk}", sides)
                verdicts = [
                    ratio(percentile, f"{percentile}_ms", own, peer, target)
                    for own, peer in product(*split(results))
                    for percentile in ("p50", "p99")
                ]
                yield Outcome(results, verdicts)


def _uneven(sides: list[Side]) -> list[Side]:
    """Plait has a quicker path for records of one size, so it is measured without that too."""
    return [replace(side, load=replace(side.load, uneven=True)) for side in sides]
