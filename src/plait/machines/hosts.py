"""The machines that this server is home to. Each starts as soon as its partition comes here."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from plait.errors import Invalid, Moved, TooLarge
from plait.log.log import Log
from plait.log.state import NO_SERVER, Topic
from plait.log.watchers import LAYOUT
from plait.machines.service import Service
from plait.runtime.seams import Runtime
from plait.wire.topics import INTERNAL_PREFIX, check_machine_name

FIND_WAIT_SECONDS = 0.5
LOOK_SECONDS = 5.0
MAX_MACHINES = 1000  # of one kind

# By the part of a machine's name before any dot.
Kinds = Mapping[str, Callable[[Log, Runtime, Topic], Service]]


class Hosts:
    def __init__(self, log: Log, runtime: Runtime, kinds: Kinds) -> None:
        self._log = log
        self._state = log.state
        self._runtime = runtime
        self._kinds = kinds
        self._services: dict[str, Service] = {}
        self._tasks = asyncio.TaskGroup()
        self._running = False

    async def run(self) -> None:
        state = self._state
        async with self._tasks:
            self._running = True
            try:
                while True:
                    for topic in state.topics.values():
                        if topic.internal:
                            self._start(topic.name.removeprefix(INTERNAL_PREFIX))
                    for name in self._services:  # a variable for the service would keep it after it has left
                        self._services[name].host.wake()
                    await self._log.watchers.wait((LAYOUT,), LOOK_SECONDS)
            finally:
                self._running = False

    async def topic(self, name: str) -> Topic:
        """The machine's, which is made if it is missing."""
        check_machine_name(name)
        if (kind := name.partition(".")[0]) not in self._kinds:
            raise Invalid(f"this server has no machine of the kind that {name!r} names")
        topics, prefix = self._state.topics, INTERNAL_PREFIX + kind
        if INTERNAL_PREFIX + name not in topics and sum(t.startswith(prefix) for t in topics) >= MAX_MACHINES:
            raise TooLarge(f"the log may have at most {MAX_MACHINES} namespaces")
        return await self._log.ensure_topic(INTERNAL_PREFIX + name)

    async def find(self, name: str) -> int:
        """The server that runs the machine."""
        log, state = self._log, self._state
        await log.order.fresh()
        key = (await self.topic(name)).partitions[0].key
        with suppress(TimeoutError):
            async with asyncio.timeout(FIND_WAIT_SECONDS):
                while state.primary_of(state.partitions[key]) == NO_SERVER:
                    await log.watchers.wait((LAYOUT,), FIND_WAIT_SECONDS)
        if (server := state.primary_of(state.partitions[key])) == NO_SERVER:
            problem = log.order.why_homeless(state.partitions[key])
            raise Moved(problem.message, problem.layer)
        return server

    def is_elsewhere(self, name: str) -> bool:
        topic = self._state.topics[INTERNAL_PREFIX + name]
        return self._state.primary_of(topic.partitions[0]) not in (self._state.me, NO_SERVER)

    async def service(self, name: str) -> Service:
        """The machine's service, loaded. Raises Moved if another server runs it."""
        service = self._services.get(name)
        if service is None:
            await self.find(name)
            if (service := self._start(name)) is None:
                raise Moved("another server runs the machine", "replicas")
        await service.host.ready()
        return service

    def _start(self, name: str) -> Service | None:
        state, kind = self._state, self._kinds.get(name.partition(".")[0])
        topic = state.topics[INTERNAL_PREFIX + name]
        at_home = state.primary_of(topic.partitions[0]) == state.me
        if kind and at_home and self._running and name not in self._services:
            self._services[name] = kind(self._log, self._runtime, topic)
            self._tasks.create_task(self._serve(name))
        return self._services.get(name)

    async def _serve(self, name: str) -> None:
        await self._services[name].run()
        del self._services[name]
        self._start(name)  # it may have come back already
