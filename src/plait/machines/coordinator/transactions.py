"""A Kafka producer's transactions, from its first call to its last."""

from contextlib import suppress

from plait.errors import Conflict, Rejected
from plait.machines.coordinator import commands as c
from plait.machines.coordinator.writers import Writers
from plait.machines.host import Host
from plait.machines.judge import Judge
from plait.wire.kafka.codes import Code
from plait.wire.messages import MAX_TRANSACTION_TIMEOUT_MS, TransactionId


class Transactions:
    def __init__(self, host: Host, judge: Judge, writers: Writers) -> None:
        self._host = host
        self._judge = judge
        self._writers = writers
        self._log = host.log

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

    async def begin(self, writer: c.Writer) -> None:
        """See that the writer has a transaction open. It need not say which partitions that is for."""
        while True:
            try:
                timeout_ms = self._writers.check(writer).timeout_ms
            except Rejected:  # it ends the producer, so it must not rest on old state
                await self._host.fresh()
                timeout_ms = self._writers.check(writer).timeout_ms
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

    async def stage(self, writer: c.Writer, offsets: c.SetOffsets) -> None:
        await self._host.submit(c.StageOffsets(writer, offsets), transaction=await self._open(writer))

    async def end(self, writer: c.Writer, *, commit: bool) -> None:
        """With none open, it was empty or this is a retry: any other end would have fenced the writer."""
        transaction = await self._open(writer)
        await self._host.submit(c.Decide(writer, commit), transaction=transaction)
        if transaction and await self._judge.settle(transaction) != commit:
            raise Rejected("the transaction has already ended the other way", Code.INVALID_TXN_STATE)

    def _undecided(self, writer: c.Writer) -> bool:
        found = self._log.state.transactions.get(writer.producer)
        return found is not None and found.id.epoch == writer.epoch and found.id not in self._host.verdicts

    async def _open(self, writer: c.Writer) -> TransactionId | None:
        if not self._undecided(writer):  # an earlier home may have begun it, in a cut still on its way here
            await self._host.fresh()
        found = self._log.state.transactions.get(writer.producer)
        ours = found and (found.id.epoch, found.judge) == (writer.epoch, self._host.topic.number)
        return found.id if found and ours else None
