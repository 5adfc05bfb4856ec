"""What an operator does to a running cluster, one thing at a time."""

import asyncio
from collections.abc import Awaitable, Callable

from plait.errors import Conflict
from plait.wire.topics import Pin
from tests.simulation import topics
from tests.simulation.client import Client
from tests.simulation.cluster import Cluster
from tests.simulation.history import require
from tests.simulation.server import Server
from tests.simulation.waiting import eventually, insist
from tests.simulation.world import World

MAX_SERVERS = 5

Operation = Callable[[], Awaitable[None]]


class Operations:
    def __init__(self, world: World, cluster: Cluster, client: Client) -> None:
        self._world = world
        self._cluster = cluster
        self._log = client.log
        self._random = world.random("operations")

    def planned(self) -> list[Operation]:
        return [self.add_server, self.drain_and_remove, self.restart_in_turn, self.pin]

    async def perform(self, kinds: list[Operation], until: float) -> None:
        while self._world.now < until:
            await self._random.choice(kinds)()
            await asyncio.sleep(self._random.expovariate(2))

    async def add_server(self) -> None:
        if len(self._world.servers) < MAX_SERVERS:
            server = self._cluster.add()
            await eventually(lambda: self._cluster.is_up(server), "a new server stays out")
            self._world.seen["server added"] += 1

    async def restart_in_turn(self) -> None:
        for server in list(self._world.servers):
            await server.restart()
            await eventually(lambda s=server: self._cluster.is_up(s), "a restarted server stays out")
        self._world.seen["rolling restart"] += 1

    async def drain_and_remove(self) -> None:
        if self._has_spare():
            server = self._random.choice(self._world.servers)
            number = await self._number_of(server)
            await insist(lambda: self._log.drain_server(number))
            await insist(lambda: self._until_drained(number), Conflict)
            await self.remove(server)
            self._world.seen["server drained and removed"] += 1

    async def lose_server(self) -> None:
        if self._has_spare() and self._cluster.replicas > 1 and self._cluster.is_at_full_strength():
            server = self._random.choice(self._world.servers)
            server.crash(power=True)
            self._world.retire(server)
            await asyncio.sleep(self._random.expovariate(1))
            await self.remove(server)
            self._world.seen["server lost and removed"] += 1

    async def remove(self, server: Server) -> None:
        number, server.dismissed = await self._number_of(server), True
        await insist(lambda: self._log.remove_server(number), Conflict)  # until it is seen to be down
        await asyncio.sleep(self._random.choice([0, 0.5]))  # it may find out by itself
        self._world.retire(server)

    async def pin(self) -> None:
        server, topic = self._random.choice(self._world.servers), topics.KEPT[1]
        number = await self._number_of(server)
        await insist(lambda: self._log.configure_topic(topic, pin=Pin((number,))))
        await asyncio.sleep(self._random.expovariate(2))
        homes = {p.server for p in (await insist(lambda: self._log.describe_topic(topic))).partitions}
        require(homes <= {str(server.address), None}, "a pinned topic is written elsewhere", homes)
        await insist(lambda: self._log.configure_topic(topic, pin=Pin()))
        self._world.seen["pin"] += 1

    async def _until_drained(self, number: int) -> None:
        status = await self._log.status()
        if not any((server.id, server.state) == (number, "drained") for server in status.servers):
            raise Conflict(f"server {number} is not drained: {status.servers}")

    async def _number_of(self, server: Server) -> int:
        def find() -> list[int]:
            return [s.id for s in self._cluster.state.servers.values() if s.address == str(server.address)]

        await eventually(find, "a server never joined")
        return find()[0]

    def _has_spare(self) -> bool:
        return len(self._world.servers) > max(self._cluster.replicas, 2)
