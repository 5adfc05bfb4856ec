"""Copies are compacted at different times. Whichever a reader meets, it must come to the same table."""

import asyncio
from datetime import timedelta
from unittest.mock import patch

import pytest

from plait import Compaction
from plait.client.records import next_batch
from plait.errors import Conflict, Unavailable
from plait.log.copies import Copies
from plait.log.sweeper import Sweeper
from plait.ordering.changes import Sweep, Swept, Unswept
from plait.wire.messages import Cursor
from tests.simulation.stage import play
from tests.simulation.waiting import PROGRESS_SECONDS, eventually, insist

TOPIC = "table"
LIMITS = {"compact_after_seconds": 0.5, "abort_seconds": 0.5, "copy_after_seconds": 3600}
AMPLE_SECONDS = 8  # for all the sweeps that can be made


async def run_on(server, work):
    task = server.host.spawn(work)
    await eventually(task.done, "a server's task does not end")
    return task.result()


class Table:
    """A compacted topic, and what it should hold."""

    def __init__(self, world, cluster, client):
        self.world, self.cluster, self.log = world, cluster, client.log
        client._random.seed(world.seed)  # or it would draw the ids of the stage's own topics again
        self.model = {}
        self._values = 0

    async def create(self, partitions=1, tombstone_ms=0):
        await self.log.create_topic(TOPIC, partitions, compact=Compaction(tombstone_ms, dirty_ratio=0))
        return self

    @property
    def shard(self):
        return self.cluster.state.shards[self.cluster.state.topics[TOPIC].partitions[0].shard]

    @property
    def holders(self):
        return [self.cluster.server(number) for number in self.shard.replicas]

    async def put(self, *keys):
        self._values += 1
        await self.log.append_many(TOPIC, [b"%d" % self._values] * len(keys), keys)
        self.model.update(dict.fromkeys(keys, b"%d" % self._values))

    async def delete(self, key):
        await self.log.append(TOPIC, None, key=key)
        self.model.pop(key, None)

    async def abort(self, *keys):
        with pytest.raises((Conflict, Unavailable), match="next offset"):  # the latter after a retry
            async with self.log.transaction() as tx:
                tx.append_many(TOPIC, [b"aborted"] * len(keys), keys)
                tx.append("refusing", b"", expect_offset=1 << 40)

    async def move(self):
        old = self.shard.id
        await insist(lambda: self.log.finalize_shard(old))
        await eventually(lambda: self.shard.id != old, "the partition does not move")

    async def records_at(self, server):
        """As a reader there gets them: from that server's own files, wherever it has some."""

        async def read(log):
            await log.order.fresh()
            head, found, marks = log.state.head, [], list(log.state.topics[TOPIC].watermarks)
            cursor = Cursor(log.state.cluster_id, 0, head.tail, head.cut)
            while cursor.position < cursor.end:
                page = await log.ordered.page([TOPIC], cursor)
                cursor = page.next
                while page.spans:
                    batch, page = next_batch(page)
                    found += zip(batch.keys, batch.values, strict=True)
            await log.order.fresh()
            # A read that outlasts a tombstone, which here takes no time, is promised nothing.
            return found if marks == log.state.topics[TOPIC].watermarks else await read(log)

        async def attempt():
            await eventually(lambda: self.cluster.is_up(server), "a server stays out")
            return await run_on(server, read(server.log))

        return await insist(attempt)

    async def until_compact(self):
        """Every server comes to have the model and no more, and then the cluster is idle."""
        deadline = self.world.now + PROGRESS_SECONDS
        for server in self.world.servers:
            while sorted(await self.records_at(server), key=lambda r: r[0]) != sorted(self.model.items()):
                assert self.world.now < deadline, await self.records_at(server)
                await asyncio.sleep(0.5)
        await eventually(lambda: not self.cluster.state.aborted, "aborts are never forgotten")
        await self.check()

    async def check(self):
        for server in self.world.servers:
            records = await self.records_at(server)
            assert b"aborted" not in [value for _, value in records]
            assert {key: value for key, value in dict(records).items() if value} == self.model


@pytest.fixture
def idlers():
    """The servers in this list do not sweep."""
    servers, sweep = [], Sweeper.sweep

    async def unless_idle(sweeper, meanwhile):
        if not any(server.log and server.log.state is sweeper._state for server in servers):
            await sweep(sweeper, meanwhile)

    with patch.object(Sweeper, "sweep", unless_idle):
        yield servers


def test_a_tombstone_and_an_abort_wait_for_a_server_that_is_down(idlers):
    async def script(world, cluster, client):
        table = await Table(world, cluster, client).create()
        absent, present = table.holders
        idlers.append(absent)
        await table.put(b"deleted", b"kept")
        await table.abort(b"kept")
        absent.down_until = world.now + 2 * AMPLE_SECONDS
        absent.crash()
        await table.delete(b"deleted")
        await asyncio.sleep(AMPLE_SECONDS)
        assert await table.records_at(present) == [(b"kept", b"1"), (b"deleted", None)]
        assert cluster.state.aborted
        assert (b"deleted", b"1") in await table.records_at(absent)
        await table.check()
        idlers.clear()
        await table.until_compact()
        await asyncio.sleep(AMPLE_SECONDS)
        cut = cluster.state.head.cut
        await asyncio.sleep(AMPLE_SECONDS)
        assert cluster.state.head.cut == cut

    play(script, **LIMITS)


def test_a_removed_server_holds_nothing_up():
    async def script(world, cluster, client):
        table = await Table(world, cluster, client).create()
        await table.put(b"deleted", b"kept")
        number = table.shard.replicas[0]
        world.retire(cluster.server(number))
        await table.delete(b"deleted")
        await table.abort(b"kept")
        await asyncio.sleep(AMPLE_SECONDS)
        await insist(lambda: client.log.remove_server(number), Conflict)
        await table.until_compact()

    play(script, **LIMITS)


def test_a_long_transaction_can_still_learn_that_it_committed():
    async def script(world, cluster, client):
        table, server = await Table(world, cluster, client).create(), cluster.sequencer
        transaction = await run_on(server, server.log.begin(7, 0, 600_000, None))
        await table.abort(b"key")
        await asyncio.sleep(AMPLE_SECONDS)
        for _ in range(2):
            assert await run_on(server, server.log.end(transaction, commit=True))
        await table.until_compact()

    play(script, **LIMITS)


async def with_an_unswept_holder(world, cluster, client, idlers):
    table = await Table(world, cluster, client).create()
    swept, unswept = table.holders
    idlers.append(unswept)
    await table.put(b"deleted", b"kept")
    await table.abort(b"kept")
    await table.delete(b"deleted")
    await asyncio.sleep(AMPLE_SECONDS)
    assert (len(await table.records_at(swept)), len(cluster.state.topics[TOPIC].sweeps)) == (2, 2)
    return table, swept


def test_a_shard_that_is_copied_from_an_unswept_holder_brings_no_key_back(idlers):
    async def script(world, cluster, client):
        table, swept = await with_an_unswept_holder(world, cluster, client, idlers)
        shard, number = table.shard.id, swept.log.state.me
        world.retire(swept)
        await insist(lambda: client.log.remove_server(number), Conflict)
        await eventually(lambda: cluster.state.shards[shard].copies, "the shard is not copied")
        idlers.clear()
        await table.until_compact()

    play(script, **LIMITS)


def test_nothing_is_declared_while_a_copy_is_under_way(idlers):
    sealing, write = [], Copies._write

    async def held_up(*call, **options):
        position = await write(*call, **options)
        sealing.append(position)
        await asyncio.sleep(AMPLE_SECONDS)
        return position

    async def script(world, cluster, client):
        table, swept = await with_an_unswept_holder(world, cluster, client, idlers)
        shard, number = table.shard.id, swept.log.state.me
        world.retire(swept)
        await insist(lambda: client.log.remove_server(number), Conflict)
        await eventually(lambda: sealing, "the shard is not copied")
        idlers.clear()
        await eventually(lambda: cluster.state.shards[shard].copies, "the copy does not end")
        await table.until_compact()

    with patch.object(Copies, "_write", held_up):
        play(script, **LIMITS)


def test_a_file_that_is_mended_from_an_unswept_holder_brings_no_key_back(idlers):
    async def script(world, cluster, client):
        table, swept = await with_an_unswept_holder(world, cluster, client, idlers)
        swept.damaged = True
        for name, inode in swept.drive.files.items():
            if name.endswith(".run"):
                inode.cache[:] = inode.cache.replace(b"kept", b"kepT")
        await eventually(lambda: world.seen["mend"], "the file is not mended")
        idlers.clear()
        await table.until_compact()

    play(script, **LIMITS)


def test_a_declaration_that_arrives_after_its_withdrawal_is_void():
    async def script(world, cluster, client):
        await Table(world, cluster, client).create()
        server = cluster.sequencer
        state, order = server.log.state, server.log.order
        topic = state.topics[TOPIC]
        late = Swept(state.me, state.head.cut, {topic.number: Sweep(10)}, 0)
        for change in (Unswept(state.me), late):
            await run_on(server, order.propose(change))
        assert topic.sweeps == {}

    play(script, **LIMITS)


def test_a_tombstones_time_counts_from_when_the_last_copy_was_swept(idlers):
    async def script(world, cluster, client):
        table = await Table(world, cluster, client).create(tombstone_ms=1000 * AMPLE_SECONDS)
        idlers.append(late := table.holders[0])
        await table.put(b"deleted")
        await table.delete(b"deleted")
        await asyncio.sleep(2 * AMPLE_SECONDS)
        idlers.clear()
        await asyncio.sleep(AMPLE_SECONDS - 1)
        assert await table.records_at(late) == [(b"deleted", None)]
        await table.until_compact()

    play(script, **LIMITS)


def test_retention_does_not_run_on_over_a_gap_of_younger_records():
    async def script(world, cluster, client):
        table = await Table(world, cluster, client).create()
        await table.put(b"once")
        await asyncio.sleep(2 * AMPLE_SECONDS)
        for _ in range(9):
            await table.put(b"often")
        await asyncio.sleep(AMPLE_SECONDS)
        await client.log.configure_topic(TOPIC, retention=timedelta(seconds=2 * AMPLE_SECONDS))
        for start in (1, 10):
            before = cluster.state.last_removal_cut
            await eventually(lambda cut=before: cluster.state.last_removal_cut > cut, "nothing expires")
            assert cluster.state.topics[TOPIC].partitions[0].start_offset == start

    play(script, **LIMITS)


@pytest.mark.parametrize("seed", range(4))
def test_the_table_stays_the_same_through_moves_crashes_and_copies(seed):
    async def script(world, cluster, client):
        random, table = world.random("table"), await Table(world, cluster, client).create(partitions=3)
        keys = [b"%d" % number for number in range(12)]
        for _ in range(4):
            for _ in range(10):
                await table.put(*random.choices(keys, k=random.choice([1, 8])))
                await table.delete(random.choice(keys))
                await asyncio.sleep(random.choice([0, 0, 0.3]))
            await table.abort(*keys)
            if random.random() < 0.4:
                await table.move()
            else:
                await asyncio.sleep(random.random())
                victim = random.choice(world.servers)
                victim.down_until = world.now + random.choice([0, 3])
                victim.crash(power=random.random() < 0.5)
                await table.delete(random.choice(keys))
            await table.check()
        await table.until_compact()

    play(script, servers=4, seed=seed, **LIMITS | {"copy_after_seconds": 0.5, "compaction_keys": 5})
