"""The shell around a machine: takes its calls, waits on its behalf, and runs its timers."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from plait.errors import Invalid
from plait.log.log import Log
from plait.log.state import Topic
from plait.machines.host import Cargo, Host
from plait.machines.judge import Judge
from plait.machines.machine import Machine
from plait.runtime.seams import Runtime
from plait.wire.messages import Call, Once


class Service(ABC):
    """It lasts while this server is the machine's home. What it keeps beside the machine may be lost."""

    CALLS: ClassVar[type[Call[Any]]]  # the family of calls that clients may make

    def __init__(self, log: Log, runtime: Runtime, topic: Topic, machine: Machine, commands: Any) -> None:
        self.host = Host(log, runtime, topic, machine, commands)
        self.judge = Judge(self.host)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            others = [tasks.create_task(self.judge.run()), tasks.create_task(self.keep_time())]
            await self.host.run()
            for task in others:
                task.cancel()

    @abstractmethod
    async def answer(self, call: Any, once: Once | None) -> object:
        """The machine is loaded when this is called."""

    async def decide(self, call: Any, once: Once | None, cargo: Cargo) -> object:
        """`answer`, for a transaction's verdict that comes with its batch."""
        raise Invalid("this call cannot come with a batch")

    @abstractmethod
    async def keep_time(self) -> None:
        """Give the commands that are due. It starts before the machine is loaded, and never returns."""
