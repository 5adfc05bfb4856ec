"""Backups and prunes in the simulation, among writers, removals and crashes. Each backup is then restored.

For many seeds: python -m tests.backup.campaign FIRST COUNT
"""

import asyncio
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import count
from unittest.mock import patch

from plait import Compaction, Conflict, LockLost, NotFound, Unavailable
from plait.backup import contents, pruning, restoring, taking
from plait.backup.folder import Folder, maker_of
from plait.client.aio import AsyncLog
from plait.client.session import Options
from plait.log.local import Local
from plait.storage.segments import cold_numbers
from tests.backup.memory import MemoryBucket
from tests.simulation import knobs
from tests.simulation.cluster import Cluster
from tests.simulation.disk import SimulatedDisk
from tests.simulation.waiting import eventually
from tests.simulation.world import World

TIMEOUT_SECONDS = 120  # so that every write's outcome is known
BACKUPS = 3
MAX_ROUNDS = 60  # of each kind of work
KEYS = [b"%d" % number for number in range(12)]


@dataclass
class Write:
    topic: str
    key: bytes | None
    value: bytes | None
    position: int
    place: tuple[int, int] | None  # its partition and offset, which a transaction does not tell
    receipt: bytes | None = None  # what its transaction wrote to the topic `kept`
    acknowledged: float = 0


class Campaign:
    def __init__(self, seed):
        self.world = world = World(seed)
        self.random = random = world.random("campaign")
        self.clustered = seed % 2 == 1
        limits = knobs.small_cluster_limits(random) if self.clustered else knobs.small_limits(random)
        self.limits = replace(
            knobs.keeping_producers(limits),
            compact_after_seconds=0.2,
            abort_seconds=1,
            segment_batches=100,
            prune_cuts=15,
            page_bytes=random.choice([3000, 1 << 20]),
            page_batches=random.choice([30, 4096]),
            dead_data_seconds=0.2,
            segment_bytes=60_000 if self.clustered else 10_000,
        )
        world.cold_after_ms = 0 if seed % 4 >= 2 else None
        self.tombstone_ms = random.choice([0, 0, 10**9])
        self.bucket = MemoryBucket(lambda: random.expovariate(random.choice([100, 100, 8])))
        self.writes, self.fences, self.hits = [], [], []
        self.starts = {}  # by the id of a backup's hold: where each partition began at its cut
        self.taken = []  # when each backup began, and its manifest
        self.numbers = count()
        self.stopping = False

    def run(self):
        apply = Local.apply

        def watched(local, cut):
            results, state = apply(local, cut), local.ledger.state
            for key, held in state.backup_holds.items():
                if held.cut == cut.number:
                    self.starts[key] = {
                        (t.name, p.index): p.start_offset for t in state.topics.values() for p in t.partitions
                    }
            return results

        with ExitStack() as stack:
            stack.callback(self.world.scheduler.close)
            stack.enter_context(patch.object(Local, "apply", watched))
            stack.enter_context(patch("plait.backup.taking.PIECE_BYTES", self.random.choice([2000, 10_000])))
            stack.enter_context(patch("plait.server.backups.STATE_PAGE_BYTES", 1500))
            stack.enter_context(patch("plait.available.exchange.PAGE_BYTES", 1000))
            stack.enter_context(patch("plait.machines.host.SNAPSHOT_AFTER_BYTES", 500))
            for module in ("settings", "peers", "member"):
                stack.enter_context(patch(f"plait.cluster.{module}.HEARTBEAT_SECONDS", 0.3))
            try:
                self.world.run(self._main())
            finally:
                assert not self.world.scheduler.unhandled(), self.world.scheduler.unhandled()[0]
        return +self.world.seen

    async def _main(self):
        world = self.world
        if self.clustered:
            await Cluster(world, self.limits, replicas=2).start(3)
        else:
            world.add_server(self.limits)
        await self._as_client(self._create)
        works = [self._append, self._transact, self._use_objects, self._remove, self._prune]
        tasks = [asyncio.create_task(self._as_client(self._repeating(work))) for work in works]
        tasks.append(asyncio.create_task(self._repeating(self._crash)(None)))
        await asyncio.gather(*(self._as_client(self._back_up) for _ in range(self.random.choice([1, 1, 2]))))
        self.stopping = True
        await asyncio.gather(*tasks)
        folder = Folder(self.bucket)
        for name in await folder.names():  # no prune has harmed one that it left
            await contents.verify(folder, await folder.manifest(name))
        for backup in self.random.sample(self.taken, BACKUPS):
            await self._restore(*backup)

    async def _as_client(self, script):
        world = self.world
        host = world.add_host(f"client-{len(world.hosts)}")

        async def run():
            log = AsyncLog(Options(host, [server.address for server in world.servers], TIMEOUT_SECONDS))
            await script(log)
            await log.close()

        task = host.spawn(run())
        await eventually(task.done, "a client made no progress", 20 * TIMEOUT_SECONDS)
        task.result()

    def _repeating(self, work):
        async def repeat(log):
            for _ in range(MAX_ROUNDS):
                if self.stopping:
                    return
                await work(log)
                await asyncio.sleep(self.random.expovariate(4))

        return repeat

    # Before

    async def _create(self, log):
        await log.create_topic("kept", 3)
        await log.create_topic("trimmed", 2)
        await log.create_topic("aged", 2, retention=timedelta(seconds=1))
        await log.create_topic("table", 2, compact=Compaction(self.tombstone_ms, dirty_ratio=0))

    def _record(self, topic):
        value = b"%d" % next(self.numbers) + b"." * self.random.choice([0, 100])
        return (
            topic,
            self.random.choice(KEYS),
            None if topic == "table" and self.random.random() < 0.3 else value,
        )

    def _note(self, record, at, receipt=None):
        place = None if receipt else (at.partition, at.offset)
        self.writes.append(Write(*record, int(at), place, receipt, self.world.now))

    async def _append(self, log):
        for name in ("kept", "trimmed", "aged", "table"):
            topic, key, value = record = self._record(name)
            self._note(record, await log.append(topic, value, key=key))

    async def _transact(self, log):
        """With or without a judge, and some abort once their records are stored."""
        records = [self._record("kept"), self._record("table"), self._record("table")]
        refused = self.random.random() < 0.3
        with suppress(Conflict, Unavailable, LockLost):
            async with log.lock("judge").hold() as held:
                self.fences.append(held.fence)
                async with log.transaction(fence=self.random.choice([None, held])) as tx:
                    for topic, key, value in records:
                        tx.append(topic, value, key=key)
                    if refused:
                        tx.append("trimmed", b"refused", partition=0, expect_offset=1 << 40)
                for record, position in zip(records, tx.positions, strict=True):
                    self._note(record, position, records[0][2])

    async def _use_objects(self, log):
        async def pay(tx):
            accounts = tx.map("accounts")
            await accounts.put("paid", (await accounts.get("paid") or 0) + 1)
            tx.append("payments", b"")

        with suppress(Unavailable):
            await log.atomically(pay)
        if not self.clustered:  # where a write that only a crashed server has is left out
            await log.available.set("hits").add(len(self.hits))
            self.hits.append(self.world.now)

    async def _remove(self, log):
        match self.random.randrange(6):
            case 0:
                await log.append(name := f"passing-{next(self.numbers)}", b"")
                await log.delete_topic(name)
            case 1:
                open_shards = [shard.id for shard in await log.shards() if shard.state == "open"]
                for shard in open_shards[:1]:
                    await log.finalize_shard(shard)
            case _:
                await log.trim("trimmed", before=await log.tail())

    async def _crash(self, _):
        await asyncio.sleep(self.random.expovariate(1 / 8))
        if not self.stopping:
            self.random.choice(self.world.servers).crash(power=self.random.random() < 0.5)

    async def _back_up(self, log):
        for _ in range(BACKUPS):
            await asyncio.sleep(self.random.uniform(0.5, 3))
            began, full = self.world.now, self.random.random() < 0.1
            manifest = await taking.take(log._live(), self.bucket, full=full)
            self.taken.append((began, manifest))
            cold = any(cold_numbers(server.drive.files) for server in self.world.servers)
            self.world.seen["with cold data"] += cold
            for lane in ("records", "tables"):
                pieces = getattr(manifest, lane).pieces
                self.world.seen[f"{lane} reused"] += any(maker_of(p.key) != manifest.name for p in pieces)
            self.world.seen["open transaction"] += manifest.records.settled < manifest.tail

    async def _prune(self, _):
        await asyncio.sleep(1)
        with suppress(NotFound):
            pruned = await pruning.prune(Folder(self.bucket), 1, 0)
            self.world.seen["pruned"] += len(pruned.backups)

    # After

    async def _restore(self, began, manifest):
        world = self.world
        for server in list(world.servers):
            world.retire(server)
        world.bucket.data.clear()
        server = world.add_server(self.limits)
        server.down_until = world.now + 5
        archive = MemoryBucket()
        archive.objects = self.bucket.ever
        await restoring.restore(
            server.host, Folder(archive), manifest, SimulatedDisk(server.drive), self.limits
        )
        server.verify()
        if self.random.random() < 0.3:
            await asyncio.sleep(1)
            world.etcd.data.clear()
            cluster = Cluster(world, self.limits, replicas=2)
            cluster.enlist(server)
            await cluster.until_whole()
            await cluster.start(1)
            await eventually(cluster.is_at_full_strength, "the restored shards are not copied")
            world.seen["restored as a cluster"] += 1
        await self._as_client(lambda log: self._check(log, began, manifest))

    async def _check(self, log, began, manifest):
        async def read(topic):
            with suppress(NotFound):
                return [record async for record in log.read(topic)]
            return []

        receipts, starts = {record.value for record in await read("kept")}, self.starts[manifest.hold]
        for write in self.writes:
            assert write.acknowledged >= began or (write.position < manifest.tail), write
            assert write.acknowledged >= began or write.receipt in (None, *receipts), write
            assert write.position < manifest.tail or write.receipt not in receipts, write
        expected = sorted(
            (w for w in self.writes if w.position < manifest.tail and w.receipt in (None, *receipts)),
            key=lambda write: write.position,
        )
        for topic in ("kept", "trimmed"):
            found = await read(topic)
            kept = [w for w in expected if w.topic == topic]
            kept = [w for w in kept if not w.place or w.place[1] >= starts[topic, w.place[0]]]
            assert [(r.position, r.value) for r in found] == [(w.position, w.value) for w in kept], topic
            assert all(w.place in (None, (r.partition, r.offset)) for r, w in zip(found, kept, strict=True))
        table = {write.key: write.value for write in expected if write.topic == "table"}
        for _ in range(2):  # the restored server compacts it anew
            found = {record.key: record.value for record in await read("table")}
            assert {k: v for k, v in found.items() if v} == {k: v for k, v in table.items() if v}
            await asyncio.sleep(2)
        assert (await log.map("accounts").get("paid") or 0) == len(await read("payments"))
        assert set(range(sum(at < began for at in self.hits))) <= set(
            await log.available.set("hits").members()
        )
        async with log.lock("judge").hold(timeout=1) as held:
            assert held.fence > max(self.fences, default=0)
            self.fences.append(held.fence)
        for partition in (await log.describe_topic("kept")).partitions:
            at = await log.append("kept", b"after", partition=partition.index)
            assert at >= manifest.tail and at.offset == partition.end_offset


if __name__ == "__main__":
    first, seeds, seen = int(sys.argv[1]), int(sys.argv[2]), Counter()
    for seed in range(first, first + seeds):
        print("seed", seed, end="\r", flush=True)
        seen += Campaign(seed).run()
    print(dict(seen))
