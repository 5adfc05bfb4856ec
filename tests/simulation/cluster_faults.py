"""What goes wrong only in a cluster."""

import asyncio
from collections.abc import Sequence
from itertools import product

from tests.simulation import etcd
from tests.simulation.faults import Fault, Faults
from tests.simulation.server import Server


class ClusterFaults(Faults):
    def all(self) -> list[Fault]:
        return [
            *super().all(),
            *(self.stay_down, self.stay_down, self.pause_server, self.split, self.bridge, self.slow_network),
            *(self.cut_off_etcd, self.lose_quorum, self.doubt_etcd, self.doubt_etcd, self.slow_etcd),
        ]

    async def stay_down(self) -> None:
        """Long enough to be left behind, and for its shards to be copied."""
        server = self._server()
        server.down_until = self._world.now + self._random.uniform(1, 4)
        server.crash(power=self._pick([False, True]))
        await asyncio.sleep(server.down_until - self._world.now)

    async def pause_server(self) -> None:
        """Long enough to be replaced."""
        process = self._server().host.process
        process.pause()
        await asyncio.sleep(self._random.uniform(1, 5))
        process.resume()

    async def split(self) -> None:
        """Two sides. Clients reach both, and etcd may be on one."""
        names = self._shuffled_names()
        at = self._random.randint(1, max(1, len(names) - 1))
        await self._separate(names[:at], names[at:] + self._pick([[], [etcd.NAME]]))

    async def bridge(self) -> None:
        """Two servers lose each other, and the rest reach both."""
        names = self._shuffled_names()
        await self._separate(names[:1], names[1:2])

    async def cut_off_etcd(self) -> None:
        await self._separate([self._server().host.name], [etcd.NAME])

    async def slow_network(self) -> None:
        await self._for_a_while(self._network, "latency_seconds", 0.05)

    async def slow_etcd(self) -> None:
        await self._for_a_while(self._world.etcd, "latency_seconds", 0.2)

    async def lose_quorum(self) -> None:
        await self._for_a_while(self._world.etcd, "has_quorum", False)

    async def doubt_etcd(self) -> None:
        await self._for_a_while(self._world.etcd, "doubt_chance", 0.3)

    def _server(self) -> Server:
        """Often one that takes itself for the sequencer."""
        servers = self._world.servers
        leading = [s for s in servers if s.log and s.log.state.sequencer == s.log.state.me]
        return self._pick(self._pick([servers, servers, leading or servers]))

    def _shuffled_names(self) -> list[str]:
        servers = self._world.servers
        return [server.host.name for server in self._random.sample(servers, len(servers))]

    async def _separate(self, these: Sequence[str], those: Sequence[str]) -> None:
        there, back = set(product(these, those)), set(product(those, these))
        directions = self._pick([there, back, there | back, there | back])
        self._network.blocked |= directions
        await asyncio.sleep(self._pick([1, 3, 6]) * self._random.uniform(0.5, 1))
        self._network.blocked -= directions
