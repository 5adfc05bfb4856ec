"""The rows of the table. Each is a function that measures its cases and holds them to their targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.plan import Plan
from benchmarks.results import Outcome
from benchmarks.rows import (
    big_map,
    breadth,
    cluster,
    dashboard,
    file_cache,
    groups,
    kafka_client,
    memory,
    objects,
    ordering,
    pauses,
    python_client,
    standby,
    startup,
    streams,
)


@dataclass(frozen=True)
class Row:
    title: str
    run: Callable[[Plan], Iterator[Outcome]]


ROWS = {
    "L1": Row("Kafka's Java producer, with both sides syncing", kafka_client.equal_durability),
    "L1-tls": Row("L1 with TLS and login on both sides", kafka_client.secured),
    "L2": Row("Kafka's Java producer and consumer, with Kafka not syncing", kafka_client.kafka_defaults),
    "L3": Row("A Python program appending in bulk", python_client.bulk_append),
    "L4": Row("A Python program appending record by record, 1,000 in flight", python_client.pipelined_append),
    "L5": Row("A Python program reading; only Plait gives a total order", python_client.read),
    "L6": Row("One append at a time", python_client.single_append),
    "L7": Row("Launch to first acknowledgement, and idle memory", startup.launch),
    "C1": Row("Kafka's Java producer on three servers, with both sides syncing", cluster.equal_durability),
    "C2": Row("One append at a time on three servers, and one swap on their etcd", cluster.single_append),
    "C3": Row("The longest pause after kill -9", pauses.after_a_crash),
    "C4": Row("The longest pause while a shard is added or retired", pauses.while_reconfiguring),
    "C5": Row("Emulated shards through the real ordering code", ordering.emulated_shards),
    "O1": Row("Counters, maps and locks from 64 tasks; a record is one operation", objects.operations),
    "map": Row("A map of a million entries: restarts, and stalls in a snapshot", big_map.million_entries),
    "groups": Row("Kafka's Java consumer in a group, with Kafka not syncing", groups.consumption),
    "transactions": Row("Transactions, with both sides syncing; a record is one", groups.transactions),
    "crowd": Row("10,000 partitions and 1,000 connections", groups.crowd),
    "dashboard": Row("What an open dashboard and scrapes cost", dashboard.cost),
    "F1": Row("Warm reads through the file cache; a record is a call", file_cache.warm),
    "F1-cold": Row("First reads through the file cache; a record is a file", file_cache.cold),
    "F1-tree": Row("The file cache's memory over a million files", file_cache.many_files),
    "S1": Row("A stream job: count and sum in tumbling windows", streams.windows),
    "S2": Row("A stream job: a Python function for each record, with keyed state", streams.function),
    "job-latency": Row("A lone record through a stateless job", streams.lone_record),
    "job-memory": Row("A job's memory over ten times the input", streams.memory),
    "job-recovery": Row("Each standby mode's recovery time, real and predicted, and its CPU", standby.modes),
    "breadth": Row("Other features, small and at ten times the size", breadth.features),
    "commands": Row("Commands with next to nothing to do, from launch to exit", breadth.commands),
    "memory": Row("Memory and restart time as the log grows", memory.growing_log),
}
