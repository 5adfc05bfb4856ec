"""The operations of the log. Kafka's calls and Plait's own are two thin fronts on these."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

from plait.errors import Conflict, Corrupt, Error, Invalid, NotFound, OutOfSequence, TooLarge, Unavailable
from plait.log import partition_reads, retention
from plait.log.append import UNORDERED, Append
from plait.log.commit import DISK_FULL, Committer
from plait.log.ordered_reads import OrderedReader
from plait.log.partition_reads import Timed, Wanted
from plait.log.recovery import Recovered, recover, reindex
from plait.log.rewrite import Rewriter
from plait.log.state import Partition, Shard, Topic
from plait.log.watchers import Watchers
from plait.ordering import changes
from plait.runtime.seams import Disk, Runtime
from plait.storage.journal import DiskFull
from plait.storage.limits import Limits
from plait.storage.store import Store
from plait.wire.messages import OutgoingBatch, Problem
from plait.wire.records import check_batch, expansion_limit
from plait.wire.topics import Retention, check_partition_count, check_retention, check_topic_name

MAX_EXPANDED_REQUEST_BYTES = 64 << 20
SLOW_COMMIT_SECONDS = 2.0

Outcome = Append | Error
_Changed = TypeVar("_Changed", Topic, Shard)
_FOR_EVER = Retention()


class Log:
    """`state` is as of the last cut, so anything read from it may be told to a client at once."""

    def __init__(self, runtime: Runtime, disk: Disk, recovered: Recovered, limits: Limits) -> None:
        self._runtime = runtime
        self._limits = limits
        self._store = Store(disk, recovered.segments, recovered.replayed.index, reindex, limits)
        self.state = recovered.replayed.ledger.state
        self.watchers = Watchers()
        self.ordered = OrderedReader(self.state, self._store, limits)
        self._committer = Committer(runtime, self._store, recovered, self.watchers, limits)
        self._rewriter = Rewriter(runtime, self.state, self._store, self._committer, limits)

    @classmethod
    async def open(cls, runtime: Runtime, disk: Disk, limits: Limits) -> "Log":
        try:
            recovered = await disk.run(lambda: recover(disk, runtime.random, limits))
        except DiskFull:
            raise Unavailable(f"there is no room for a new log in {disk}", "replicas") from None
        return cls(runtime, disk, recovered, limits)

    async def run(self) -> None:
        """Commit and keep house until `stop`. If it raises, nothing more may be served."""
        async with asyncio.TaskGroup() as tasks:
            chores = [tasks.create_task(chore()) for chore in (self._expire, self._rewrite, self._sync_mark)]
            await self._committer.run()
            for chore in chores:
                chore.cancel()

    def stop(self) -> None:
        self._committer.stop()

    # Appending

    def append(self, batches: Sequence[OutgoingBatch], reply: Callable[[list[Outcome]], None]) -> None:
        """Store batches, and `reply` with an outcome for each once it rests on ordered state alone.

        Replies are made in the order of the calls.
        """
        outcomes: list[Outcome] = []
        budget = MAX_EXPANDED_REQUEST_BYTES
        for batch in batches:
            try:
                partition = self.state.topic(batch.topic).partition(batch.partition)
                if budget <= 0:
                    raise TooLarge(f"the request expands past {MAX_EXPANDED_REQUEST_BYTES} bytes")
                worst = expansion_limit(batch.data)
                budget -= worst  # stays spent if the batch turns out to be a bomb
                header, data, expanded = check_batch(batch.data)
                budget += worst - expanded
                outcomes.append(
                    self._committer.intake.admit(partition, header, data, batch.expect_offset, batch.since)
                )
            except Error as refusal:
                outcomes.append(refusal.with_traceback(None))
        self._committer.when_ordered(lambda void: reply([_final(outcome, void) for outcome in outcomes]))

    # Reading one partition

    async def fetch(self, wanted: Sequence[Wanted], max_bytes: int) -> list[list[memoryview] | Corrupt]:
        with self._store.view() as view:
            return await partition_reads.fetch(view, wanted, max_bytes, self._limits.page_batches)

    async def first_at_time(self, partition: Partition, time_ms: int) -> Timed | None:
        with self._store.view() as view:
            return await partition_reads.first_at_time(view, partition, time_ms)

    async def end_of_epoch(self, partition: Partition, leader_epoch: int) -> int:
        """The first offset that was written under a later epoch, or else the partition's end."""
        end = partition.end_offset
        with self._store.view() as view:
            later = await partition_reads.first_entry(
                view, partition, lambda e: e.leader_epoch > leader_epoch
            )
        return later.offset if later else end

    # Changing the configuration

    async def create_topic(
        self, name: str, partitions: int, policy: Retention, topic_id: int | None = None
    ) -> Topic:
        check_topic_name(name)
        check_partition_count(partitions)
        check_retention(policy)
        topic_id = self._runtime.random.getrandbits(63) if topic_id is None else topic_id
        return await self._change(changes.CreateTopic(name, topic_id, partitions, policy), Topic)

    async def ensure_topic(self, name: str) -> Topic:
        """The topic, made with one partition if there is none of that name."""
        while name not in self.state.topics:
            with suppress(Conflict):
                await self.create_topic(name, 1, Retention())
        return self.state.topics[name]

    async def configure_topic(
        self, name: str, limits: dict[Literal["ms", "bytes"], int | None], as_of: int | None = None
    ) -> Topic:
        check_retention(Retention(limits.get("ms"), limits.get("bytes")))
        return await self._change(changes.ConfigureTopic(self.state.topic(name).id, limits, as_of), Topic)

    async def delete_topic(self, topic_id: int) -> None:
        await self._change(changes.DeleteTopic(topic_id), Topic)

    async def trim(self, name: str, before: int) -> None:
        if before > self.state.head.tail:
            raise Invalid(f"cannot trim before position {before}: the tail is only {self.state.head.tail}")
        trim = await retention.trim_before(self._store, self.state.topic(name), before)
        if trim.starts:
            await self._change(trim, Topic)

    async def add_shard(self, token: int) -> Shard:
        return await self._change(changes.AddShard(token), Shard)

    async def finalize_shard(self, shard: int) -> Shard:
        return await self._change(changes.FinalizeShard(shard), Shard)

    async def _change(self, change: changes.Change, kind: type[_Changed]) -> _Changed:
        result = await self._committer.propose(change)
        if isinstance(result, Error):
            raise result
        assert isinstance(result, kind)
        return result

    # Health

    def unordered_records(self) -> int:
        return self._committer.intake.unordered_records()

    async def space(self) -> tuple[int, int]:
        """The bytes that the log's files take, and that the disk has free."""
        store = self._store
        return await store.disk.run(lambda: (store.stored_bytes(), store.disk.space()[0]))

    def obstacle(self) -> Problem | None:
        """Why appends cannot succeed now."""
        committer = self._committer
        if committer.busy_since is not None:
            waited = asyncio.get_running_loop().time() - committer.busy_since
            if waited >= SLOW_COMMIT_SECONDS:
                return Problem(
                    "replicas", f"the server's disk is slow: a write has taken {waited:.0f} s so far"
                )
        return None if committer.has_room() else Problem("replicas", DISK_FULL)

    def damage(self) -> list[Problem]:
        return [Problem("replicas", damage) for damage in self._store.damage.values()]

    # Chores

    async def _expire(self) -> None:
        expiry = retention.Expiry(self._store)
        while True:
            await asyncio.sleep(self._limits.upkeep_seconds)
            expiry.forget_deleted(self.state)
            proposed = []
            for topic in [topic for topic in self.state.topics.values() if topic.retention != _FOR_EVER]:
                with suppress(Corrupt):  # the store has reported it
                    if (trim := await expiry.expired(topic, self._runtime.now_ms())).starts:
                        proposed.append(self._committer.propose(trim))
            await asyncio.gather(*proposed)

    async def _rewrite(self) -> None:
        while True:
            if not await self._rewriter.step():
                await asyncio.sleep(self._limits.upkeep_seconds)

    async def _sync_mark(self) -> None:
        synced = -1
        while True:
            await asyncio.sleep(self._limits.upkeep_seconds)
            if synced != self.state.head.cut:
                synced = self.state.head.cut
                self._committer.sync_mark()


def _final(outcome: Outcome, void: Error | None) -> Outcome:
    if isinstance(outcome, Append):
        if outcome.position != UNORDERED:
            return outcome
        return void or NotFound("the topic has been deleted")
    # A verdict on offsets or sequences may have rested on batches that are now void.
    return void if void and isinstance(outcome, (Conflict, OutOfSequence)) else outcome
