"""Turns a machine's verdicts into markers, and aborts its transactions that take too long.

A verdict is in the machine's log, so whichever server is its home goes on until the marker is in a cut.
"""

import asyncio
from contextlib import suppress

from plait.errors import Error
from plait.log import transactions
from plait.log.timeouts import Timeouts
from plait.machines.host import Host
from plait.wire.messages import TransactionId

LOOK_SECONDS = 0.25


class Judge:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._log = host.log
        self._timeouts = Timeouts(host.log.state, host.topic.number)

    async def abort(self, transaction: TransactionId) -> None:
        """Unless it has a verdict. Either way, it has ended when this returns."""
        await self._host.submit(None, transaction=transaction)
        await self.settle(transaction)

    async def settle(self, transaction: TransactionId) -> bool:
        """End a transaction that has its verdict, and return whether it is committed."""
        if not transactions.find(self._log.state, transaction):
            return transactions.outcome(self._log.state, transaction)
        return await self._log.end(transaction, commit=self._host.verdicts[transaction])

    async def run(self) -> None:
        host, state = self._host, self._log.state
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            overdue = self._timeouts.overdue()
            if host.loaded:
                work = [self._quietly(t, decided=True) for t in host.verdicts if transactions.find(state, t)]
                work += [self._quietly(t, decided=False) for t in overdue if t not in host.verdicts]
                await asyncio.gather(*work)

    async def _quietly(self, transaction: TransactionId, *, decided: bool) -> None:
        with suppress(Error):  # the next look tries again
            await (self.settle(transaction) if decided else self.abort(transaction))
