"""A Kafka producer's transactions, from its first call to its last."""

from contextlib import suppress

from plait.errors import Conflict, Rejected
from plait.machines.coordinator import commands as c
from plait.machines.coordinator.writers import MAX_WRITERS, Writers
from plait.machines.host import Host
from plait.machines.judge import Judge
from plait.wire.kafka.codes import Code
from plait.wire.messages import MAX_TRANSACTION_TIMEOUT_MS, TransactionId


class LateCall(Exception):
    """It came on a connection that its producer may have given up. That must be closed, unanswered."""


class Transactions:
    """Kafka's calls do not name their transaction, so a delayed one could be taken for part of the next.

    A producer goes on only after a retry on a newer connection, so `origin` gives each call's, by age.
    """

    def __init__(self, host: Host, judge: Judge, writers: Writers) -> None:
        self._host = host
        self._judge = judge
        self._writers = writers
        self._log = host.log
        self._begun_on: dict[int, int] = {}  # by producer, the newest connection that has begun one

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
        if left and left.id[:2] != (writer.producer, writer.epoch):
            await self._judge.abort(left.id)
        return writer

    async def begin(self, writer: c.Writer, origin: int) -> None:
        """See that the writer has a transaction open. It need not say which partitions that is for."""
        while True:
            try:
                timeout_ms = self._writers.check(writer).timeout_ms
            except Rejected:  # it ends the producer, so it must not rest on old state
                await self._host.fresh()
                timeout_ms = self._writers.check(writer).timeout_ms
            self._note_origin(writer, origin)
            if self._undecided(writer):
                return
            if not (left := self._log.state.transactions.get(writer.producer)):
                with suppress(Conflict):  # with a fenced epoch's, which came just before
                    await self._log.begin(writer.producer, writer.epoch, timeout_ms, self._host.topic)
                    return
            elif left.id.epoch > writer.epoch:
                await self._host.fresh()
                self._writers.check(writer)
                raise Conflict("the producer has a transaction of an epoch that it was never given")
            else:
                await self._judge.abort(left.id)

    async def stage(self, writer: c.Writer, offsets: c.SetOffsets, origin: int) -> None:
        await self._host.submit(c.StageOffsets(writer, offsets), transaction=await self._open(writer, origin))

    async def end(self, writer: c.Writer, origin: int, *, commit: bool) -> None:
        """With none open, it was empty or this is a retry: any other end would have fenced the writer."""
        transaction = await self._open(writer, origin)
        await self._host.submit(c.Decide(writer, commit), transaction=transaction)
        if transaction and await self._judge.settle(transaction) != commit:
            raise Rejected("the transaction has already ended the other way", Code.INVALID_TXN_STATE)

    def _undecided(self, writer: c.Writer) -> bool:
        found = self._log.state.transactions.get(writer.producer)
        return found is not None and found.id.epoch == writer.epoch and found.id not in self._host.verdicts

    def _note_origin(self, writer: c.Writer, origin: int) -> None:
        if len(self._begun_on) > 2 * MAX_WRITERS:
            current = (state.current.producer for state in self._writers.all.values())
            self._begun_on = {producer: self._begun_on.get(producer, 0) for producer in current}
        self._begun_on[writer.producer] = max(origin, self._begun_on.get(writer.producer, 0))

    async def _open(self, writer: c.Writer, origin: int) -> TransactionId | None:
        if not self._undecided(writer):  # an earlier home may have begun it, in a cut still on its way here
            await self._host.fresh()
        found = self._log.state.transactions.get(writer.producer)
        ours = found and (found.id.epoch, found.judge) == (writer.epoch, self._host.topic.number)
        if ours and writer.producer not in self._begun_on:  # an earlier home began it, who knows how lately
            self._note_origin(writer, origin + 1)
        if ours and origin < self._begun_on[writer.producer]:
            raise LateCall
        return found.id if found and ours else None
