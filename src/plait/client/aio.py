"""The asyncio client."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast, overload

from plait.client.admin import cluster as cluster_admin
from plait.client.admin import groups as group_admin
from plait.client.admin import topics as topic_admin
from plait.client.available.ids import AsyncIds
from plait.client.available.objects import AsyncAvailable
from plait.client.bulk import Bulk
from plait.client.delivery import Delivery, Position
from plait.client.group_reading import AsyncGroupReader, GroupReading
from plait.client.login import LoginLike
from plait.client.objects.claim import Held
from plait.client.objects.handle import Fence, Spaces
from plait.client.objects.namespace import DEFAULT_NAMESPACE, AsyncNamespace
from plait.client.reading import AsyncReader, Reading, Start, as_batches, as_frames, as_records, one_frame
from plait.client.records import Batch, Record, next_batch
from plait.client.route import Placement
from plait.client.session import (
    DEFAULT_CONNECT_TIMEOUT_SECONDS,
    DEFAULT_LEASE_SECONDS,
    DEFAULT_TIMEOUT_SECONDS,
    Options,
    Session,
    clients,
)
from plait.client.transaction import Appends, AsyncTransaction, Commit
from plait.client.users import AsyncUsers
from plait.client.values import Data, HeadersLike, as_natural
from plait.errors import (
    Error,
    Trimmed,
)
from plait.runtime.system import keep_freed_memory
from plait.transport.channel import Channel, Closed
from plait.wire import messages as m
from plait.wire import objects as o

if TYPE_CHECKING:
    import polars as pl

# How long leaving a block through Ctrl-C or cancellation waits for the records already sent.
INTERRUPTED_FLUSH_SECONDS = 2.0

logger = logging.getLogger("plait")

P = ParamSpec("P")
T = TypeVar("T")


def aconnect(
    servers: str | Sequence[str] | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    connect_timeout: float = DEFAULT_CONNECT_TIMEOUT_SECONDS,
    placement: Placement | None = None,
    lease: float = DEFAULT_LEASE_SECONDS,
    login: LoginLike = None,
) -> "AsyncLog":
    """`connect` for asyncio. Use it with `async with`, or await it and close it yourself."""
    keep_freed_memory()
    return AsyncLog(Options.of_program(servers, login, timeout, connect_timeout, placement, lease))


def _on_session(
    function: Callable[Concatenate[Session, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["AsyncLog", P], Coroutine[Any, Any, T]]:
    @wraps(function)
    async def call(self: "AsyncLog", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await function(self._live(), *args, **kwargs)

    return call


class AsyncLog(AsyncNamespace):
    """The log, for tasks on one event loop. A cancelled append may still be stored."""

    def __init__(self, options: Options) -> None:
        super().__init__(self._live, DEFAULT_NAMESPACE)
        self._options = options
        self._session: Session | None = None
        self._closed = False
        clients.add(self)

    @property
    def available(self) -> AsyncAvailable:
        """Counters, sets and maps that work on both sides of a partition, and converge after it."""
        return AsyncAvailable(self._live)

    @property
    def users(self) -> AsyncUsers:
        """The users, their passwords and their grants."""
        return AsyncUsers(self._live)

    def ids(self, name: str) -> AsyncIds:
        """Unique 63-bit ids, roughly in time order. They keep coming on both sides of a partition."""
        return AsyncIds(self._live, name)

    # Appending

    async def append(
        self,
        topic: str,
        value: Data | None,
        *,
        key: Data | None = None,
        headers: HeadersLike | None = None,
        partition: int | None = None,
        expect_offset: int | None = None,
        timestamp: int | None = None,
        fence: Fence | None = None,
    ) -> Position:
        """Store one record, and return its position once it is durable and ordered.

        With `expect_offset`, it raises Conflict unless the record would get exactly that offset.
        With `fence`, it raises LockLost unless that lock is still held.
        """
        if fence is not None:
            appends, commit = self._transaction(self._live(), fence)
            appends.add(topic, value, key, headers, partition, expect_offset, timestamp, alone=True)
            await commit()
            return cast(Position, appends.positions[0])
        outbox = (self._session or self._live()).outbox
        inbox = outbox.inbox
        delivery = inbox.put_record(topic, value, key, headers, partition, expect_offset, timestamp, False)
        await delivery._settled(outbox.loop)
        return delivery.result()

    async def send(
        self,
        topic: str,
        value: Data | None,
        *,
        key: Data | None = None,
        headers: HeadersLike | None = None,
        partition: int | None = None,
        expect_offset: int | None = None,
        timestamp: int | None = None,
    ) -> Delivery:
        """Like `append`, but return the position's future at once. It waits only while the buffer is full."""
        inbox = (self._session or self._live()).outbox.inbox
        delivery = inbox.put_record(topic, value, key, headers, partition, expect_offset, timestamp, True)
        if room := inbox.room:
            await room.wait()
        return delivery

    async def append_many(
        self,
        topic: str,
        values: Iterable[Data | None],
        keys: Iterable[Data | None] | None = None,
        *,
        partition: int | None = None,
        fence: Fence | None = None,
    ) -> list[int]:
        """Store many records, and return their positions in the order of the input.

        It is not atomic: if it fails part of the way, it raises PartlyAppended. With `fence` it is.
        """
        if fence is not None:
            async with self.transaction(fence=fence) as transaction:
                transaction.append_many(topic, values, keys, partition=partition)
            return transaction.positions
        inbox = self._live().outbox.inbox
        bulk = Bulk(topic, partition)
        for room in bulk.feed(inbox, values, keys):
            await room.wait()
        await bulk.wait()
        return bulk.result()

    def transaction(self, *, fence: Fence | None = None) -> AsyncTransaction:
        """For `async with`: its appends, to any topics, are stored all or not at all when the block ends."""
        return AsyncTransaction(*self._transaction(self._live(), fence))

    async def flush(self) -> None:
        """Wait for everything sent so far. Raises the first failure that nobody has been told of."""
        outbox = self._live().outbox
        await outbox.flush().wait()
        outbox.raise_failures()

    # Reading

    def read(
        self, *topics: str, start: Start = None, end: int | None = None, skip_removed: bool = False
    ) -> AsyncReader[Record]:
        """The topics' records in total order, up to the tail as of this call. No topics means all.

        `start` is a position, inclusive, or a time; by default, the oldest record kept. If records from
        a given position on have been removed, it raises Trimmed, unless `skip_removed`.
        With `end`, it stops before that position. Without, it goes on past the tail as far as any
        compaction does meanwhile, so that it misses no key.
        """
        return AsyncReader(self._reading(topics, start, False, skip_removed, as_records, end))

    def read_batches(
        self, *topics: str, start: Start = None, end: int | None = None, skip_removed: bool = False
    ) -> AsyncReader[Batch]:
        """`read` in bulk: each batch has its records' values, positions and so on as lists."""
        return AsyncReader(self._reading(topics, start, False, skip_removed, as_batches, end))

    def read_frames(
        self,
        *topics: str,
        schema: Mapping[str, Any] | None = None,
        keep_misfits: bool = False,
        start: Start = None,
        end: int | None = None,
        skip_removed: bool = False,
    ) -> "AsyncReader[pl.DataFrame]":
        """`read` as Polars frames, each what `Batch.to_polars` makes of a batch."""
        unpack = as_frames(schema, keep_misfits)
        return AsyncReader(self._reading(topics, start, False, skip_removed, unpack, end))

    async def read_frame(
        self,
        *topics: str,
        schema: Mapping[str, Any] | None = None,
        keep_misfits: bool = False,
        start: Start = None,
        end: int | None = None,
        skip_removed: bool = False,
    ) -> "pl.DataFrame":
        """All of `read_frames` as one frame, which has its columns even if there are no records."""
        frames = self.read_frames(
            *topics, schema=schema, keep_misfits=keep_misfits, start=start, end=end, skip_removed=skip_removed
        )
        return one_frame([frame async for frame in frames], schema, keep_misfits)

    @overload
    def subscribe(
        self, *topics: str, start: Start = None, skip_removed: bool = False
    ) -> AsyncReader[Record]: ...
    @overload
    def subscribe(
        self, *topics: str, group: str, start: Start = None, skip_removed: bool = False
    ) -> AsyncGroupReader[Record]: ...
    def subscribe(
        self, *topics: str, group: str | None = None, start: Start = None, skip_removed: bool = False
    ) -> AsyncReader[Record]:
        """Like `read`, but it follows the log until it or the client is closed, and outlasts any outage.

        With `group`, it gets a share of the partitions, and goes on from where the group left each.
        `start` is then only for the partitions that the group has never read.
        """
        return _reader(self._subscription(topics, group, start, skip_removed, as_records))

    @overload
    def subscribe_batches(
        self, *topics: str, start: Start = None, skip_removed: bool = False
    ) -> AsyncReader[Batch]: ...
    @overload
    def subscribe_batches(
        self, *topics: str, group: str, start: Start = None, skip_removed: bool = False
    ) -> AsyncGroupReader[Batch]: ...
    def subscribe_batches(
        self, *topics: str, group: str | None = None, start: Start = None, skip_removed: bool = False
    ) -> AsyncReader[Batch]:
        """`subscribe` in bulk."""
        return _reader(self._subscription(topics, group, start, skip_removed, as_batches))

    async def record_at(self, position: int) -> Record:
        """Raises Trimmed if the record has been removed, and NotFound if the position is not yet given."""
        for record in next_batch(await self._channel().call(m.RecordAt(as_natural("position", position))))[0]:
            return record
        raise Trimmed(
            f"position {position} has no record: it was removed or aborted, or is not for you", position + 1
        )

    async def tail(self) -> int:
        """The next position to be given."""
        return await self._channel().call(m.Tail())

    # Objects: those of the namespace "default" are this client's own

    def namespace(self, name: str) -> AsyncNamespace:
        return AsyncNamespace(self._live, name)

    async def namespaces(self) -> list[str]:
        machines = (name.partition(".") for name in await self._channel().call(m.ListMachines()))
        return [name for kind, _, name in machines if kind == o.OBJECTS]

    # Administration

    create_topic = _on_session(topic_admin.create_topic)
    topics = _on_session(topic_admin.topics)
    describe_topic = _on_session(topic_admin.describe_topic)
    configure_topic = _on_session(topic_admin.configure_topic)
    trim = _on_session(topic_admin.trim)
    hold = _on_session(topic_admin.hold)
    delete_topic = _on_session(topic_admin.delete_topic)

    groups = _on_session(group_admin.groups)
    describe_group = _on_session(group_admin.describe_group)
    reset_group = _on_session(group_admin.reset_group)
    delete_group = _on_session(group_admin.delete_group)

    shards = _on_session(cluster_admin.shards)
    add_shard = _on_session(cluster_admin.add_shard)
    finalize_shard = _on_session(cluster_admin.finalize_shard)
    status = _on_session(cluster_admin.status)
    counts = _on_session(cluster_admin.counts)
    drain_server = _on_session(cluster_admin.drain_server)
    undrain_server = _on_session(cluster_admin.undrain_server)
    remove_server = _on_session(cluster_admin.remove_server)
    recover = _on_session(cluster_admin.recover)

    # Opening and closing

    async def open(self) -> Self:
        """Reach a server, or raise Unavailable."""
        try:
            await self._channel().call(m.Ping(), timeout=self._options.connect_timeout)
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self, *, interrupted: bool = False) -> None:
        """Flush, disconnect, and raise the first failure of a send that nobody has been told of."""
        session, self._session, self._closed = self._session, None, True
        if session is None:
            return
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(INTERRUPTED_FLUSH_SECONDS if interrupted else None):
                    await session.outbox.drain()
                    await asyncio.gather(*[farewell() for farewell in session.farewells])
        finally:
            await session.outbox.close()
            await session.servers.close()
        try:
            session.outbox.raise_failures()
        except Error as error:
            if not interrupted:
                raise
            logger.warning("records were still unacknowledged at an interrupt: %s", error)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.close(interrupted=is_interrupt(error))

    # Shared with the blocking face

    def _live(self) -> Session:
        if self._closed:
            raise Closed
        self._session = self._session or Session(self._options)
        return self._session

    def _reading(
        self,
        topics: Sequence[str],
        start: Start,
        follow: bool,
        skip_removed: bool,
        unpack: Callable[[Batch], Iterable[T]],
        end: int | None = None,
    ) -> Reading[T]:
        return Reading(
            self._channel, topics, start, follow=follow, skip_removed=skip_removed, unpack=unpack, end=end
        )

    def _subscription(
        self,
        topics: Sequence[str],
        group: str | None,
        start: Start,
        skip_removed: bool,
        unpack: Callable[[Batch], Iterable[T]],
    ) -> Reading[T]:
        if group is None:
            return self._reading(topics, start, True, skip_removed, unpack)
        return GroupReading(self._live, group, topics, start, skip_removed=skip_removed, unpack=unpack)

    def _transaction(self, session: Session, fence: Fence | None) -> tuple[Appends, Commit]:
        appends = Appends(session)
        if fence is None:
            return appends, appends.commit
        spaces = Spaces(self._live, fence.namespace if isinstance(fence, Held) else DEFAULT_NAMESPACE)
        check = o.Commit([], [o.Check(spaces.fence(fence) or 0)])
        return appends, lambda: spaces.get().commit(check, appends)

    def _channel(self) -> Channel:
        return self._live().servers.any

    def _leave_to_parent(self) -> object:
        session, self._session = self._session, None
        return session


def is_interrupt(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt | asyncio.CancelledError)


def _reader(reading: Reading[T]) -> AsyncReader[T]:
    return AsyncGroupReader(reading) if isinstance(reading, GroupReading) else AsyncReader(reading)
