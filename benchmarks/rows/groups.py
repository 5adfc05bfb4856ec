"""Groups, transactions, and many partitions and connections, beside Kafka."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import clients
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample, Target, Verdict
from benchmarks.rig import Rig
from benchmarks.rows.judging import by_throughput, without_bytes
from benchmarks.rows.kafka_client import LARGE_BATCHES, RECORD_BYTES, RECORDS_TO_READ
from benchmarks.rows.memory import SERVER_MB
from benchmarks.servers import Kafka, Plait
from benchmarks.trials import Side, compare, measure

PRODUCERS = {"1 producer": 1, "16 producers": 16}
CROWD_ROUNDS = 10


def consumption(plan: Plan) -> Iterator[Outcome]:
    with Rig(plan) as rig:
        for size, record_bytes in RECORD_BYTES.items():
            records = RECORDS_TO_READ[record_bytes]
            load = Load(records=records, record_bytes=record_bytes, partitions=64, settings=LARGE_BATCHES)
            sides = [Side(s.name, s, clients.JAVA_GROUPS, "read_in_group", load) for s in (Plait(), Kafka())]
            yield by_throughput(compare(rig, f"{size}, 64 partitions", sides), Target(must=0.8))


def transactions(plan: Plan) -> Iterator[Outcome]:
    with Rig(replace(plan, stretch=1.5)) as rig:
        for case, producers in PRODUCERS.items():
            load = Load(partitions=4, settings={"producers": producers})
            sides = [
                Side("Plait, Java client", Plait(), clients.JAVA_GROUPS, "transact", load),
                Side("Plait, own client", Plait(), clients.PLAIT_TRANSACTIONS, "transact", load),
                Side("Kafka, Java client", Kafka(sync=True), clients.JAVA_GROUPS, "transact", load),
            ]
            results = without_bytes(compare(rig, f"{case}, 100 B to each of 4 partitions", sides))
            yield by_throughput(results, Target(must=2))


def crowd(plan: Plan) -> Iterator[Outcome]:
    """Each side is measured once, and alone."""
    partitions = 200 if plan.quick else 10_000
    load = Load(topic="crowd", records=CROWD_ROUNDS * partitions, record_bytes=1000, partitions=partitions)
    case = f"{partitions:,} partitions"
    for server in filter(plan.includes, (Plait(), Kafka())):
        with Rig(plan) as rig:
            usage, client = rig.server(server).usage, rig.client(server, clients.CROWD, "")
            seconds = client.call("create_all", load).seconds
            steps = {"creating": Sample(first_ack_seconds=seconds, server_mb=usage.peak_mb())}
            steps["writing"] = measure(usage, client, "write_together", load)
            steps["reading"] = measure(usage, client, "read_bulk", load)
            client.call("verify", load)
        peak = max(sample.server_mb or 0 for sample in steps.values())
        yield Outcome(
            [Result(f"{case}, {step}", server.name, server.durability, [run]) for step, run in steps.items()],
            [Verdict(case, "server peak", peak, SERVER_MB)] if server == Plait() else [],
        )
