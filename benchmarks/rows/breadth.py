"""Plait alone: what no other row covers, at one size and at ten times that."""

import sys
from collections.abc import Iterator

from benchmarks import clients
from benchmarks.client_process import ClientProcess
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Result, Sample, Target
from benchmarks.rows.judging import ratio
from benchmarks.server_process import prepared
from benchmarks.servers import SYNCED, Plait

GROWTH = 10
COST_GROWTH = Target(must=1.5, at_most=True)
# Each workload's title, which says what is counted and what grows; and its smaller size.
CASES = {
    "keyed_append_many": ("append_many, keyed, 64 partitions: records", 100_000),
    "keyed_send_async": ("asyncio send, keyed, 64 partitions: records", 50_000),
    "compressed_produce": ("confluent-kafka, keyed, zstd, 64 partitions: records", 100_000),
    "compressed_read": ("read of those: records", 100_000),
    "large_append": ("append, 1 MiB: records", 40),
    "large_consume": ("confluent-kafka consuming those: records", 40),
    "create_topics": ("send to new topics: topics", 500),
    "append_among_topics": ("append, one at a time: records, by topics", 500),
    "list_topics": ("topics(): topics", 500),
    "list_topics_kafka": ("Kafka's listing: topics", 500),
    "subscribers": ("subscribe, a connection each: deliveries, by subscribers", 30),
    "read_during_writes": ("read_batches of old 1 KB records beside a bulk writer: records", 100_000),
    "write_during_compaction": (
        "append, one at a time, beside a compaction: records, by the table's",
        100_000,
    ),
    "queue": ("a queue with 16 workers: items", 2000),
    "list_map": ("a map's items(): entries", 20_000),
    "join": ("a job with an interval join: events", 100_000),
    "command_append": ("plait append, JSON lines with --key: records", 100_000),
    "command_read": ("plait read: records", 100_000),
}
COMMANDS = (
    *("--version", "--help", "status", "append topic", "read topic", "export topic", "lock name -- true"),
    *(f"{noun} list" for noun in ("topic", "group", "job", "object", "shard", "server")),
)


def features(plan: Plan) -> Iterator[Outcome]:
    for workload, (title, size) in CASES.items():
        if plan.includes(Plait()) and plan.includes_case(title):
            small, large = (_measure(plan, title, f"{n:,}", workload, n) for n in (size, GROWTH * size))
            verdict = ratio("cost of one, large / small", "records_per_second", small, large, COST_GROWTH)
            yield Outcome([small, large], [verdict])


def commands(plan: Plan) -> Iterator[Outcome]:
    if plan.includes(Plait()):
        with prepared(Plait(), plan.scratch) as server:
            server.start()
            with ClientProcess(clients.BREADTH, server.address) as client:
                for command in filter(plan.includes_case, COMMANDS):
                    runs = [
                        Sample(p50_ms=1e3 / client.call("command_starts", command)) for _ in range(plan.runs)
                    ]
                    yield Outcome([Result(f"plait {command}", Plait.name, SYNCED, runs)], [])


def _measure(plan: Plan, title: str, side: str, workload: str, size: int) -> Result:
    print(f"  {title}: {side}", file=sys.stderr)
    runs = []
    for _ in range(plan.runs):
        with prepared(Plait(), plan.scratch) as server:
            server.start()
            with ClientProcess(clients.BREADTH, server.address) as client:
                rate = client.call(workload, size)
                runs.append(Sample(records_per_second=rate, server_mb=server.usage.peak_mb()))
    return Result(title, side, SYNCED, runs)
