"""The operations of the log. Kafka's calls and Plait's own are two thin fronts on these."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

from msgspec import UNSET, UnsetType

from plait.errors import Conflict, Denied, Error, Invalid, TooLarge
from plait.log import backups, retention, views
from plait.log.archive import Archive
from plait.log.catalog import MAX_PARTITIONS
from plait.log.intake import Offer
from plait.log.local import Local
from plait.log.order import Done, Order
from plait.log.ordered_reads import OrderedReader
from plait.log.queries import Bounds, Inspect, Inspection, Query
from plait.log.state import Partition, Server, Shard, Topic, Transaction
from plait.log.upkeep import Upkeep
from plait.ordering import changes
from plait.wire.messages import OutgoingBatch, Problem, Reply, TransactionId
from plait.wire.records import check_batch, expansion_limit
from plait.wire.topics import (
    MAX_BATCH_SETTING,
    Compaction,
    Pin,
    Retention,
    check_partition_count,
    check_retention,
    check_topic_name,
)
from plait.wire.users import UserEdit

MAX_EXPANDED_REQUEST_BYTES = 64 << 20

CheckTopic = Callable[[str], None]  # may refuse one by its name
_Changed = TypeVar("_Changed", Topic, Shard, Server, Transaction, bool)


class Log:
    """`state` is as of a cut, so all of it is true; after `order.fresh()` it is also up to date."""

    def __init__(self, local: Local, order: Order) -> None:
        self._local = local
        self.order = order
        self.stopping = False
        self.state = local.ledger.state
        self.watchers = local.watchers
        self.stills = local.stills
        self.now_ms = local.runtime.now_ms
        self.archive = Archive(self.state, local.holdings, order, local.limits)
        self.ordered = OrderedReader(self.state, self.archive, local.limits)

    async def run(self) -> None:
        """Order records and keep house until `order.stop`. If it raises, nothing more may be served."""
        async with asyncio.TaskGroup() as tasks:
            chores = list(map(tasks.create_task, Upkeep(self._local, self.archive, self.order).chores()))
            chores.append(
                tasks.create_task(backups.release_lapsed(self.state, self.order.propose, self._local.limits))
            )
            await self.order.run()
            for chore in chores:
                chore.cancel()

    async def answer(self, query: Query[Reply]) -> Reply:
        """Another server's query."""
        await self.order.reach(query.cut)
        return await self._local.holdings.answer(query)

    async def inspect(self, server: int) -> Inspection:
        if server != self.state.me:
            return await self.order.ask(server, Inspect(0))
        return await self._local.holdings.answer(Inspect(0))

    def append(self, batches: Sequence[OutgoingBatch], done: Done, check: CheckTopic | None = None) -> None:
        """Store batches, and call `done` with an outcome for each."""
        self.order.submit(self.offers(batches, check), done)

    def offers(self, batches: Sequence[OutgoingBatch], check: CheckTopic | None) -> list[Offer | Error]:
        offers: list[Offer | Error] = []
        budget = MAX_EXPANDED_REQUEST_BYTES
        for batch in batches:
            try:
                if isinstance(batch.topic, str) and views.is_view(batch.topic):
                    raise Denied(f"{batch.topic!r:.300} is a view, and can only be read")
                if check and isinstance(batch.topic, str):
                    check(batch.topic)  # first, so that it does not learn whether the topic exists
                topic = self.state.topic(batch.topic)
                if check:
                    check(topic.name)
                partition = topic.partition(batch.partition)
                if topic.settings and isinstance(batch.topic, str):  # Kafka's producers name their topics
                    _check_size(topic, len(batch.data))
                if budget <= 0:
                    raise TooLarge(f"the request expands past {MAX_EXPANDED_REQUEST_BYTES} bytes")
                worst = expansion_limit(batch.data)
                budget -= worst  # stays spent if the batch turns out to be a bomb
                header, data, expanded = check_batch(batch.data, keyed=topic.retention.compaction is not None)
                budget += worst - expanded
                offers.append(Offer(partition, header, data, batch.since, batch.expect_offset))
            except Error as refusal:
                offers.append(refusal.with_traceback(None))
        return offers

    async def create_topic(
        self,
        name: str,
        partitions: int,
        policy: Retention,
        topic_id: int | None = None,
        pin: Pin | None = None,
        settings: dict[str, str] | None = None,
    ) -> Topic:
        check_topic_name(name)
        check_partition_count(partitions)
        check_retention(policy)
        topic_id = self._new_id() if topic_id is None else topic_id
        return await self._change(
            changes.CreateTopic(name, topic_id, partitions, policy, pin or Pin(), settings or {}), Topic
        )

    async def ensure_topic(self, name: str) -> Topic:
        """The topic, made with one partition if there is none of that name. The caller checks the name."""
        while name not in self.state.topics:
            with suppress(Conflict):
                await self._change(changes.CreateTopic(name, self._new_id(), 1, Retention()), Topic)
        return self.state.topics[name]

    async def configure_topic(
        self,
        topic: Topic,
        limits: dict[Literal["ms", "bytes"], int | None],
        as_of: int | None = None,
        pin: Pin | None = None,
        *,
        compaction: Compaction | UnsetType | None = UNSET,
        settings: dict[str, str] | None = None,
    ) -> Topic:
        check_retention(Retention(limits.get("ms"), limits.get("bytes"), compaction or None))
        change = changes.ConfigureTopic(topic.id, limits, as_of, pin, compaction, settings)
        return await self._change(change, Topic)

    def check_room(self, partitions: int) -> None:
        """Says beforehand what the cut would say of this many new partitions."""
        if partitions and len(self.state.partitions) + partitions > MAX_PARTITIONS:
            raise TooLarge(f"the log may have at most {MAX_PARTITIONS} partitions in all")

    def check_growth(self, topic: Topic, partitions: int) -> None:
        if partitions < (count := len(topic.partitions)):
            raise Invalid(f"topic {topic.name!r} has {count} partition(s), and cannot shrink to {partitions}")
        check_partition_count(partitions)
        self.check_room(partitions - count)

    async def grow_topic(self, topic: Topic, partitions: int) -> Topic:
        """Give it this many partitions in all, unless it has as many already."""
        check_partition_count(partitions)
        return await self._change(changes.GrowTopic(topic.id, partitions), Topic)

    async def delete_topic(self, topic_id: int) -> None:
        await self._change(changes.DeleteTopic(topic_id), Topic)

    async def trim(self, name: str, before: int) -> None:
        if before > self.state.head.tail:
            raise Invalid(f"cannot trim before position {before}: the tail is only {self.state.head.tail}")
        trim = await retention.trim_before(self.archive, self.state.topic(name), before)
        if trim.starts:
            await self._change(trim, Topic)

    async def hold(self, topic: Topic, name: str, position: int | None) -> None:
        if topic.holds.get(name) != position:
            await self._change(changes.HoldTopic(topic.id, name, position), Topic)

    async def trim_to_offsets(self, topic: Topic, offsets: dict[int, int]) -> None:
        """Remove the records below an offset in each of these partitions. None may lie past its end."""
        starts = [
            await self.archive.new_start(topic.partition(index), Bounds(offset=offset))
            for index, offset in offsets.items()
        ]
        if any(starts):
            await self._change(changes.TrimTopic(topic.id, list(filter(None, starts))), Topic)

    async def begin(
        self, producer: int, epoch: int, timeout_ms: int, judge: Topic | None, owner: str = ""
    ) -> TransactionId:
        change = changes.BeginTransaction(producer, epoch, timeout_ms, judge.number if judge else None, owner)
        return (await self._change(change, Transaction)).id

    async def add_partitions(self, change: changes.AddPartitions) -> TransactionId:
        return (await self._change(change, Transaction)).id

    async def end(self, transaction: TransactionId, *, commit: bool) -> bool:
        """Returns whether it is committed. If it has a judge, only that may call this."""
        return await self._change(changes.EndTransaction(transaction, commit), bool)

    async def edit_user(self, edit: UserEdit) -> None:
        await self._change(changes.EditUser(edit), bool)

    async def add_shard(self, token: int) -> Shard:
        return await self._change(changes.AddShard(token, self.order.replicas_for_new_shard()), Shard)

    async def finalize_shard(self, shard: int) -> Shard:
        return await self._change(changes.FinalizeShard(shard), Shard)

    async def set_role(self, server: int, role: changes.Role) -> None:
        if not self.state.servers:
            raise Invalid("this is a single server, not a member of a cluster")
        await self._change(changes.SetRole(server, role), Server)

    def obstacle(self) -> Problem | None:
        """Why appends should not be sent here now."""
        if self.stopping:
            return Problem("replicas", "the server is stopping")
        return next(iter(self.order.overview().obstacles), None)

    def _new_id(self) -> int:
        return self._local.runtime.random.getrandbits(63)

    async def _change(self, change: changes.Change, kind: type[_Changed]) -> _Changed:
        result = await self.order.propose(change)
        if isinstance(result, Error):
            raise result
        assert isinstance(result, kind)
        return result


def _check_size(topic: Topic, size: int) -> None:
    if size > int(limit := topic.settings.get(MAX_BATCH_SETTING, size)):
        raise TooLarge(f"the batch has {size} bytes; the topic's {MAX_BATCH_SETTING} is {limit}")


def end_of_epoch(partition: Partition, leader_epoch: int) -> int:
    """The first offset that was written under a later epoch, or else the partition's end."""
    if leader_epoch >= partition.epoch:
        return partition.end.offset
    return max([partition.start_offset, *(s.offset for s in partition.stints if s.epoch <= leader_epoch)])
