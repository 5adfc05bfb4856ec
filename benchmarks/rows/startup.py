"""L7: from launch on an empty folder to the first acknowledgement, and the memory held at rest."""

import time
from collections.abc import Iterator
from itertools import product

from benchmarks import clients
from benchmarks.client_process import ClientProcess
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample, Target
from benchmarks.rows.judging import ratio, split
from benchmarks.server_process import ServerProcess, prepared
from benchmarks.servers import Kafka, Plait, Server

# Kafka's best here is not its usual heap and compiler, but the ones that start soonest and stay smallest.
SMALL_KAFKA = Kafka(jvm_options=("-Xms64m", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"))

SIDES = {
    "Plait": (Plait(), clients.PLAIT),
    "Kafka": (Kafka(), clients.CONFLUENT),
    "Kafka, small JVM": (SMALL_KAFKA, clients.CONFLUENT),
}


def launch(plan: Plan) -> Iterator[Outcome]:
    sides = {name: side for name, side in SIDES.items() if plan.includes(side[0])}
    rounds = [{name: _launch(plan, *side) for name, side in sides.items()} for _ in range(plan.runs)]
    results = [
        Result("empty log", name, server.durability, [samples[name] for samples in rounds])
        for name, (server, _) in sides.items()
    ]
    verdicts = []
    for own, peer in product(*split(results)):
        verdicts.append(ratio("time", "first_ack_seconds", peer, own, Target(must=5, aim=10)))
        verdicts.append(ratio("idle memory", "server_mb", peer, own, Target(must=4, aim=6)))
    yield Outcome(results, verdicts)


def time_first_append(server: ServerProcess, client_name: str) -> float:
    """Start the server. The client is loaded beforehand, but connects on the clock."""
    with ClientProcess(client_name, server.address) as client:
        launched = time.perf_counter()
        server.start()
        client.call("first_append")
        return time.perf_counter() - launched


def _launch(plan: Plan, server: Server, client_name: str) -> Sample:
    # Preparing formats Kafka's storage, which is so left off the clock, and brings its jars into the cache.
    with prepared(server, plan.scratch) as process:
        seconds = time_first_append(process, client_name)
        time.sleep(plan.run_seconds)
        return Sample(first_ack_seconds=seconds, server_mb=process.usage.resident_mb())
