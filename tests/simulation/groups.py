"""Work for a consumer group: members come, go and crash while records arrive."""

import asyncio
from contextlib import suppress
from itertools import pairwise

from plait.errors import Conflict, NotFound
from tests.simulation import topics
from tests.simulation.client import Client
from tests.simulation.history import NEVER, Sighting, require
from tests.simulation.waiting import eventually
from tests.simulation.work import Actor, Work
from tests.simulation.workloads import KEYS

GROUP = "members"


class Feeder(Actor):
    """Writes what a group reads, moves partitions about, and notes the group's offsets."""

    def __init__(self, work: "GroupWork") -> None:
        super().__init__(work)
        self._group = work

    async def act(self) -> None:
        await asyncio.gather(
            self._repeat([self._append, self._append, self._transact], 0.15),
            self._repeat([self._look], 0.15),
            self._repeat([self._reshard], 1.5),
        )

    async def _append(self) -> None:
        keys = self._random.choices(KEYS, k=self._random.randint(1, 4))
        await self._client.append_many(self._random.choice(self._group.INPUTS), keys)

    async def _transact(self) -> None:
        await self._client.transact([(self._random.choice(self._group.INPUTS), key) for key in KEYS[1:4]])

    async def _look(self) -> None:
        await self._group.look(self._client)


class GroupWork(Work):
    """Its group must handle every record of the inputs, and commit none that it has not handled."""

    EXTRA_SECONDS = 1.5
    INPUTS = topics.KEPT

    def __init__(self, world, *, calm: bool) -> None:
        super().__init__(world, calm=calm)
        self.handled: dict[bytes, list[float]] = {}  # when, by value
        self._committed: dict[tuple[str, int], list[tuple[float, int]]] = {}  # when it was seen, and what

    def cast(self, clients: int) -> list[Actor]:
        return [Feeder(self), *(Member(self) for _ in range(clients))]

    async def look(self, client: Client) -> None:
        with suppress(NotFound):
            for at in (await client.log.describe_group(GROUP)).offsets:
                seen = self._committed.setdefault((at.topic, at.partition), [])
                seen.append((self.world.now, at.offset or 0))

    async def conclude(self, client: Client) -> None:
        async def drain() -> None:
            async with client.log.subscribe(*self.INPUTS, group=GROUP) as reader:
                async for record in reader:
                    self.note(client.saw(record))

        records = (await client.read(*self.INPUTS, position=0)).records
        draining = asyncio.create_task(drain())
        await eventually(
            lambda: draining.done() or all(record.value in self.handled for record in records),
            "a group never handles some records",
        )
        draining.cancel()
        with suppress(asyncio.CancelledError):
            await draining
        await self.look(client)
        self.check_offsets(records)
        firsts: dict[tuple, float] = {}
        for record in records:
            times, place = self.handled[record.value], (record.topic, record.partition)
            require(times[0] >= firsts.get(place, 0), "a group skipped the record before this", record[2:])
            require(len(times) == 1 or not self.calm, "a group repeated a record without a fault", record[2:])
            firsts[place] = times[0]
            self.world.seen["record handled again"] += len(times) > 1

    def note(self, record: Sighting) -> None:
        self.handled.setdefault(record.value, []).append(self.world.now)

    def check_offsets(self, records: list[Sighting]) -> None:
        for place, seen in self._committed.items():
            for before, after in pairwise(seen):
                require(before[1] <= after[1], "a committed offset went back", place, before, after)
        for record in records:
            seen = self._committed.get((record.topic, record.partition), ())
            passed = next((at for at, offset in seen if offset > record.offset), NEVER)
            handled = self.handled.get(record.value, [NEVER])[0]
            require(handled <= passed, "an offset was committed before its record was handled", record[2:])


class Member(Actor):
    def __init__(self, work: GroupWork) -> None:
        super().__init__(work)
        self._group = work

    async def act(self) -> None:
        await self._repeat([self._stay], 0.3, cancel_chance=0)

    async def _stay(self) -> None:
        """It leaves between two records, in the middle of one, or while it waits."""
        random, batches = self._random, self._random.random() < 0.3
        subscribe = self._log.subscribe_batches if batches else self._log.subscribe
        with suppress(TimeoutError):
            async with (
                subscribe(*self._group.INPUTS, group=GROUP) as reader,
                asyncio.timeout(min(random.uniform(0.3, 5), self._work.until - self._world.now)),
            ):
                async for item in reader:
                    await asyncio.sleep(random.choice([0, 0, 0.01, 0.1]))
                    for record in item if batches else [item]:
                        self._group.note(self._client.saw(record))
                    if random.random() < 0.03:
                        break
                    if random.random() < 0.1:
                        with suppress(Conflict):
                            await reader.commit()
