"""What clients are told of topics, shards and servers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Literal, TypeVar

from plait.errors import Layer, Unavailable
from plait.log import membership
from plait.log.archive import End
from plait.log.log import Log
from plait.log.queries import Inspection
from plait.log.state import NO_SERVER, Partition, Server, Shard, Topic
from plait.log.transactions import partitions_of
from plait.wire import messages as m
from plait.wire.topics import Retention

# How long a status waits for etcd, and for each other server.
STATUS_WAIT_SECONDS = 1.5
LONG_TRANSACTION_MS = 10_000
MAX_LONG_TRANSACTIONS = 10

T = TypeVar("T")


class Reports:
    """`address` gives this server's own."""

    def __init__(self, log: Log, address: Callable[[], str]) -> None:
        self._log = log
        self._state = log.state
        self._address = address

    def route(self, topic: Topic) -> m.TopicInfo:
        """Without asking other servers where its partitions end."""
        return self._topic(topic, [End.of(p, p.end.offset, p.end.bytes) for p in topic.partitions])

    async def topics(self, topics: Sequence[Topic]) -> list[m.TopicInfo]:
        ends = iter(await self._log.archive.ends([p for topic in topics for p in topic.partitions]))
        return [self._topic(topic, [next(ends) for _ in topic.partitions]) for topic in topics]

    def shard(self, shard: Shard) -> m.ShardInfo:
        primary, *backups = map(self._address_of, shard.replicas)
        copies = [self._address_of(server) for server in self._state.holders(shard) if server in shard.copies]
        state: Literal["open", "finalized"] = "open" if shard.final_cut is None else "finalized"
        return m.ShardInfo(shard.id, state, primary, backups, copies, shard.partitions, shard.length)

    async def status(self) -> m.Status:
        log, state = self._log, self._state
        stale = await briefly(log.order.fresh)
        heard = list(log.order.overview().cuts)
        found = await asyncio.gather(*(briefly(partial(log.inspect, server)) for server in heard))
        disks = {
            server: disk for server, disk in zip(heard, found, strict=True) if isinstance(disk, Inspection)
        }
        overview = log.order.overview()
        obstacles = overview.obstacles
        if isinstance(stale, Unavailable) and not obstacles:
            obstacles = [
                m.Problem(stale.layer, f"{self._address()} cannot confirm that it is up to date: {stale}")
            ]
        damage = [
            m.Problem(layer, f"{self._address_of(server)}: {text}" if state.servers else text)
            for server, disk in disks.items()
            for layer, text in _troubles(disk)
        ]
        servers = []
        for server in state.members() or [Server(0, state.owner, address=self._address(), up=True)]:
            disk, cut = disks.get(server.id), overview.cuts.get(server.id)
            to_copy = len(membership.short_without(state, server)) if server.role == "draining" else 0
            servers.append(
                m.ServerInfo(
                    server.id,
                    server.address,
                    server.zone,
                    _standing(server, heard=cut is not None, to_copy=to_copy),
                    open_shards=sum(shard.replicas[0] == server.id for shard in state.open_shards.values()),
                    shards_to_copy=to_copy,
                    lag_cuts=None if cut is None else max(0, state.head.cut - cut),
                    clock_skew_ms=overview.skews_ms.get(server.id),
                    stored_bytes=disk.stored_bytes if disk else None,
                    free_bytes=disk.free_bytes if disk else None,
                    cold_bytes=disk.cold_bytes if disk else None,
                )
            )
        return m.Status(
            writable=not obstacles,
            problems=obstacles + overview.warnings + damage,
            servers=servers,
            sequencer=self._address_of(state.sequencer),
            replicas=state.replicas,
            cut=state.head.cut,
            tail=state.head.tail,
            unordered_records=log.order.intake.unordered_records(),
            open_shards=len(state.open_shards),
            topics=len(state.visible_topics()),
            partitions=sum(len(topic.partitions) for topic in state.visible_topics()),
            stored_bytes=_total(disk.stored_bytes for disk in disks.values()),
            free_bytes=_total(disk.free_bytes for disk in disks.values()),
            holds=[
                m.HoldInfo(
                    topic.name,
                    name,
                    position,
                    topic.retention != Retention() and position < topic.end_position,
                )
                for topic in state.visible_topics()
                for name, position in topic.holds.items()
            ],
            long_transactions=self._long_transactions(),
        )

    def _long_transactions(self) -> list[m.TransactionInfo]:
        state, now_ms = self._state, self._log.now_ms()
        return [
            m.TransactionInfo(
                found.name,
                found.id.producer,
                list(partitions_of(state, found)),
                found.since,
                now_ms - found.began_ms,
                found.timeout_ms,
            )
            for found in islice(state.transactions.values(), MAX_LONG_TRANSACTIONS)  # oldest first
            if 0 < found.began_ms <= now_ms - LONG_TRANSACTION_MS
        ]

    def _topic(self, topic: Topic, ends: list[End]) -> m.TopicInfo:
        partitions = [
            m.PartitionInfo(p.index, p.home, p.start_offset, offset, size, self._server_of(p), stale)
            for p, (offset, size, stale) in zip(topic.partitions, ends, strict=True)
        ]
        return m.TopicInfo(topic.name, topic.id, partitions, topic.retention, topic.pin)

    def _server_of(self, partition: Partition) -> str | None:
        if not self._state.servers:
            return ""
        primary = self._state.primary_of(partition)
        return None if primary == NO_SERVER else self._state.servers[primary].address

    def _address_of(self, server: int) -> str:
        return self._state.servers[server].address if self._state.servers else self._address()


def _troubles(disk: Inspection) -> Iterator[tuple[Layer, str]]:
    yield from (("bucket", text) for text in disk.bucket_problems)
    yield from (("replicas", text) for text in disk.damage)


def _standing(server: Server, *, heard: bool, to_copy: int) -> Literal["up", "down", "draining", "drained"]:
    if server.role == "draining":
        return "draining" if to_copy else "drained"
    return "up" if server.up and heard else "down"


async def briefly(work: Callable[[], Awaitable[T]]) -> T | Unavailable:
    try:
        async with asyncio.timeout(STATUS_WAIT_SECONDS):
            return await work()
    except Unavailable as error:
        return error
    except TimeoutError:
        return Unavailable("etcd does not answer", "consensus")


def _total(sizes: Iterable[int]) -> int:
    """No more than a reply can hold. A network disk may claim to have exbibytes free."""
    return min(max(sum(sizes), 0), (1 << 63) - 1)
