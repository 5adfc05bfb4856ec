"""What a seed's clients are there to do. The scenarios run any kind of work under any kind of trouble."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import ClassVar

from plait.errors import Corrupt, NotFound, OutcomeUnknown, Unavailable
from tests.simulation.client import Client
from tests.simulation.waiting import eventually
from tests.simulation.world import World

Action = Callable[[], Awaitable]


class Work(ABC):
    USES_MACHINES: ClassVar[bool] = True  # whose topics take positions, and are never emptied
    NEEDS_PRODUCERS_KEPT: ClassVar[bool] = False
    EXTRA_SECONDS: ClassVar[float] = 0

    def __init__(self, world: World, *, calm: bool) -> None:
        self.world = world
        self.calm = calm
        self.until = 0.0
        self.timeouts: Sequence[float] = ()
        self.actors: list[Actor] = []

    def start(self, clients: int, until: float, timeouts: Sequence[float]) -> None:
        self.until, self.timeouts = until, timeouts
        self.actors += self.cast(clients)
        for actor in self.actors:
            actor.start()

    async def finish(self) -> None:
        for actor in self.actors:
            await eventually(lambda a=actor: a.task.done(), f"{actor.host.name} is stuck")

    @abstractmethod
    def cast(self, clients: int) -> "list[Actor]": ...

    @abstractmethod
    async def conclude(self, client: Client) -> None:
        """Once the faults have healed: finish what is left, and require the promises of this kind of work."""


class Actor(ABC):
    """A client on a host of its own, which faults may crash and pause."""

    def __init__(self, work: Work) -> None:
        self.host = work.world.add_host(f"client-{work.world.count('clients')}")
        self._work = work
        self._world = work.world
        self._random = self.host.random

    def start(self) -> None:
        """In a new process, if the last has crashed."""
        self.task = self.host.spawn(self._run())

    @abstractmethod
    async def act(self) -> None: ...

    async def _run(self) -> None:
        self._client = Client(self._world, self.host, self._random.choice(self._work.timeouts))
        self._log = self._client.log
        await self.act()
        try:
            await self._log.close()
        except (Unavailable, OutcomeUnknown):  # of a send that was cancelled while it waited for room
            self._world.seen["call failed"] += 1

    async def _repeat(self, actions: list[Action], pause_seconds: float, cancel_chance: float = 0.1) -> None:
        random = self._random
        while self._world.now < self._work.until:
            await asyncio.sleep(random.expovariate(1 / pause_seconds))
            cancel_after = random.expovariate(100) if random.random() < cancel_chance else None
            try:
                async with asyncio.timeout(cancel_after):
                    await random.choice(actions)()
            except TimeoutError:
                self._world.seen["cancellation"] += 1
            except (Unavailable, OutcomeUnknown):
                self._world.seen["call failed"] += 1
            except Corrupt:
                if not self._world.damaged:
                    raise

    async def _reshard(self) -> None:
        if self._random.random() < 0.5:
            await self._log.add_shard()
        else:
            with suppress(NotFound):  # it was spent, and is no longer listed
                await self._log.finalize_shard(self._random.choice(await self._log.shards()).id)
        self._world.seen["reconfiguration"] += 1
