"""The asyncio client."""

import asyncio
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast, overload

from plait.client.available.ids import AsyncIds
from plait.client.available.objects import AsyncAvailable
from plait.client.bulk import Bulk
from plait.client.delivery import Delivery, Position
from plait.client.group_reading import AsyncGroupReader, GroupReading
from plait.client.login import LoginLike, as_login
from plait.client.machines import Machine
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
    parse_servers,
)
from plait.client.transaction import Appends, AsyncTransaction, Commit
from plait.client.users import AsyncUsers
from plait.client.values import Data, HeadersLike, as_natural, as_place, as_topic
from plait.errors import (
    Conflict,
    Error,
    Invalid,
    NotFound,
    OutcomeUnknown,
    Rejected,
    Trimmed,
    Unavailable,
    WrongType,
)
from plait.runtime.system import keep_freed_memory
from plait.transport.channel import Channel, Closed
from plait.wire import groups as g
from plait.wire import messages as m
from plait.wire import objects as o
from plait.wire.counts import Counts, GetCounts
from plait.wire.kafka.codes import Code
from plait.wire.topics import Compaction, Pin, Retention, check_compaction, check_topic_name

if TYPE_CHECKING:
    import polars as pl

# How long leaving a block through Ctrl-C or cancellation waits for the records already sent.
INTERRUPTED_FLUSH_SECONDS = 2.0

logger = logging.getLogger("plait")

T = TypeVar("T")


class Unchanged(Enum):
    UNCHANGED = "unchanged"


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
    addresses, login = parse_servers(servers), as_login(login)
    return AsyncLog(
        Options(
            login.runtime(),
            addresses,
            timeout,
            connect_timeout,
            placement,
            lease=lease,
            may_block=True,
            credentials=login.credentials(),
        )
    )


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
        With `end`, it stops before that position.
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

    # Topics

    async def create_topic(
        self,
        name: str,
        partitions: int = 1,
        *,
        retention: timedelta | None = None,
        retention_bytes: int | None = None,
        compact: bool | Compaction = False,
        pin: Pin | None = None,
        exist_ok: bool = True,
    ) -> m.TopicInfo:
        """Make a topic. By default it keeps its records for ever; `retention_bytes` is for each partition.

        With `compact`, a record is removed some time after a later one has its key.
        In a cluster, `pin` keeps its partitions' primaries on some servers, or in one zone.
        If there is one of that name, it raises Conflict, unless `exist_ok` and it is set up just so.
        """
        check_topic_name(name)
        compaction = Compaction() if compact is True else _as_compaction(compact) or None
        policy = Retention(_as_ms(retention), _as_bytes(retention_bytes), compaction)
        request = m.CreateTopic(
            name, self._token(), as_natural("partitions", partitions), policy, pin or Pin()
        )
        try:
            return await self._channel().call(request, changes=True)
        except Conflict:
            if exist_ok:
                topic = await self.describe_topic(name)
                if (len(topic.partitions), topic.retention, topic.pin) == (partitions, policy, request.pin):
                    return topic
            raise

    async def topics(self) -> list[m.TopicInfo]:
        return (await self._channel().call(m.DescribeTopics(None))).topics

    async def describe_topic(self, name: str) -> m.TopicInfo:
        check_topic_name(name)
        return (await self._channel().call(m.DescribeTopics(name))).topics[0]

    async def configure_topic(
        self,
        name: str,
        *,
        retention: timedelta | Unchanged | None = Unchanged.UNCHANGED,
        retention_bytes: int | Unchanged | None = Unchanged.UNCHANGED,
        compact: bool | Compaction | None = None,
        partitions: int | None = None,
        pin: Pin | None = None,
    ) -> m.TopicInfo:
        """Set what is given. None lifts a limit of retention, and `Pin()` lifts a pin.

        `partitions` can only grow. Records stay where they are, and most keys get another partition.
        """
        compaction = compact if compact is None or compact is True else _as_compaction(compact)
        count = None if partitions is None else as_natural("partitions", partitions)
        limits: dict[Literal["ms", "bytes"], int | None] = {}
        if not isinstance(retention, Unchanged):
            limits["ms"] = _as_ms(retention)
        if not isinstance(retention_bytes, Unchanged):
            limits["bytes"] = _as_bytes(retention_bytes)
        call, sent = self._channel().call, False
        while True:
            try:
                layout = (await call(m.DescribeTopics(name))).layout
                request = m.ConfigureTopic(name, limits, layout, pin, compaction, count)
                topic = await call(request, changes=True)
                self._live().outbox.producer.topic_has(name, len(topic.partitions))
                return topic
            except Conflict:  # with someone else, or with an earlier copy of this very request
                sent = True
            except Unavailable as error:
                if sent:
                    raise OutcomeUnknown(
                        f"the change was sent, and may or may not be made: {error}"
                    ) from None
                raise

    async def trim(self, topic: str, *, before: int) -> None:
        """Remove the topic's records below a position, for good. The space comes back soon after."""
        await self._channel().call(m.Trim(topic, as_natural("before", before)), changes=True)

    async def hold(self, topic: str, name: str, position: int | None) -> None:
        """Keep the topic's records from a position on, until this is called with another, or with None.

        Retention and compaction wait for it, and a trim or a deletion raises Denied. `status` lists holds.
        """
        if not (isinstance(name, str) and 0 < len(name) <= m.MAX_HOLD_NAME_CHARACTERS and name.isprintable()):
            raise Invalid(f"a hold's name has 1 to {m.MAX_HOLD_NAME_CHARACTERS} printable characters")
        start = None if position is None else as_natural("position", position)
        await self._channel().call(m.Hold(as_topic(topic), name, start), changes=True)

    async def delete_topic(self, name: str) -> None:
        """Remove the topic and all its records, for good."""
        topic = await self.describe_topic(name)
        with suppress(NotFound):  # by an earlier attempt of this call, or by someone else
            await self._channel().call(m.DeleteTopic(topic.id), changes=True)

    # Objects: those of the namespace "default" are this client's own

    def namespace(self, name: str) -> AsyncNamespace:
        return AsyncNamespace(self._live, name)

    async def namespaces(self) -> list[str]:
        machines = (name.partition(".") for name in await self._channel().call(m.ListMachines()))
        return [name for kind, _, name in machines if kind == o.OBJECTS]

    # Consumer groups

    async def groups(self) -> list[g.GroupInfo]:
        return await self._coordinator().ask(g.DescribeGroups(None))

    async def describe_group(self, name: str) -> g.GroupInfo:
        """Its members, and for each partition its offset and lag."""
        with _missing_as_not_found():
            return (await self._coordinator().ask(g.DescribeGroups(name)))[0]

    async def reset_group(
        self, name: str, *topics: str, to: int | datetime | Literal["earliest", "latest"]
    ) -> None:
        """Have a group go on from a position or a time. It raises Conflict if the group has members.

        No topics means all that it has read.
        """
        place = (
            (0 if to == "earliest" else None, None)
            if to == "earliest" or to == "latest"
            else as_place("to", to)
        )
        with _missing_as_not_found():
            await self._coordinator().command(g.ResetGroup(name, list(topics), *place))

    async def delete_group(self, name: str) -> None:
        """Forget its offsets. It raises Conflict if the group has members."""
        with _missing_as_not_found():
            await self._coordinator().command(g.DeleteGroup(name))

    # Shards and health

    async def shards(self) -> list[m.ShardInfo]:
        return await self._channel().call(m.ListShards())

    async def add_shard(self) -> m.ShardInfo:
        """Open a shard, and move its share of the partitions to it. Nothing is copied."""
        return await self._channel().call(m.AddShard(self._token()), changes=True)

    async def finalize_shard(self, shard: int) -> m.ShardInfo:
        """Close a shard for good, and move its partitions to the others. Its records stay readable."""
        return await self._channel().call(m.FinalizeShard(as_natural("shard", shard)), changes=True)

    async def status(self, server: str | None = None) -> m.Status:
        """As the server at an address sees it, or else any."""
        return await self._channel_to(server).call(m.GetStatus())

    async def counts(self, server: str | None = None) -> Counts:
        """What the server at an address, or else any, has counted since it started."""
        return await self._channel_to(server).call(GetCounts())

    # A cluster's servers, which `status` lists

    async def drain_server(self, server: int) -> None:
        """Stop writing to a server, and copy its shards elsewhere. `status` shows when it is drained."""
        await self._set_role(server, "draining")

    async def undrain_server(self, server: int) -> None:
        await self._set_role(server, "active")

    async def remove_server(self, server: int) -> None:
        """Take a drained or dead server out for good. It is refused if records would be lost."""
        await self._set_role(server, "removed")

    async def recover(self, *, without: Iterable[int] = ()) -> bool:
        """Rebuild a lost or rolled-back etcd from the servers, and return whether it had to.

        Every server that was up must answer, but for those named in `without`.
        """
        return await self._channel().call(m.Recover([as_natural("server", s) for s in without]))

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

    def _coordinator(self) -> Machine:
        return self._live().machine(g.COORDINATOR)

    def _channel(self) -> Channel:
        return self._live().servers.any

    def _channel_to(self, server: str | None) -> Channel:
        return self._live().servers.channel(server) if server else self._channel()

    async def _set_role(self, server: int, role: Literal["active", "draining", "removed"]) -> None:
        await self._channel().call(m.SetServerRole(as_natural("server", server), role), changes=True)

    def _token(self) -> int:
        return self._options.runtime.random.getrandbits(63)

    def _leave_to_parent(self) -> object:
        session, self._session = self._session, None
        return session


def is_interrupt(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt | asyncio.CancelledError)


def _reader(reading: Reading[T]) -> AsyncReader[T]:
    return AsyncGroupReader(reading) if isinstance(reading, GroupReading) else AsyncReader(reading)


@contextmanager
def _missing_as_not_found() -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        if error.code == Code.GROUP_ID_NOT_FOUND:
            raise NotFound(str(error)) from None
        raise


def _as_ms(duration: timedelta | None) -> int | None:
    if duration is None:
        return None
    if not isinstance(duration, timedelta):
        raise WrongType(f"retention is a datetime.timedelta, not {type(duration).__name__}")
    return duration // timedelta(milliseconds=1)


def _as_compaction(compact: Literal[False] | Compaction) -> Literal[False] | Compaction:
    if isinstance(compact, Compaction):
        check_compaction(compact)
    elif compact is not False:
        raise WrongType(f"compact is a bool or a plait.Compaction, not {type(compact).__name__}")
    return compact


def _as_bytes(size: int | None) -> int | None:
    return None if size is None else as_natural("retention_bytes", size)
