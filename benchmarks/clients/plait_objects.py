"""Plait's consistent objects, through the asyncio client."""

import plait
from benchmarks.clients.objects import AsyncObjects, Operation
from benchmarks.load import Load

LEASE_SECONDS = 600  # as for the peers, whose runs leave this client's loop stopped


class PlaitObjects(AsyncObjects):
    def __init__(self, address: str) -> None:
        super().__init__()
        self._log = self.run(plait.aconnect(address, lease=LEASE_SECONDS))

    def delete(self, load: Load) -> None:
        for found in self.run(self._log.objects()):
            self.run(self._log.delete_object(found.name))

    def adder(self) -> Operation:
        counters = list(map(self._log.counter, self.names))
        return lambda task: counters[task].add(1)

    def putter(self) -> Operation:
        entries = self._log.map("map")
        return lambda task: entries.put(self.names[task], self.values[task])

    def getter(self) -> Operation:
        entries = self._log.map("map")
        return lambda task: entries.get(self.names[task])

    def locker(self) -> Operation:
        locks = list(map(self._log.lock, self.names))

        async def cycle(task: int) -> None:
            async with locks[task].hold() as held:
                self.fences[self.names[task]].append(held.fence)

        return cycle
