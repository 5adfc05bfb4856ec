"""A transaction that is begun while its records are still being made. Until then it holds no reader up."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from plait.client.machines import Machine
from plait.client.session import Session
from plait.client.transaction import Begun, begin, reuse_producer
from plait.errors import Error
from plait.wire import objects as o

KEPT_FOR = 0.1  # of its timeout, so that a commit which takes it over has the rest


class _Spare(NamedTuple):
    seconds: float
    beginning: asyncio.Task[Begun]
    expiry: asyncio.TimerHandle


class Ahead:
    def __init__(self, session: Session, judge: Machine) -> None:
        self._session, self._judge = session, judge
        self._loop = asyncio.get_running_loop()
        self._spare: _Spare | None = None

    def begin(self, seconds: float) -> None:
        """Unless one is waiting already."""
        if self._spare is None:
            beginning = self._session.servers.any.spawn(begin(self._session, self._judge, seconds))
            self._spare = _Spare(seconds, beginning, self._loop.call_later(seconds * KEPT_FOR, self._expire))

    def take(self, seconds: float | None) -> asyncio.Task[Begun] | None:
        spare = self._spare
        if spare is None or spare.seconds != seconds or self._loop.time() >= spare.expiry.when():
            return None
        self._spare = None
        spare.expiry.cancel()
        return spare.beginning

    def _expire(self) -> None:
        assert self._spare
        self._session.servers.any.start(partial(self._end, self._spare.beginning))
        self._spare = None

    async def _end(self, beginning: asyncio.Task[Begun]) -> None:
        """By an empty commit, since every server would have to remember an abort."""
        with suppress(Error):  # or else its timeout ends it
            writer, transaction = await beginning
            await self._judge.command(o.Submit([o.Commit([], [])], None, transaction))
            reuse_producer(self._session, writer)
