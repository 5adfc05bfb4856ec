"""Runs one machine at its partition's home: logs commands, applies them once ordered, and then answers."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, NamedTuple

from msgspec import Raw

from plait.errors import Conflict, Corrupt, Error, Moved, NotNow, OutcomeUnknown
from plait.log import transactions
from plait.log.append import Outcome
from plait.log.archive import Wanted
from plait.log.intake import Offer
from plait.log.log import Log
from plait.log.state import NO_SERVER, Topic
from plait.log.watchers import DECISIONS, LAYOUT
from plait.machines import entries
from plait.machines.entries import Chunk, Command, Entry
from plait.machines.machine import Machine
from plait.machines.replay import Replay
from plait.ordering.changes import NewStart, TrimTopic
from plait.runtime.seams import Runtime
from plait.wire.batch import read_header
from plait.wire.messages import Once, TransactionId

ENTRY_BYTES = 1 << 20
LOAD_BYTES = 256 << 10  # read and applied in one turn of the event loop
MAX_QUEUED_COMMANDS = 100_000
# A snapshot is taken once the log since the last is this long, and longer than that snapshot.
SNAPSHOT_AFTER_BYTES = 1 << 20
PATIENCE_SECONDS = 2.0  # of a call, while the machine loads or its partition moves
RETRY_SECONDS = 0.1

logger = logging.getLogger("plait")


@dataclass(slots=True)
class Cargo:
    """A batch that shares a cut with a command. If it is refused, the command is dropped, and gives None."""

    offer: Offer
    outcome: Outcome | None = None


class _Queued(NamedTuple):
    body: Raw | None
    once: Once | None
    transaction: TransactionId | None
    result: asyncio.Future[Any]
    cargo: Cargo | None = None


class Host:
    """`applied` is called whenever the machine may have changed."""

    def __init__(self, log: Log, runtime: Runtime, topic: Topic, machine: Machine, commands: Any) -> None:
        self.log = log
        self.runtime = runtime
        self._state = log.state
        self._topic_number = topic.number
        self._key = topic.partitions[0].key
        self._commands = commands
        self._loop = asyncio.get_running_loop()
        self._replay = Replay(machine, topic.partitions[0].start_offset)
        self._queue: deque[_Queued] = deque()
        self._sent: list[_Queued] = []
        self._work = asyncio.Event()
        self._progress = asyncio.Event()
        self._trouble: Error = NotNow("the machine is still loading its state", "replicas")
        self._snapshot: tuple[Iterator[Chunk], NewStart] | None = None
        self._snapshot_from_bytes = topic.partitions[0].start_bytes
        self._doomed = [t.id for t in self._state.transactions.values() if not t.timeout_ms]
        self.loaded = False
        self.closed = False
        self.applied: Callable[[], object] = lambda: None

    @property
    def topic(self) -> Topic:
        return self._state.topics_by_number[self._topic_number]

    @property
    def verdicts(self) -> dict[TransactionId, bool]:
        return self._replay.verdicts

    def submit(
        self,
        command: object,
        once: Once | None = None,
        transaction: TransactionId | None = None,
        cargo: Cargo | None = None,
    ) -> asyncio.Future[Any]:
        """The command's result, once it is ordered and applied. Commands are applied in the order given."""
        self.check_open()
        if len(self._queue) >= MAX_QUEUED_COMMANDS:
            raise NotNow(f"the machine has {MAX_QUEUED_COMMANDS} commands waiting", "replicas")
        result: asyncio.Future[Any] = self._loop.create_future()
        body = None if command is None else entries.checked(command, self._commands)
        self._queue.append(_Queued(body, once, transaction, result, cargo))
        self._work.set()
        return result

    async def submit_each(self, commands: Sequence[object]) -> list[Any]:
        """The result of each, or its Error."""

        async def result_of(command: object) -> object:
            return await self.submit(command)

        return await asyncio.gather(*map(result_of, commands), return_exceptions=True)

    def tell(self, command: object) -> None:
        """For a timer's command, which the timer gives again if it fails."""
        with suppress(Error):
            self.submit(command).cancel()

    async def ready(self) -> None:
        """Return once the state is loaded. It may lack what another home has applied since."""
        if not self.loaded or self.closed:
            await self._until(lambda: self.loaded)

    async def fresh(self) -> None:
        """Return once the state includes every command that was answered before this call."""
        await self.log.order.fresh()
        if not (self.loaded and self._is_home()) or self.closed:
            await self._until(lambda: self.loaded and self._is_home())
        if self._replay.offset < (end := self._state.partitions[self._key].end.offset):
            await self._until(lambda: self._replay.offset >= end)

    def check_open(self) -> None:
        if self.closed:
            raise self._why_closed()

    def wake(self) -> None:
        self._work.set()

    async def run(self) -> None:
        """Until the partition has a home elsewhere, or this state is too old to be brought up to date."""
        try:
            while await self._stays():
                self._work.clear()
                try:
                    await self._catch_up()
                    if self._is_current() and (self._queue or self._snapshot):
                        await self._commit()
                    elif self._is_current():
                        await self._work.wait()
                except Error as error:
                    if isinstance(error, Corrupt) and str(error) != str(self._trouble):
                        logger.error("%s cannot go on: %s", self.topic.name, error)
                    self._trouble = copy(error)  # without its traceback, which would make a cycle
                    self._fail_queued(error)
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self.closed = True
            self.applied = lambda: None  # a cycle would keep the machine until the next full collection
            _resolve(self._sent, OutcomeUnknown("the server is stopping"))
            self._fail_queued(self._why_closed())
            self._progress.set()

    def _why_closed(self) -> Moved:
        if self._is_home():
            return Moved("the server is stopping, or is reloading the state that the call needs", "replicas")
        return Moved("the machine has moved to another server", "replicas")

    def _is_home(self) -> bool:
        return self._state.primary_of(self._state.partitions[self._key]) == self._state.me

    def _is_current(self) -> bool:
        return self._is_home() and self._replay.offset == self._state.partitions[self._key].end.offset

    async def _stays(self) -> bool:
        """Wait out a move, which may well end on this server."""
        state, began = self._state, self._loop.time()
        while state.primary_of(partition := state.partitions[self._key]) == NO_SERVER:
            problem = self.log.order.why_homeless(partition)
            self._trouble = Moved(problem.message, problem.layer)
            if self._loop.time() - began >= PATIENCE_SECONDS:
                self._fail_queued(self._trouble)
            await self.log.watchers.wait((LAYOUT,), PATIENCE_SECONDS / 4)
        self._progress.set()
        return self._is_home() and partition.start_offset <= self._replay.offset

    async def _until(self, condition: Callable[[], bool]) -> None:
        self._work.set()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not (self.closed or condition()):
                    self._progress.clear()
                    await self._progress.wait()
        except TimeoutError:
            raise copy(self._trouble) from None
        self.check_open()

    async def _catch_up(self) -> None:
        """Apply entries that others wrote, or whose fate was unknown."""
        replay, partition = self._replay, self._state.partitions[self._key]
        if replay.offset < partition.end.offset:
            self._snapshot = None
            wanted = Wanted(partition, replay.offset, partition.end.offset, LOAD_BYTES)
            [batches] = await self.log.archive.fetch([wanted], LOAD_BYTES)
            if isinstance(batches, Error):
                raise batches
            for batch in batches:
                header = read_header(batch)
                if (header.base_offset, header.count) != (replay.offset, 1):
                    raise Corrupt(f"the log of {self.topic.name} lacks its entry {replay.offset}")
                replay.feed(entries.from_batch(batch, self._commands))
            await asyncio.sleep(0 if batches else RETRY_SECONDS)
            self._changed()
        elif not self.loaded:
            if not replay.whole:
                raise Corrupt(f"the log of {self.topic.name} begins with an unfinished snapshot")
            self.loaded = True
            self._changed()

    async def _commit(self) -> None:
        state, replay, layout = self._state, self._replay, self._state.layout
        batch = entries.to_batch(entry := self._next_entry())
        # The expected offset makes it follow the very state that it was made from.
        outcome = await self._store(
            Offer(state.partitions[self._key], read_header(batch), batch, None, replay.offset)
        )
        sent, self._sent = self._sent, []
        if isinstance(outcome, Error):
            self._snapshot = None
            if isinstance(outcome, Conflict) or (isinstance(outcome, Moved) and state.layout != layout):
                _resolve(list(filter(_lost_its_cargo, sent)), None)
                self._queue.extendleft(filterfalse(_lost_its_cargo, reversed(sent)))
            else:
                _resolve(sent, outcome)
            return
        for queued, result in zip(sent, replay.feed(entries.from_batch(batch, self._commands)), strict=True):
            if queued.transaction:
                self._show_if_committed(queued.transaction)
            _resolve([queued], result)
        self._changed()
        if self._snapshot and entry.chunk and entry.chunk.last:
            start, self._snapshot = self._snapshot[1], None
            self._snapshot_from_bytes = start.bytes_before
            with suppress(Error):  # the next snapshot's trim covers this one's
                await self.log.order.propose(TrimTopic(self.topic.id, [start]))

    async def _store(self, entry: Offer) -> Outcome:
        cargoes = [queued.cargo for queued in self._sent if queued.cargo and queued.cargo.outcome is None]
        entry.dependent = bool(cargoes)
        stored: asyncio.Future[list[Outcome]] = self._loop.create_future()
        self.log.order.submit(
            [*(cargo.offer for cargo in cargoes), entry],
            lambda outcomes: None if stored.done() else stored.set_result(outcomes),
        )
        *carried, outcome = await stored
        for cargo, its_outcome in zip(cargoes, carried, strict=True):
            cargo.outcome = its_outcome
        return outcome

    def _show_if_committed(self, transaction: TransactionId) -> None:
        """Nothing can undo an ordered verdict, so readers here need not wait for its marker."""
        if self.verdicts.get(transaction) and transactions.find(self._state, transaction):
            self._state.decided.add(transaction)
            self.log.watchers.wake([DECISIONS])

    def _next_entry(self) -> Entry[Raw]:
        state, replay, queue, sent = self._state, self._replay, self._queue, self._sent
        if self._doomed:
            self._abort_doomed()
        size = 0
        while queue and size < ENTRY_BYTES:
            sent.append(queued := queue.popleft())
            size += len(queued.body or b"") + 100 + (len(queued.cargo.offer.data) if queued.cargo else 0)
        commands = [Command(body, once, self._if_judged_here(named)) for body, once, named, _, _ in sent]
        marked = [transaction for transaction in replay.verdicts if not transactions.find(state, transaction)]
        end = state.partitions[self._key].end
        logged = end.bytes - self._snapshot_from_bytes - replay.snapshot_bytes
        if not self._snapshot and logged >= max(SNAPSHOT_AFTER_BYTES, replay.snapshot_bytes):
            self._snapshot = replay.snapshot(), NewStart(0, end.offset, end.position, end.bytes)
        chunk = next(self._snapshot[0]) if self._snapshot else None
        return Entry(self.runtime.now_ms(), state.head.tail, commands, marked, chunk, state.restored_ms)

    def _abort_doomed(self) -> None:
        """Those that a restore found open, before any command can commit them."""
        self._doomed = [t for t in self._doomed if t not in self.verdicts and self._if_judged_here(t)]
        for transaction in self._doomed:
            self._queue.appendleft(_Queued(None, None, transaction, unheeded := self._loop.create_future()))
            unheeded.cancel()

    def _if_judged_here(self, transaction: TransactionId | None) -> TransactionId | None:
        found = transactions.find(self._state, transaction) if transaction else None
        return transaction if found and found.judge == self._topic_number else None

    def _changed(self) -> None:
        self._progress.set()
        if self.loaded:
            self.applied()

    def _fail_queued(self, error: Error) -> None:
        queued, self._queue = list(self._queue), deque()
        _resolve(queued, error)


def _lost_its_cargo(queued: _Queued) -> bool:
    return queued.cargo is not None and isinstance(queued.cargo.outcome, Error)


def _resolve(waiting: list[_Queued], result: object) -> None:
    for queued in waiting:
        if queued.result.done():
            continue
        if isinstance(result, Error):
            queued.result.set_exception(copy(result))  # or else a remembered one would gather tracebacks
        else:
            queued.result.set_result(result)
