"""Three servers that make one system. A row uses a cluster as it would a single server."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

import plait
from benchmarks.errors import BenchmarkError
from benchmarks.local_etcd import running_etcd
from benchmarks.server_process import START_TIMEOUT_SECONDS, ServerProcess, prepared
from benchmarks.servers import COPIES, HOST, SYNCED, Hazelcast, Kafka, Plait, Server, free_port
from benchmarks.usage import Usage

SERVERS = 3


@dataclass(frozen=True)
class Etcd:
    nodes: int
    name = "etcd"
    durability = SYNCED


@dataclass(frozen=True)
class Cluster:
    member: Plait | Kafka | Hazelcast | Etcd

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def durability(self) -> str:
        member = self.member
        if member == Etcd(1):
            return member.durability
        copies = COPIES if isinstance(member, Plait | Kafka) else f"2 of {SERVERS}"
        return f"{member.durability}, {copies} copies"


class RunningCluster(ABC):
    def __init__(self, stack: ExitStack, members: list[Server], scratch: Path) -> None:
        self.members = [stack.enter_context(prepared(member, scratch)) for member in members]
        self.address = ",".join(member.address for member in self.members)

    @property
    def usage(self) -> Usage:
        return Usage(*self._pids())

    def start(self) -> None:
        """Start the servers that are not running, and wait until all take their share of a new topic."""
        with ThreadPoolExecutor(SERVERS) as pool:  # a Kafka broker listens only once it has a quorum
            list(pool.map(ServerProcess.start, [member for member in self.members if not member.running]))
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self._is_whole():
            if time.monotonic() > deadline:
                raise BenchmarkError(f"the servers at {self.address} did not form a cluster")
            time.sleep(0.1)

    def coordinator(self) -> ServerProcess:
        """Plait's sequencer, or Kafka's active controller."""
        raise NotImplementedError

    @abstractmethod
    def _is_whole(self) -> bool: ...

    def _pids(self) -> list[int]:
        return [member.pid for member in self.members if member.running]


class RunningPlait(RunningCluster):
    """Its CPU time and memory include etcd's, as Kafka's include its controllers'."""

    def __init__(self, stack: ExitStack, member: Plait, scratch: Path) -> None:
        self.etcd, _ = stack.enter_context(running_etcd(scratch))
        super().__init__(stack, [replace(member, etcd=",".join(self.etcd.urls))] * SERVERS, scratch)

    def coordinator(self) -> ServerProcess:
        with plait.connect(self.address) as log:
            sequencer = log.status().sequencer
        return next(member for member in self.members if member.address == sequencer)

    def _is_whole(self) -> bool:
        with plait.connect(self.address) as log:
            status = log.status()
        return (
            status.writable and sum(s.state == "up" and s.open_shards > 0 for s in status.servers) == SERVERS
        )

    def _pids(self) -> list[int]:
        return [*super()._pids(), *map(self.etcd.pid, range(len(self.etcd.urls)))]


class RunningKafka(RunningCluster):
    def __init__(self, stack: ExitStack, member: Kafka, scratch: Path) -> None:
        controllers = tuple(f"{HOST}:{free_port()}" for _ in range(SERVERS))
        members: list[Server] = [replace(member, node=n, controllers=controllers) for n in range(SERVERS)]
        super().__init__(stack, members, scratch)

    def coordinator(self) -> ServerProcess:
        # Asked for the controller, a broker names any broker. The quorum's own files have the truth.
        files = [member.folder / "data/__cluster_metadata-0/quorum-state" for member in self.members]
        newest = max((json.loads(file.read_text()) for file in files), key=lambda seen: seen["leaderEpoch"])
        if newest["leaderId"] < 0:
            raise BenchmarkError("Kafka's controllers are in an election")
        return self.members[newest["leaderId"]]

    def _is_whole(self) -> bool:
        try:
            admin = AdminClient({"bootstrap.servers": self.address, "log_level": 2})
            return len(admin.list_topics(timeout=2).brokers) == SERVERS
        except KafkaException:
            return False


class RunningHazelcast(RunningCluster):
    def __init__(self, stack: ExitStack, member: Hazelcast, scratch: Path) -> None:
        ports = tuple(free_port() for _ in range(SERVERS))
        super().__init__(stack, [replace(member, node=n, ports=ports) for n in range(SERVERS)], scratch)

    def _is_whole(self) -> bool:
        return all("CP Subsystem is initialized" in member.output() for member in self.members)


class RunningEtcd(RunningCluster):
    def __init__(self, stack: ExitStack, member: Etcd, scratch: Path) -> None:
        super().__init__(stack, [], scratch)
        self.etcd, _ = stack.enter_context(running_etcd(scratch, member.nodes))
        self.address = ",".join(self.etcd.urls)

    def _is_whole(self) -> bool:
        return True  # it serves once it has been entered

    def _pids(self) -> list[int]:
        return list(map(self.etcd.pid, range(len(self.etcd.urls))))


_RUNNING = {Plait: RunningPlait, Kafka: RunningKafka, Hazelcast: RunningHazelcast, Etcd: RunningEtcd}


@contextmanager
def prepared_cluster(cluster: Cluster, scratch: Path) -> Iterator[RunningCluster]:
    with ExitStack() as stack:
        yield _RUNNING[type(cluster.member)](stack, cluster.member, scratch)
