"""Which transactions have been open for too long."""

import asyncio

from plait.log.state import State
from plait.wire.messages import TransactionId


class Timeouts:
    """Each is timed from the first look that finds it, so no server's wall clock can cut one short."""

    def __init__(self, state: State, judge: int | None) -> None:
        self._state = state
        self._judge = judge
        self._deadlines: dict[TransactionId, float] = {}

    def overdue(self) -> list[TransactionId]:
        now, known = asyncio.get_running_loop().time(), self._deadlines
        self._deadlines = {
            found.id: known.get(found.id, now + found.timeout_ms / 1000)
            for found in self._state.transactions.values()
            if found.judge == self._judge
        }
        return [transaction for transaction, deadline in self._deadlines.items() if deadline <= now]
