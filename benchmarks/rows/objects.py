"""O1: consistent objects from 64 tasks of one Python process."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import clients
from benchmarks.clients.objects import TASKS
from benchmarks.clusters import SERVERS, Cluster, Etcd
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.results import Outcome, Target
from benchmarks.rig import Rig
from benchmarks.rows.judging import by_throughput, without_bytes
from benchmarks.servers import Hazelcast, Plait
from benchmarks.trials import Side, compare

SHAPES = {
    "one server": {Plait(): clients.PLAIT_OBJECTS, Cluster(Etcd(1)): clients.ETCD_OBJECTS},
    "three servers": {
        Cluster(Plait()): clients.PLAIT_OBJECTS,
        Cluster(Etcd(SERVERS)): clients.ETCD_OBJECTS,
        Cluster(Hazelcast()): clients.HAZELCAST_OBJECTS,
    },
}
# Each one's workload, and how many objects or keys the tasks use.
CASES = {
    "add, a counter each": ("count", TASKS),
    "add, one counter": ("count", 1),
    "put, a key each": ("put", TASKS),
    "put, one key": ("put", 1),
    "get, a key each": ("get", TASKS),
    "lock and unlock, a lock each": ("lock", TASKS),
    "lock and unlock, one lock": ("lock", 1),
}


def operations(plan: Plan) -> Iterator[Outcome]:
    for shape, systems in SHAPES.items():
        with Rig(replace(plan, stretch=0.6)) as rig:
            for case, (workload, objects) in CASES.items():
                load = Load(partitions=objects)
                sides = [Side(each.name, each, client, workload, load) for each, client in systems.items()]
                results = without_bytes(compare(rig, f"{case}, {shape}", sides))
                yield by_throughput(results, Target(must=2, aim=10))
