"""A simulated cluster: its shape, how it grows and shrinks, and how it stands."""

from functools import partial

from plait.cluster.settings import ClusterSettings
from plait.log import shards
from plait.log.state import State
from plait.storage.limits import Limits
from tests.simulation.etcd import EtcdConnection
from tests.simulation.server import Server
from tests.simulation.waiting import eventually
from tests.simulation.world import World


class Cluster:
    def __init__(self, world: World, limits: Limits, replicas: int, zones: int = 1) -> None:
        self.limits = limits
        self.replicas = replicas
        self._world = world
        self._zones = zones
        self._random = world.random("zones")

    @property
    def state(self) -> State:
        """That of the running server which is furthest on."""
        states = [server.log.state for server in self._world.servers if server.log]
        return max(states, key=lambda state: state.head.cut, default=State("", 0))

    @property
    def sequencer(self) -> Server:
        return self.server(self.state.sequencer)

    def server(self, number: int) -> Server:
        address = self.state.servers[number].address
        return next(server for server in self._world.servers if str(server.address) == address)

    async def start(self, servers: int) -> None:
        """All at once, so that they race to found it."""
        for _ in range(servers):
            self.add()
        await self.until_whole()

    def add(self, zone: str = "") -> Server:
        server = self._world.add_server(self.limits)
        self.enlist(server, zone)
        return server

    def enlist(self, server: Server, zone: str = "") -> None:
        """From its next start on."""
        connect = partial(EtcdConnection, self._world.etcd, server.host.name)
        zone = zone or f"zone-{self._random.randrange(self._zones)}"
        server.configure(cluster=ClusterSettings(connect, self.replicas, zone))

    def is_up(self, server: Server) -> bool:
        """In its present run, and as far as it knows itself."""
        me = server.log and server.log.state.servers.get(server.log.state.me)
        return bool(me and me.up and me.incarnation == server.log.order.incarnation)

    async def until_whole(self) -> None:
        await eventually(lambda: all(map(self.is_up, self._world.servers)), "a server stays out")

    def is_at_full_strength(self) -> bool:
        state = self.state
        needed = [state.shards[number] for number in shards.holding(state.topics.values())]
        return bool(state.servers) and all(
            len(state.holders(shard)) >= self.replicas for shard in needed if shard.length
        )
