"""A Kafka producer's transactions, from its first call to its last."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from plait.errors import Conflict, Rejected
from plait.log.state import Transaction
from plait.log.transactions import not_added
from plait.machines.coordinator import commands as c
from plait.machines.coordinator.writers import MAX_WRITERS, Writers
from plait.machines.host import Host
from plait.machines.judge import Judge
from plait.ordering.changes import AddPartitions
from plait.wire.kafka.codes import Code
from plait.wire.messages import MAX_TRANSACTION_TIMEOUT_MS, TransactionId

PARTITIONS_PER_CHANGE = 2000  # with the longest names, it still fits a request to etcd
SHOWN_NAME_CHARACTERS = 100


class LateCall(Exception):
    """It came on a connection that its producer may have given up. That must be closed, unanswered."""


class Origin(Protocol):
    """The connection that a call came on."""

    number: int  # higher for a newer one

    def next_number(self) -> int:
        """One that no connection has reached yet."""


class Transactions:
    """Kafka's calls do not name their transaction, so a delayed one could be taken for part of the next.

    A producer goes on only after a retry on a newer connection. So a call counts if its connection is
    no older than the one that began the transaction, or else than this home's first sight of that.
    """

    def __init__(self, host: Host, judge: Judge, writers: Writers) -> None:
        self._host = host
        self._judge = judge
        self._writers = writers
        self._log = host.log
        # By producer: the oldest connection that counts, and the last transaction that this home has seen.
        self._oldest: dict[int, int] = {}
        self._seen: dict[int, TransactionId] = {}

    async def init(self, asker: c.Writer, timeout_ms: int) -> c.Writer:
        """A new epoch. What earlier ones left open has ended when this returns."""
        if not asker.name:
            raise Rejected("a transactional id may not be empty", Code.INVALID_REQUEST)
        if not 0 < timeout_ms <= MAX_TRANSACTION_TIMEOUT_MS:
            message = f"a transaction's timeout must be from 1 to {MAX_TRANSACTION_TIMEOUT_MS} ms"
            raise Rejected(message, Code.INVALID_TRANSACTION_TIMEOUT)
        spare = self._host.runtime.random.getrandbits(63)
        made: tuple[c.Writer, int] = await self._host.submit(c.InitWriter(asker, timeout_ms, spare))
        writer, earlier = made
        left = self._log.state.transactions.get(earlier)
        if left and self._began(writer, left) and left.id[:2] != (writer.producer, writer.epoch):
            await self._judge.abort(left.id)
        return writer

    async def begin(
        self, writer: c.Writer, origin: Origin, partitions: Sequence[tuple[str, int]] = ()
    ) -> None:
        """See that the writer has a transaction open, which may write to these partitions."""
        while True:
            try:
                timeout_ms = self._writers.check(writer).timeout_ms
            except Rejected:  # it ends the producer, so it must not rest on old state
                await self._host.fresh()
                timeout_ms = self._writers.check(writer).timeout_ms
            self._distrust_below(writer, origin.number)
            left, undecided = self._log.state.transactions.get(writer.producer), self._undecided(writer)
            if left and not self._began(writer, left):  # any reader can learn a producer's id
                await self._log.end(left.id, commit=False)
            elif undecided or not left:
                missing = list(not_added(self._log.state, left, partitions).values())
                if left:
                    self._meet(writer, left.id, origin)
                    if not missing:
                        return
                with suppress(Conflict):  # with a fenced epoch's, which came just before
                    await self._add(writer, timeout_ms, missing[:PARTITIONS_PER_CHANGE])
                    if len(missing) <= PARTITIONS_PER_CHANGE:
                        return
            elif left.id.epoch > writer.epoch:
                await self._host.fresh()
                self._writers.check(writer)
                raise Conflict("the producer has a transaction of an epoch that it was never given")
            else:
                await self._judge.abort(left.id)

    async def stage(self, writer: c.Writer, origin: Origin, offsets: c.SetOffsets) -> None:
        await self._host.submit(c.StageOffsets(writer, offsets), transaction=await self._open(writer, origin))

    async def end(self, writer: c.Writer, origin: Origin, *, commit: bool) -> None:
        """With none open, it was empty or this is a retry: any other end would have fenced the writer."""
        transaction = await self._open(writer, origin)
        await self._host.submit(c.Decide(writer, commit), transaction=transaction)
        if transaction and await self._judge.settle(transaction) != commit:
            raise Rejected("the transaction has already ended the other way", Code.INVALID_TXN_STATE)

    def _began(self, writer: c.Writer, transaction: Transaction) -> bool:
        unnamed = transaction.keys is None  # as format 1 stored them
        named = transaction.name == writer.name[:SHOWN_NAME_CHARACTERS]
        return transaction.judge == self._host.topic.number and (named or unnamed)

    def _undecided(self, writer: c.Writer) -> bool:
        found = self._log.state.transactions.get(writer.producer)
        return found is not None and found.id.epoch == writer.epoch and found.id not in self._host.verdicts

    async def _add(self, writer: c.Writer, timeout_ms: int, partitions: list[tuple[str, int]]) -> None:
        judge, name = self._host.topic.number, writer.name[:SHOWN_NAME_CHARACTERS]
        change = AddPartitions(
            writer.producer, writer.epoch, timeout_ms, judge, name=name, partitions=partitions
        )
        self._seen[writer.producer] = await self._log.add_partitions(change)

    def _distrust_below(self, writer: c.Writer, number: int) -> None:
        if len(self._oldest) > 2 * MAX_WRITERS:
            current = {state.current.producer for state in self._writers.all.values()}
            self._oldest = {p: oldest for p, oldest in self._oldest.items() if p in current}
            self._seen = {p: seen for p, seen in self._seen.items() if p in current}
        self._oldest[writer.producer] = max(number, self._oldest.get(writer.producer, 0))

    def _meet(self, writer: c.Writer, transaction: TransactionId, origin: Origin) -> None:
        """If another home began it, any connection that there is may hold a call from before."""
        if self._seen.get(writer.producer) != transaction:
            self._distrust_below(writer, origin.next_number())
            self._seen[writer.producer] = transaction

    async def _open(self, writer: c.Writer, origin: Origin) -> TransactionId | None:
        if not self._undecided(writer):  # an earlier home may have begun it, in a cut still on its way here
            await self._host.fresh()
        found = self._log.state.transactions.get(writer.producer)
        if not found or (found.id.epoch, found.judge) != (writer.epoch, self._host.topic.number):
            return None
        self._meet(writer, found.id, origin)
        if origin.number < self._oldest.get(writer.producer, 0):
            raise LateCall
        return found.id
