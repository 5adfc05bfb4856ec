"""L1 and L2: one Kafka client, with the same settings, against Kafka and against Plait."""

from collections.abc import Iterator, Sequence
from itertools import product

from benchmarks import clients
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Target
from benchmarks.rig import Rig
from benchmarks.rows.judging import SYNC_DELAYS_US, by_throughput
from benchmarks.secured import SecuredKafka, SecuredPlait, add_user, new_secrets
from benchmarks.servers import Kafka, Plait, Server
from benchmarks.trials import Side, compare

RECORD_BYTES = {"100 B": 100, "1 KB": 1000}
RECORDS_TO_READ = {100: 5_000_000, 1000: 1_000_000}

# Kafka's best: it syncs once a batch, so the largest batch that its brokers accept by default.
LARGE_BATCHES = {"batch.size": 1_000_000, "linger.ms": 10}
BATCHING = {"1 MB batches": LARGE_BATCHES, "default 16 KB batches": {}}


def equal_durability(plan: Plan) -> Iterator[Outcome]:
    for disk, delay_us in SYNC_DELAYS_US.items():
        with Rig(plan, delay_us) as rig:
            # Slow syncs with small batches would only flatter Plait.
            batching = {name: settings for name, settings in BATCHING.items() if settings or not delay_us}
            yield from _produce(rig, (Plait(), Kafka(sync=True)), clients.JAVA, batching, disk)


def secured(plan: Plan) -> Iterator[Outcome]:
    ours = SecuredPlait()
    with new_secrets(), Rig(plan) as rig:
        if plan.includes(ours):
            add_user(rig.server(ours).address)
        yield from _produce(rig, (ours, SecuredKafka(sync=True)), clients.SECURED_JAVA, BATCHING, "TLS")


def _produce(
    rig: Rig, servers: Sequence[Server], client: str, batching: dict[str, dict[str, int]], note: str
) -> Iterator[Outcome]:
    for (name, settings), (size, record_bytes) in product(batching.items(), RECORD_BYTES.items()):
        load = Load(record_bytes=record_bytes, partitions=64, settings=settings)
        sides = [Side(server.name, server, client, "write_bulk", load) for server in servers]
        results = compare(rig, f"{size}, 64 partitions, {name}, {note}", sides)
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
