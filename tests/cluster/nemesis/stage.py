"""What faults and scripts act on: the cluster, an operator's client, and the history."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from time import monotonic
from typing import TypeVar

import plait
from plait.client.aio import AsyncLog
from plait.wire.messages import FindMachine, Status
from tests.cluster.nemesis.cluster import Cluster, Node
from tests.cluster.nemesis.history import History

T = TypeVar("T")


class Stalled(Exception):
    """Something that had to happen did not."""


@dataclass
class Stage:
    cluster: Cluster
    admin: AsyncLog
    history: History
    random: Random
    patience: float
    draining: int = 0  # how many servers are meant to take no writes
    _began: float = field(default_factory=monotonic)

    def say(self, text: str) -> None:
        print(f"{monotonic() - self._began:6.1f} s  {text}", flush=True)

    async def until(self, what: str, condition: Callable[[], Awaitable[T]]) -> T:
        deadline, last = monotonic() + self.patience, None
        while monotonic() < deadline:
            try:
                if result := await condition():
                    return result
            except (plait.Unavailable, plait.OutcomeUnknown, AssertionError) as error:
                last = error
            await asyncio.sleep(0.1)
        raise Stalled(f"waited {self.patience:g} s for {what}" + (f": {last}" if last else ""))

    async def heal(self) -> Status:
        """Ends every fault, and waits until every server takes writes again."""

        async def whole() -> Status:
            status = await self.admin.status()
            working = [server for server in status.servers if server.state == "up" and server.open_shards]
            assert status.writable and len(working) == len(self.cluster.servers) - self.draining, status
            return status

        self.cluster.heal()
        return await self.until("a whole cluster", whole)

    async def home_of(self, machine: str) -> Node | None:
        with suppress(plait.Unavailable):
            return self.cluster.at((await self.admin._channel().call(FindMachine(machine))).server)
        return None

    async def id_of(self, node: Node) -> int:
        status = await self.until("the status", self.admin.status)
        return next(server.id for server in status.servers if server.address == node.address)

    async def sequencer(self) -> Node | None:
        with suppress(plait.Unavailable):
            return self.cluster.at((await self.admin.status()).sequencer)
        return None
