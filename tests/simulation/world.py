"""Everything in one run, all of it drawn from the seed."""

from collections import Counter
from collections.abc import Coroutine
from random import Random

from plait.server.settings import Settings
from plait.storage.cold.tier import BucketSettings
from plait.storage.limits import Limits
from plait.wire.address import Address
from tests.simulation import knobs
from tests.simulation.bucket import BucketConnection, Objects
from tests.simulation.drive import Drive
from tests.simulation.etcd import Etcd
from tests.simulation.history import NEVER, History
from tests.simulation.host import Host
from tests.simulation.loop import Process, Scheduler
from tests.simulation.network import Network
from tests.simulation.server import Server

PORT = 9092


class World:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.scheduler = Scheduler()
        self.outside = Process(self.scheduler)  # for the scenario and the faults; it never fails
        self.seen: Counter[str] = Counter()  # rare paths that ran
        self.network = Network(self.scheduler, self.random("network"), self.seen)
        self.etcd = Etcd(self.network, self.random("etcd"), self.seen)
        self.bucket = Objects(self.network, self.random("bucket"), self.seen)
        self.cold_after_ms: int | None = None  # if it is set, new servers use the bucket
        self.has_twin = False  # a script pretends that there is a copy of the cluster
        self.history = History()
        self.hosts: list[Host] = []
        self.servers: list[Server] = []
        self.retired: list[Server] = []
        self._counts: Counter[str] = Counter()

    @property
    def now(self) -> float:
        return self.scheduler.now

    @property
    def damaged(self) -> bool:
        return any(server.damaged for server in self.servers + self.retired)

    def random(self, purpose: str) -> Random:
        return Random(f"{self.seed} {purpose}")

    def count(self, kind: str) -> int:
        """0 the first time, then 1, and so on."""
        self._counts[kind] += 1
        return self._counts[kind] - 1

    def add_host(self, name: str) -> Host:
        self.hosts.append(Host(name, self.scheduler, self.network, self.random(name)))
        return self.hosts[-1]

    def add_server(self, limits: Limits) -> Server:
        host = self.add_host(f"server-{len(self.servers + self.retired)}")
        settings = Settings(Address(host.name, PORT), shards=host.random.randint(1, 4), limits=limits)
        drive = Drive(self.random(f"drive of {host.name}"))
        server = Server(host, drive, self.bucket, settings, self.seen)
        if self.cold_after_ms is not None:
            bucket = BucketSettings(BucketConnection(self.bucket, host.name), self.cold_after_ms)
            server.configure(bucket=bucket, limits=knobs.with_small_parts(limits, self.random("parts")))
        self.servers.append(server)
        self.outside.create_task(server.supervise())
        return server

    def retire(self, server: Server) -> None:
        """Switch it off for good."""
        if server in self.servers:
            self.servers.remove(server)
            self.retired.append(server)
            server.down_until = NEVER
            server.crash()

    def run(self, main: Coroutine) -> object:
        return self.scheduler.run(self.outside.create_task(main))
