"""Appends that are stored all or not at all. They wait in the client until their block ends."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self, cast

from plait.client.bulk import Bulk, columns
from plait.client.delivery import Delivery, Group
from plait.client.machines import Machine
from plait.client.reading import Run
from plait.client.session import Session
from plait.client.slices import Column, Slice, Writer, sizes
from plait.client.values import MAX_RECORD_BYTES, Data, HeadersLike, as_bytes, as_natural, as_topic, too_large
from plait.errors import (
    Conflict,
    Error,
    Invalid,
    OutcomeUnknown,
    PartlyAppended,
    StaleProducer,
    TooLarge,
    Unavailable,
)
from plait.wire import messages as m
from plait.wire.records import RECORD_OVERHEAD_BYTES

MAX_TRANSACTION_BYTES = 256 << 20
MAX_BYTES_WITH_VERDICT = 64 << 10
# Readers wait this long for a client that dies while it commits.
TIMEOUT_SECONDS = 10.0
SLOWEST_BYTES_PER_SECOND = 2 << 20
ABORT_SECONDS = 2.0
LAST_EPOCH = (1 << 15) - 1


Commit = Callable[[], Coroutine[Any, Any, object]]


class _Run(NamedTuple):
    """Plain records for one topic, and the number of each in the transaction."""

    topic: str
    partition: int | None
    values: Column
    keys: Column
    numbers: list[int]

    @property
    def given_keys(self) -> Column | None:
        return self.keys if self.keys.count(None) < len(self.keys) else None


class _Lone(NamedTuple):
    piece: Slice
    delivery: Delivery
    number: int


class Begun(NamedTuple):
    writer: Writer
    id: m.TransactionId


class Verdict(NamedTuple):
    """A machine decides the transaction by a `command`. `check` raises unless its reply is a commit."""

    judge: Machine
    command: Callable[[m.TransactionId], m.Call[Any]]
    check: Callable[[Any], object]
    beginning: Awaitable[Begun] | None = None  # if it was begun ahead


async def begin(session: Session, judge: Machine | None, seconds: float) -> Begun:
    """Producers are used again, each time under a new epoch, so that partitions remember only a few."""
    timeout_ms = max(round(1000 * seconds), 1)
    while True:
        writer = session.writers.pop() if session.writers else Writer(session.random.getrandbits(63), 0)
        request = m.Begin(writer.producer, writer.epoch, timeout_ms, judge.name if judge else None)
        with suppress(Conflict):  # with a late copy of the producer's last Begin
            try:
                return Begun(writer, await session.servers.any.call(request))
            except OutcomeUnknown as error:
                raise Unavailable(f"the transaction could not begin: {error}", "sequencer") from None


def reuse_producer(session: Session, writer: Writer) -> None:
    """Its transaction has been decided."""
    if writer.epoch < LAST_EPOCH:
        session.writers.append(Writer(writer.producer, writer.epoch + 1))


def as_commit_seconds(seconds: float) -> float:
    if not 0 < seconds <= m.MAX_TRANSACTION_TIMEOUT_MS / 1000:
        raise Invalid(f"a commit may take up to {m.MAX_TRANSACTION_TIMEOUT_MS // 1000} s, not {seconds}")
    return seconds


class Appends:
    """What a transaction has gathered. Once it has committed, `positions` has one for each record."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._parts: list[_Run | _Lone] = []
        self._runs: dict[str, _Run] = {}  # by topic: its last part, if that may grow
        self._count = self._size = 0
        self.ended = False
        self.timeout: float | None = None
        self.positions: list[int] = []

    def __len__(self) -> int:
        return self._count

    def add(
        self,
        topic: str,
        value: Data | None,
        key: Data | None,
        headers: HeadersLike | None,
        partition: int | None,
        expect_offset: int | None,
        timestamp: int | None,
        *,
        alone: bool = False,
    ) -> None:
        """A record that goes `alone` gets a position that knows its partition and offset."""
        if not (headers or alone) and expect_offset is None and timestamp is None:
            self._extend(topic, partition, [as_bytes(value)], [as_bytes(key)])
            return
        piece, delivery = self._session.outbox.inbox.lone_slice(
            topic, value, key, headers, partition, expect_offset, timestamp, False
        )
        self._admit(piece.size)
        self._runs.pop(piece.topic, None)
        self._parts.append(_Lone(piece, delivery, self._count))
        self._count += 1

    def add_many(
        self,
        topic: str,
        values: Iterable[Data | None],
        keys: Iterable[Data | None] | None,
        partition: int | None,
    ) -> None:
        self._extend(topic, partition, *columns(values, keys, MAX_TRANSACTION_BYTES))

    async def commit(self, verdict: Verdict | None = None) -> None:
        """Any error but OutcomeUnknown means that none of the records counts."""
        self._check_open()
        self.ended = True
        if os.getpid() != self._session.outbox.inbox.home.process:
            raise Invalid("the transaction was begun before a fork, so only the parent can commit it")
        if not self._parts:
            return
        session, call = self._session, self._session.servers.any.call
        writer, transaction = await self._begin(verdict)
        try:
            if verdict:
                positions = await self._send_for(verdict, writer, verdict.command(transaction))
            else:
                positions = await self._send(writer)
                if not await call(m.End(transaction, commit=True), changes=True):
                    raise Unavailable("the transaction took too long, and was aborted", "replicas")
        except BaseException:
            with suppress(Error, TimeoutError):  # or else its timeout ends it
                async with asyncio.timeout(ABORT_SECONDS):
                    await (
                        verdict.judge.abort(transaction)
                        if verdict
                        else call(m.End(transaction, commit=False))
                    )
            raise
        finally:
            writer.done = True
        reuse_producer(session, writer)
        self.positions = positions

    def _check_open(self) -> None:
        if self.ended:
            raise Invalid("the transaction has ended, or its `with` block has not begun")

    def _admit(self, size: int) -> None:
        self._check_open()
        if self._size + size > MAX_TRANSACTION_BYTES:
            raise TooLarge(f"a transaction may have at most {MAX_TRANSACTION_BYTES} bytes")
        self._size += size

    def _extend(self, topic: str, partition: int | None, values: Column, keys: Column) -> None:
        run = self._runs.get(topic) if type(topic) is str else None
        if new := run is None or run.partition != partition:
            partition = partition if partition is None else as_natural("partition", partition)
            run = _Run(as_topic(topic), partition, [], [], [])
        assert run
        size = sum(sizes(values)) + sum(sizes(keys))
        if (
            size > MAX_RECORD_BYTES
            and (largest := max(map(int.__add__, sizes(values), sizes(keys)))) > MAX_RECORD_BYTES
        ):
            raise too_large(largest)
        self._admit(size + RECORD_OVERHEAD_BYTES * len(values))
        if new and values:
            self._runs[run.topic] = run
            self._parts.append(run)
        run.values.extend(values)
        run.keys.extend(keys)
        run.numbers.extend(range(self._count, self._count + len(values)))
        self._count += len(values)

    async def _begin(self, verdict: Verdict | None) -> Begun:
        seconds = self.timeout or TIMEOUT_SECONDS + self._size / SLOWEST_BYTES_PER_SECOND
        earlier = self._session.outbox.flush()  # records sent before it keep their place ahead of it
        judge, beginning = (verdict.judge, verdict.beginning) if verdict else (None, None)
        begun = await (beginning or begin(self._session, judge, seconds))
        await earlier.wait()
        return begun

    async def _send_for(self, verdict: Verdict, writer: Writer, command: m.Call[Any]) -> list[int]:
        """The records, and then the verdict; or where that can be done, both in one cut."""
        producer, piece = self._session.outbox.producer, self._as_one_slice(writer)
        if piece and (batch := producer.only_batch(piece)):
            deliveries = [Delivery(cast(Group, piece.owner), slot) for slot in piece.slots]

            async def append_again() -> None:
                piece.partition, writer.in_doubt = batch.partition, batch
                self._session.outbox.inbox.put(piece)
                for delivery in deliveries:
                    await delivery

            if decided := await verdict.judge.command_with(batch, command, append_again):
                reply, stored = decided
                if stored:
                    producer.topic_has(piece.topic, stored.partitions)
                    piece.owner.succeed(piece, batch.partition, stored, 0)
                verdict.check(reply)
                return [delivery.result() for delivery in deliveries]
        positions = await self._send(writer)
        verdict.check(await verdict.judge.command(command))
        return positions

    def _as_one_slice(self, writer: Writer) -> Slice | None:
        if len(self._parts) > 1 or self._size > MAX_BYTES_WITH_VERDICT:
            return None
        if isinstance(part := self._parts[0], _Lone):
            part.piece.writer = writer
            return part.piece if part.piece.expect_offset is None else None
        group = Group(self._session.outbox.inbox.home, sent=False)
        return Slice(
            group, part.topic, part.partition, part.values, part.given_keys, range(len(self)), writer
        )

    async def _send(self, writer: Writer) -> list[int]:
        inbox, positions = self._session.outbox.inbox, [0] * self._count
        bulks: list[tuple[_Run, Bulk]] = []
        for part in self._parts:
            if isinstance(part, _Run):
                bulks.append((part, bulk := Bulk(part.topic, part.partition, writer)))
                for room in bulk.feed(inbox, part.values, part.given_keys):
                    await room.wait()
            else:
                part.piece.writer = writer
                inbox.put(part.piece)
                if full := inbox.room:
                    await full.wait()
        try:
            for run, bulk in bulks:
                await bulk.wait()
                for number, position in zip(run.numbers, bulk.result(), strict=True):
                    positions[number] = position
            for part in self._parts:
                if isinstance(part, _Lone):
                    positions[part.number] = await part.delivery
        except Error as error:
            cause = writer.failure or (error.__cause__ if isinstance(error, PartlyAppended) else error)
            if isinstance(cause, OutcomeUnknown):  # of the records; without a commit, none of them counts
                why = f"its records were not confirmed: {cause.__cause__ or 'no reply came'}"
                raise Unavailable(f"the transaction was aborted, since {why}", "replicas") from None
            if isinstance(cause, StaleProducer) or cause is None:
                raise Unavailable(f"the transaction was aborted: {cause or error}", "replicas") from None
            raise cause from None
        return positions


class Appending:
    def __init__(self, appends: Appends) -> None:
        self._appends = appends
        self._begun = False

    def _begin(self) -> None:
        if self._begun:
            raise Invalid("a transaction serves for one block; begin another")
        self._begun, self._appends.ended = True, False

    @property
    def positions(self) -> list[int]:
        """Once it has committed: each record's, in the order in which they were given."""
        return self._appends.positions

    def commit_within(self, seconds: float) -> None:
        """A commit that takes longer is aborted. Readers wait no longer for a client that dies in it."""
        self._appends.timeout = as_commit_seconds(seconds)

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
    ) -> "Done":
        """With asyncio it may be awaited, like every other append, but it never has to wait."""
        self._appends.add(topic, value, key, headers, partition, expect_offset, timestamp)
        return _DONE

    def append_many(
        self,
        topic: str,
        values: Iterable[Data | None],
        keys: Iterable[Data | None] | None = None,
        *,
        partition: int | None = None,
    ) -> "Done":
        self._appends.add_many(topic, values, keys, partition)
        return _DONE


class Transaction(Appending):
    """Leaving the `with` block commits. If the block raises, nothing is sent at all."""

    def __init__(self, appends: Appends, commit: Commit, run: Run) -> None:
        super().__init__(appends)
        self._commit = commit
        appends.ended = True  # until the block begins
        self._run = run

    def __enter__(self) -> Self:
        self._begin()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self._run(self._commit)
        self._appends.ended = True


class AsyncTransaction(Appending):
    """`Transaction` for `async with`."""

    def __init__(self, appends: Appends, commit: Commit) -> None:
        super().__init__(appends)
        self._commit = commit
        appends.ended = True  # until the block begins

    async def __aenter__(self) -> Self:
        self._begin()
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            await self._commit()
        self._appends.ended = True


class Done:
    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


_DONE = Done()
