"""The blocking client: a face over the asyncio one, which runs on a thread of its own."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast, overload

from plait.client.aio import AsyncLog, is_interrupt
from plait.client.available.ids import Ids
from plait.client.available.objects import Available
from plait.client.bulk import Bulk
from plait.client.delivery import Delivery, Position
from plait.client.engine import Engine, Work
from plait.client.group_reading import GroupReader, GroupReading
from plait.client.login import LoginLike
from plait.client.objects.handle import Fence
from plait.client.objects.namespace import Namespace
from plait.client.reading import Reader, Reading, Start, as_batches, as_frames, as_records, one_frame
from plait.client.records import Batch, Record
from plait.client.route import Placement
from plait.client.session import (
    DEFAULT_CONNECT_TIMEOUT_SECONDS,
    DEFAULT_LEASE_SECONDS,
    DEFAULT_TIMEOUT_SECONDS,
    Options,
    clients,
)
from plait.client.transaction import Transaction
from plait.client.users import Users
from plait.client.values import Data, HeadersLike
from plait.runtime.system import SystemRuntime
from plait.transport.channel import Closed
from plait.wire.address import Address
from plait.wire.messages import Page, Read

if TYPE_CHECKING:
    import polars as pl

P = ParamSpec("P")
T = TypeVar("T")


def connect(
    servers: str | Sequence[str] | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    connect_timeout: float = DEFAULT_CONNECT_TIMEOUT_SECONDS,
    placement: Placement | None = None,
    lease: float = DEFAULT_LEASE_SECONDS,
    login: LoginLike = None,
) -> "Log":
    """Connect to Plait at HOST:PORT[,...]; by default, at $PLAIT_SERVER or 127.0.0.1:9092.

    Raises Unavailable if no server answers within `connect_timeout` seconds. After that the client
    reconnects by itself, and a call fails once it has had no answer for `timeout` seconds.
    `placement(topic, key)` may choose each record's partition. If the client dies, what it
    holds passes on after `lease` seconds. `login` is a `Login` or the path of a file with one; by default
    it comes from the environment.
    """
    options = Options.of_program(servers, login, timeout, connect_timeout, placement, lease)
    return Log(replace(options, threaded=True))


def open(
    data: str | PathLike[str],
    *,
    shards: int | None = None,
    listen: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    placement: Placement | None = None,
    lease: float = DEFAULT_LEASE_SECONDS,
) -> "Log":
    """Run a server on a data directory inside this process, until the returned client is closed.

    Only this process and its forks can reach it, unless `listen` gives a loopback HOST:PORT. Port 0
    picks a free one, which `address` then shows.
    """
    from plait.server.local import ServerThread  # `import plait` loads only the client
    from plait.server.settings import Settings

    with ExitStack() as resources:
        if listen is None:
            private = tempfile.mkdtemp(prefix="plait-")  # a TemporaryDirectory would go when a fork exits
            resources.callback(shutil.rmtree, private, ignore_errors=True)
            address = Address(f"{private}/socket", 0)
        else:
            address = Address.parse(listen)
        server = ServerThread(Path(data), Settings(listen=address, shards=shards))
        resources.callback(server.close)
        options = Options(
            SystemRuntime(),
            [server.address],
            timeout,
            placement=placement,
            threaded=True,
            may_block=True,
            lease=lease,
        )
        return Log(options, resources.pop_all())


def _blocking(
    method: Callable[Concatenate[AsyncLog, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Log", P], T]:
    @wraps(method)
    def call(self: "Log", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._live().run(lambda: method(self._log, *args, **kwargs))

    return call


class Log(Namespace):
    """The log, for any number of threads. Its calls are those of `AsyncLog`, which documents them."""

    def __init__(self, options: Options, resources: ExitStack | None = None) -> None:
        self.address = ",".join(map(str, options.addresses))
        self._log = AsyncLog(options)
        super().__init__(self._log, self._run)
        self._engine: Engine | None = None
        self._closed = False
        self._starting = threading.RLock()
        self._resources = resources or ExitStack()
        clients.add(self)
        try:
            self._live().run(self._log.open)
        except BaseException:
            self.close()
            raise

    @property
    def available(self) -> Available:
        return Available(self._log.available, self._run)

    @property
    def users(self) -> Users:
        return Users(self._log.users, self._run)

    def ids(self, name: str) -> Ids:
        return Ids(self._log.ids(name), self._run)

    def append(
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
        """Store one record, and return its position once it is durable and ordered."""
        if fence is not None:
            appends, commit = self._log._transaction(self._live().session, fence)
            appends.add(topic, value, key, headers, partition, expect_offset, timestamp, alone=True)
            self._run(commit)
            return cast(Position, appends.positions[0])
        engine = self._engine or self._live()
        engine.check_thread()
        inbox = engine.inbox
        piece, delivery = inbox.lone_slice(
            topic, value, key, headers, partition, expect_offset, timestamp, False
        )
        if not engine.shortcut.take(piece, delivery):
            inbox.put(piece)
        return delivery.result()

    def send(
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
        inbox = (self._engine or self._live()).inbox
        delivery = inbox.put_record(topic, value, key, headers, partition, expect_offset, timestamp, True)
        if (room := inbox.room) and threading.get_ident() != inbox.home.thread:
            room.block()
        return delivery

    def append_many(
        self,
        topic: str,
        values: Iterable[Data | None],
        keys: Iterable[Data | None] | None = None,
        *,
        partition: int | None = None,
        fence: Fence | None = None,
    ) -> list[int]:
        """Store many records, and return their positions in the order of the input."""
        if fence is not None:
            with self.transaction(fence=fence) as transaction:
                transaction.append_many(topic, values, keys, partition=partition)
            return transaction.positions
        engine = self._live()
        engine.check_thread()
        bulk = Bulk(topic, partition)
        for room in bulk.feed(engine.inbox, values, keys):  # here, since the caller's iterator may block
            room.block()
        bulk.block()
        return bulk.result()

    def read(
        self, *topics: str, start: Start = None, end: int | None = None, skip_removed: bool = False
    ) -> Reader[Record]:
        """The topics' records in total order, up to the tail as of this call. No topics means all."""
        return Reader(self._log._reading(topics, start, False, skip_removed, as_records, end), self._run)

    def read_batches(
        self, *topics: str, start: Start = None, end: int | None = None, skip_removed: bool = False
    ) -> Reader[Batch]:
        """`read` in bulk: each batch has its records' values, positions and so on as lists."""
        return Reader(self._log._reading(topics, start, False, skip_removed, as_batches, end), self._run)

    def read_frames(
        self,
        *topics: str,
        schema: Mapping[str, Any] | None = None,
        keep_misfits: bool = False,
        start: Start = None,
        end: int | None = None,
        skip_removed: bool = False,
    ) -> "Reader[pl.DataFrame]":
        """`read` as Polars frames, each what `Batch.to_polars` makes of a batch."""
        unpack = as_frames(schema, keep_misfits)
        return Reader(self._log._reading(topics, start, False, skip_removed, unpack, end), self._run)

    def read_frame(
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
        return one_frame(frames, schema, keep_misfits)

    @overload
    def subscribe(self, *topics: str, start: Start = None, skip_removed: bool = False) -> Reader[Record]: ...
    @overload
    def subscribe(
        self, *topics: str, group: str, start: Start = None, skip_removed: bool = False
    ) -> GroupReader[Record]: ...
    def subscribe(
        self, *topics: str, group: str | None = None, start: Start = None, skip_removed: bool = False
    ) -> Reader[Record]:
        """Like `read`, but it follows the log, alone or as a member of a consumer group."""
        return self._reader(self._log._subscription(topics, group, start, skip_removed, as_records))

    @overload
    def subscribe_batches(
        self, *topics: str, start: Start = None, skip_removed: bool = False
    ) -> Reader[Batch]: ...
    @overload
    def subscribe_batches(
        self, *topics: str, group: str, start: Start = None, skip_removed: bool = False
    ) -> GroupReader[Batch]: ...
    def subscribe_batches(
        self, *topics: str, group: str | None = None, start: Start = None, skip_removed: bool = False
    ) -> Reader[Batch]:
        """`subscribe` in bulk."""
        return self._reader(self._log._subscription(topics, group, start, skip_removed, as_batches))

    def transaction(self, *, fence: Fence | None = None) -> Transaction:
        """For `with`: its appends, to any topics, are stored all or not at all when the block ends."""
        return Transaction(*self._log._transaction(self._live().session, fence), self._run)

    def namespace(self, name: str) -> Namespace:
        return Namespace(self._log.namespace(name), self._run)

    flush = _blocking(AsyncLog.flush)
    record_at = _blocking(AsyncLog.record_at)
    tail = _blocking(AsyncLog.tail)
    create_topic = _blocking(AsyncLog.create_topic)
    topics = _blocking(AsyncLog.topics)
    describe_topic = _blocking(AsyncLog.describe_topic)
    configure_topic = _blocking(AsyncLog.configure_topic)
    trim = _blocking(AsyncLog.trim)
    hold = _blocking(AsyncLog.hold)
    delete_topic = _blocking(AsyncLog.delete_topic)
    namespaces = _blocking(AsyncLog.namespaces)
    groups = _blocking(AsyncLog.groups)
    describe_group = _blocking(AsyncLog.describe_group)
    reset_group = _blocking(AsyncLog.reset_group)
    delete_group = _blocking(AsyncLog.delete_group)
    shards = _blocking(AsyncLog.shards)
    add_shard = _blocking(AsyncLog.add_shard)
    finalize_shard = _blocking(AsyncLog.finalize_shard)
    status = _blocking(AsyncLog.status)
    counts = _blocking(AsyncLog.counts)
    drain_server = _blocking(AsyncLog.drain_server)
    undrain_server = _blocking(AsyncLog.undrain_server)
    remove_server = _blocking(AsyncLog.remove_server)
    recover = _blocking(AsyncLog.recover)

    def close(self, *, interrupted: bool = False) -> None:
        """Flush, disconnect, and raise the first failure of a send that nobody has been told of."""
        with self._starting:
            self._closed = True
        if self._engine:
            self._engine.close(interrupted=interrupted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(interrupted=is_interrupt(error))

    def _reader(self, reading: Reading[T]) -> Reader[T]:
        return (
            GroupReader(reading, self._run)
            if isinstance(reading, GroupReading)
            else Reader(reading, self._run, self._listen)
        )

    def _listen(self, request: Read, seconds: float) -> Page | None:
        engine = self._live()
        engine.check_thread()
        return engine.listening.page(request, seconds)

    def _run(self, work: Work[T]) -> T:
        return self._live().run(work)

    def _live(self) -> Engine:
        with self._starting:
            if self._closed:
                raise Closed
            if self._engine is None:
                self._engine = Engine(self._log, self._resources)
                weakref.finalize(self, self._engine.begin_closing)  # a client that is dropped flushes too
            return self._engine

    def _leave_to_parent(self) -> object:
        inherited = (self._engine, self._resources)
        self._engine, self._resources, self._starting = None, ExitStack(), threading.RLock()
        return inherited
