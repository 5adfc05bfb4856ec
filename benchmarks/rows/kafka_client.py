"""L1 and L2: one Kafka client, with the same settings, against Kafka and against Plait."""

from collections.abc import Iterator
from itertools import product

from benchmarks import clients
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Target
from benchmarks.rig import Rig
from benchmarks.rows.judging import SYNC_DELAYS_US, by_throughput
from benchmarks.servers import Kafka, Plait
from benchmarks.trials import Side, compare

RECORD_BYTES = {"100 B": 100, "1 KB": 1000}
RECORDS_TO_READ = {100: 5_000_000, 1000: 1_000_000}

# Kafka's best: it syncs once a batch, so the largest batch that its brokers accept by default.
LARGE_BATCHES = {"batch.size": 1_000_000, "linger.ms": 10}
BATCHING = {"1 MB batches": LARGE_BATCHES, "default 16 KB batches": {}}


def equal_durability(plan: Plan) -> Iterator[Outcome]:
    for disk, delay_us in SYNC_DELAYS_US.items():
        with Rig(plan, delay_us) as rig:
            for (batching, settings), (size, record_bytes) in product(BATCHING.items(), RECORD_BYTES.items()):
                if delay_us and not settings:
                    continue  # slow syncs with small batches would only flatter Plait
                load = Load(record_bytes=record_bytes, partitions=64, settings=settings)
                sides = _sides(Kafka(sync=True), "write_bulk", load)
                results = compare(rig, f"{size}, 64 partitions, {batching}, {disk}", sides)
                yield by_throughput(results, Target(must=2, aim=4))


def kafka_defaults(plan: Plan) -> Iterator[Outcome]:
    workloads = {"produce": "write_bulk", "consume": "read_bulk"}
    with Rig(plan) as rig:
        for verb, size, partitions in product(workloads, RECORD_BYTES, (1, 64)):
            record_bytes = RECORD_BYTES[size]
            load = Load(
                records=RECORDS_TO_READ[record_bytes],
                record_bytes=record_bytes,
                partitions=partitions,
                settings=LARGE_BATCHES,
            )
            case = f"{verb} {size}, {partitions} partition{'s' * (partitions > 1)}"
            results = compare(rig, case, _sides(Kafka(), workloads[verb], load))
            yield by_throughput(results, Target(must=0.8, aim=1.2))


def _sides(kafka: Kafka, workload: str, load: Load) -> list[Side]:
    return [Side(server.name, server, clients.JAVA, workload, load) for server in (Plait(), kafka)]
