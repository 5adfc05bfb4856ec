"""A simulated machine. It is the `Runtime` of the one process that runs on it."""

import asyncio
from collections.abc import Callable, Coroutine
from random import Random

from tests.simulation.loop import Process, Scheduler
from tests.simulation.network import Listener, Network

EPOCH_MS = 1_700_000_000_000


class Host:
    def __init__(self, name: str, scheduler: Scheduler, network: Network, random: Random) -> None:
        self.name = name
        self.random = random
        self.process = Process(scheduler)
        self.skews_ms = [0]  # every error that its clock has had; the last is the present one
        self._scheduler = scheduler
        self.network = network

    def spawn(self, work: Coroutine) -> asyncio.Task:
        """Run a task here, in a new process if the last has died."""
        if not self.process.alive:
            self.process = Process(self._scheduler)
        return self.process.create_task(work)

    def crash(self, *, power: bool = False) -> None:
        self.process.kill()
        self.network.drop_process(self.process, silently=power)

    def now_ms(self) -> int:
        return EPOCH_MS + int(self._scheduler.now * 1000) + self.skews_ms[-1]

    async def listen(self, host: str, port: int, accept: Callable[[], asyncio.Protocol]) -> Listener:
        return self.network.listen(host, port, accept)

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        await self.network.connect(self.name, host, port, protocol)
