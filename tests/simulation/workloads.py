"""What clients do: each writes, reads, subscribes and administers, all at once over one connection."""

import asyncio
import re
from contextlib import suppress
from datetime import timedelta

from plait.errors import Conflict, Corrupt, NotFound, Unavailable
from plait.log.archive import Wanted
from plait.log.transactions import stable_offset
from plait.wire import records
from tests.simulation import topics
from tests.simulation.client import Client
from tests.simulation.history import Sighting, Write, require
from tests.simulation.server import Server
from tests.simulation.work import Action, Actor, Work
from tests.simulation.world import World

KEYS = [None, None, b"a", b"b", b"c", b"d"]
AGE = timedelta(seconds=topics.AGE_SECONDS)


async def create_topics(client: Client) -> None:
    for name, partitions in topics.PARTITIONS.items():
        await client.log.create_topic(
            name,
            partitions,
            retention=AGE if name == topics.AGED else None,
            retention_bytes=topics.CAP_BYTES if name == topics.CAPPED else None,
        )


class RecordWork(Work):
    USES_MACHINES = False

    def cast(self, clients: int) -> list[Actor]:
        self.world.outside.create_task(_keep_fetching(self.world, self.until))
        return [self.actor() for _ in range(clients)]

    def actor(self) -> Actor:
        return Workload(self)

    async def conclude(self, client: Client) -> None:
        """The scenarios' last reads and the checkers do all that it needs."""


class TransactionWork(RecordWork):
    """The same, with transactions among the writes."""

    def actor(self) -> Actor:
        return TransactionWorkload(self)


class Workload(Actor):
    async def act(self) -> None:
        reads = [self._read, self._record_at, self._client.tail, self._log.status]
        changes = [self._trim, self._trim, self._delete, self._create, self._configure, self._reshard]
        await asyncio.gather(
            self._repeat(self._writes(), self._random.choice([0.05, 0.2])),  # one task, so they have an order
            self._repeat(reads, 0.3),
            self._repeat([self._subscribe], 0.5),
            self._repeat(changes, 0.6),
        )

    def _writes(self) -> list[Action]:
        return [self._append, self._send, self._append_many, self._race]

    async def _append(self) -> None:
        pick = self._random.choice
        timestamp = pick([None, self.host.now_ms() + self._random.randint(-3000, 3000)])
        await self._client.append(
            pick(topics.ALL), pick(KEYS), partition=pick([None, None, 0]), timestamp=timestamp
        )

    async def _send(self) -> None:
        pick = self._random.choice
        some = self._random.sample(topics.ALL, 2)
        for _ in range(self._random.randint(1, 8)):
            await self._client.send(pick(some), pick(KEYS))
            await asyncio.sleep(pick([0, 0, 0.001]))

    async def _append_many(self) -> None:
        keys = self._random.choices(self._random.choice([KEYS, [None]]), k=self._random.randint(1, 12))
        await self._client.append_many(self._random.choice(topics.ALL), keys)

    async def _race(self) -> None:
        topic = await self._log.describe_topic(self._random.choice([topics.KEPT[0], topics.TRIMMED]))
        offset = topic.partitions[0].end_offset + self._random.choice([0, 0, 0, 1])
        await self._client.append(topic.name, partition=0, expect_offset=offset)

    async def _read(self, *, follow: bool = False) -> None:
        random = self._random
        names = random.sample(topics.ALL, random.randint(0, 2))
        where = random.choice(
            [
                {},
                {"position": self._recent_position()},
                {"position": self._recent_position(), "skip_removed": True},
                {"time_ms": self.host.now_ms() - random.randint(-500, 3000)},
            ]
        )
        try:
            await self._client.read(*names, follow=follow, **where)
        except NotFound:
            if follow or topics.DELETED not in names:
                raise

    async def _subscribe(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._random.uniform(0, 3)):
                await self._read(follow=True)

    async def _record_at(self) -> None:
        await self._client.record_at(self._recent_position())

    def _recent_position(self) -> int:
        positions = [seen.position or 0 for seen in self._world.history.sightings[-20:]]
        return max(0, max(positions, default=0) + 5 - int(self._random.expovariate(1 / 40)))

    async def _trim(self) -> None:
        tail = await self._client.tail()
        await self._client.remove(topics.TRIMMED, max(0, tail - self._random.choice([0, 5, 20, 60])))

    async def _delete(self) -> None:
        with suppress(NotFound):
            await self._client.remove(topics.DELETED)

    async def _create(self) -> None:
        with suppress(Conflict, NotFound):
            await self._log.create_topic(topics.DELETED, self._random.randint(1, 3))

    async def _configure(self) -> None:
        await self._log.configure_topic(topics.AGED, retention=self._random.choice([AGE, AGE, None]))


class TransactionWorkload(Workload):
    def _writes(self) -> list[Action]:
        return [self._append, self._send, self._transact, self._transact, self._transact, self._doom]

    async def _transact(self) -> None:
        pick, names = self._random.choice, [*topics.KEPT, *topics.ALL]
        await self._client.transact([(pick(names), pick(KEYS)) for _ in range(self._random.randint(1, 8))])

    async def _doom(self) -> None:
        """Its last condition fails, when its other records may be stored already."""
        writes = self._client.begin_together([(topic, None, 0) for topic in (*topics.KEPT, topics.TRIMMED)])
        writes[-1].expect_offset = 1 << 40
        await self._client.commit(writes)


def require_no_failure(world: World) -> None:
    """In a cluster a batch may have to go twice, and then two things leave its fate unknown.

    Its topic is deleted between; or it expects an offset yet to come, which the first copy may still get.
    """
    failed = [
        write
        for write in world.history.writes.values()
        if write.error not in (None, "Conflict") and not (world.etcd.data and _may_be_in_doubt(write))
    ]
    require(not failed and not world.seen["call failed"], "a call failed without a fault", *failed[:3])


def _may_be_in_doubt(write: Write) -> bool:
    deleted = write.topic == topics.DELETED or write.transaction is not None
    if ahead := re.search(r"next offset is (\d+), not (\d+)", write.reason):
        return int(ahead[1]) < int(ahead[2])
    return deleted and "has been deleted" in write.reason


async def _keep_fetching(world: World, until: float) -> None:
    """Read partitions by offset inside a server, as Kafka's front does."""
    random = world.random("fetches")
    while world.now < until:
        await asyncio.sleep(0.2)
        if (server := random.choice(world.servers)).log:
            server.host.spawn(_fetch(world, server))


async def _fetch(world: World, server: Server) -> None:
    log, random = server.log, server.host.random
    if log is None:
        return
    partitions = [partition for topic in log.state.visible_topics() for partition in topic.partitions]
    wanted = [
        Wanted(
            p,
            random.randint(p.start_offset, max(p.start_offset, p.end.offset)),
            stable_offset(log.state, p),
            random.choice([1, 500, 5000]),
        )
        for p in random.sample(partitions, min(3, len(partitions)))
    ]
    names = [log.state.topic_of(want.partition.key).name for want in wanted]
    behind = [want for want in wanted if want.offset < want.end]
    results = await log.archive.fetch(wanted, random.choice([1, 5000]), committed=True)
    for name, want, batches in zip(names, wanted, results, strict=True):
        partition, offset = want.partition, want.offset
        if isinstance(batches, Corrupt):
            require(world.damaged, "a fetch found damage", batches)
        elif isinstance(batches, Unavailable):
            excused = log.state.servers or (batches.layer == "bucket" and world.bucket.failures)
            require(excused, "a single server's fetch was refused", batches)
        elif found := [record for batch in batches for record in records.records(batch)]:
            offsets = [record.offset for record in found]
            dense = offsets == list(range(offsets[0], offsets[-1] + 1))
            whole = (dense and offset in offsets) or not world.history.dense
            require(whole, "a fetch skipped records", name, offset, offsets)
            world.seen["fetch"] += 1
            world.history.sightings += [
                Sighting(world.now, r.value, name, None, partition.index, r.offset, r.timestamp)
                for r in found
            ]
    if log.state.servers:  # another holder may know of a removal that this server does not
        behind = [w for w in behind if names[wanted.index(w)] in topics.KEPT]
    kept = [
        w for w in behind if w.offset >= w.partition.start_offset and w.partition.key in log.state.partitions
    ]
    require(any(results) or not kept, "a fetch hid records", names, [want.offset for want in wanted])
