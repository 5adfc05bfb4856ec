"""Carries the operations of all a client's tasks to one server, in one request at a time.

It has a connection of its own: the others move on when their server loses etcd, and this one need not.
"""

import asyncio
from collections import deque
from copy import copy
from dataclasses import dataclass

from msgspec import msgpack

from plait.available import messages as m
from plait.client.session import Session
from plait.errors import Denied, Error, NotNow, OutcomeUnknown, Unavailable, in_doubt
from plait.transport.channel import FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS, Channel, Closed
from plait.wire.address import Address
from plait.wire.messages import Failure, Ping, Pong

REQUEST_BYTES = 512 << 10
LAST_ATTEMPT_SECONDS = 2.0
IDLE_SECONDS = 0.5  # an idle connection is tried before it is trusted with a write that cannot be repeated

_encode = msgpack.Encoder().encode

Answer = tuple[m.Result, m.Results]


@dataclass(slots=True)
class _Parcel:
    operation: m.Operation
    size: int
    outcome: asyncio.Future[Answer | Error | None]  # None, if it is simply to be sent again
    sent: bool = False


def _changes(operation: m.Operation) -> bool:
    return isinstance(operation, m.Add | m.Insert | m.Put | m.Remove)


def _is_repeatable(operation: m.Operation) -> bool:
    """A first attempt may yet be made, out of reach. It must not count twice, or undo later writes."""
    if isinstance(operation, m.Put | m.Remove):
        return operation.replacing is not None
    return not isinstance(operation, m.Add)


def _outcome(result: m.Result | Failure | None, reply: m.Results) -> Answer | Error | None:
    if isinstance(result, Failure):
        return result.error()
    return None if result is None else (result, reply)


class Courier:
    def __init__(self, session: Session, name: str) -> None:
        options, self._servers = session.options, session.servers
        self._loop = asyncio.get_running_loop()
        self._channel = Channel(
            options.runtime, options.addresses, options.timeout, self._greet, credentials=options.credentials
        )
        self._parcels: deque[_Parcel] = deque()
        self._under_way: list[_Parcel] = []
        self._has_parcels = asyncio.Event()
        self._answered_at = 0.0
        self._servers.any.spawn(self._run()).add_done_callback(self._ended)

    async def call(self, operation: m.Operation) -> Answer:
        """Tries one server after another until the client's timeout."""
        size, delay = len(_encode(operation)), FIRST_RETRY_SECONDS
        timeout, doubt = self._channel.timeout, False
        # An attempt that the timeout cut short would turn a plain refusal into an unknown outcome.
        last_attempt = self._loop.time() + timeout - min(timeout / 4, LAST_ATTEMPT_SECONDS)
        parcel = cause = None
        try:
            async with asyncio.timeout(timeout):
                while not self._channel.closed:
                    self._parcels.append(parcel := _Parcel(operation, size, self._loop.create_future()))
                    self._has_parcels.set()
                    outcome, parcel = await parcel.outcome, None
                    if isinstance(outcome, tuple):
                        return outcome
                    if outcome is None:
                        continue
                    cause = outcome
                    if isinstance(outcome, OutcomeUnknown):
                        doubt, cause = True, Unavailable(str(outcome))
                        if not _is_repeatable(operation):
                            break
                    elif not isinstance(outcome, NotNow):
                        break
                    if self._loop.time() + delay > last_attempt:
                        break
                    await asyncio.sleep(delay)
                    delay = min(2 * delay, MAX_RETRY_SECONDS)
                else:
                    cause = Closed()
        except TimeoutError:
            doubt |= bool(parcel and parcel.sent)
            if cause is None or self._channel.unreachable:
                cause = self._channel.unavailable()
        if doubt and _changes(operation):
            raise in_doubt(cause)
        raise copy(cause) if not isinstance(cause, Closed) else cause

    async def _run(self) -> None:
        parcels, channel = self._parcels, self._channel
        while True:
            await self._has_parcels.wait()
            idle = self._loop.time() - self._answered_at > IDLE_SECONDS
            if not channel.link or (idle and not all(_is_repeatable(p.operation) for p in parcels)):
                await self._connect()
            while parcels and parcels[0].outcome.done():
                parcels.popleft()
            if parcels and channel.link:
                await self._deliver(self._take())
                await asyncio.sleep(0)  # the callers that have just been woken may join the next request
            if not parcels:
                self._has_parcels.clear()

    async def _connect(self) -> None:
        try:
            await self._channel.call(Ping())
        except Unavailable:
            pass
        except Denied as refusal:
            for parcel in self._parcels:
                if not parcel.outcome.done():
                    parcel.outcome.set_result(refusal)

    def _take(self) -> list[_Parcel]:
        taken, parcels = self._under_way, self._parcels
        size = keys = 0
        while parcels:
            size += parcels[0].size
            keys += m.weight(parcels[0].operation)
            if taken and (size > REQUEST_BYTES or keys > m.MAX_KEYS_PER_CALL):
                break
            if not (parcel := parcels.popleft()).outcome.done():
                parcel.sent = True
                taken.append(parcel)
        return taken

    async def _deliver(self, parcels: list[_Parcel]) -> None:
        channel, link = self._channel, self._channel.link
        outcomes: list[Answer | Error | None]
        try:
            reply = await channel.ask(m.Apply([parcel.operation for parcel in parcels]))
            outcomes = [_outcome(result, reply) for result in reply.results]
        except NotNow as silence:
            outcomes = [OutcomeUnknown(str(silence))] * len(parcels)
        except Error as refusal:
            outcomes = [refusal] * len(parcels)
        self._answered_at, self._under_way = self._loop.time(), []
        for parcel, outcome in zip(parcels, outcomes, strict=True):
            if not parcel.outcome.done():
                parcel.outcome.set_result(outcome)
            if isinstance(outcome, NotNow | OutcomeUnknown):
                channel.turn_away(link, str(outcome))

    def _greet(self, pong: Pong) -> str | None:
        if not (objection := self._servers.greet(pong)):
            self._channel.learn(map(Address.parse, pong.servers))
        return objection

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._channel.shut()
        for parcel in (*self._under_way, *self._parcels):
            if not parcel.outcome.done():
                parcel.outcome.set_result(
                    OutcomeUnknown("the client was closed") if parcel.sent else Closed()
                )
        if not task.cancelled():
            task.result()
