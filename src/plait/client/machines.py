"""Calls to a machine, wherever its home is."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any, TypeVar

from msgspec import Raw, msgpack

from plait.client.servers import Servers
from plait.errors import Corrupt, Error, Invalid, UnknownProducer, in_doubt
from plait.runtime.seams import Runtime
from plait.transport.channel import Channel
from plait.wire import messages as m
from plait.wire import native
from plait.wire.address import Address

T = TypeVar("T")
_encode = msgpack.Encoder().encode


class Machine:
    def __init__(self, runtime: Runtime, servers: Servers, name: str) -> None:
        self.name = name
        self._servers = servers
        self._channel: Channel | None = None
        self._client = runtime.random.getrandbits(63)
        self._sequences = count()
        self._open: dict[int, None] = {}  # the commands without an outcome, oldest first
        self._since = 0

    async def ask(self, call: m.Call[m.Reply], *, waits: float = 0) -> m.Reply:
        """A call that is safe to repeat. `waits` is how many seconds the server may hold it on purpose."""
        channel = self._channel or await self._connect()
        return _decoded(call, await channel.call(m.CallMachine(self.name, encoded(call), None), waits=waits))

    async def command(self, call: m.Call[m.Reply], *, waits: float = 0) -> m.Reply:
        """A call that takes effect once, however often it must be sent."""
        return _outcome(call, await self._once(call, partial(self._send, waits=waits)))

    async def command_with(
        self, batch: m.OutgoingBatch, call: m.Call[m.Reply], append_again: Callable[[], Awaitable[object]]
    ) -> tuple[m.Reply, m.Stored | None] | None:
        """A transaction's verdict, in one cut with its only batch. None means that neither was stored.

        If the server declines a repeat, the two are repeated apart, and `append_again` sees to the batch.
        """
        attempts = count()

        async def send(command: m.CallMachine, doubts: list[object]) -> tuple[Raw, m.Stored | None] | None:
            again = next(attempts)  # the machine refused an earlier one, but its batch may be stored
            if decided := await self._send(m.AppendAndDecide(batch, command), doubts):
                return decided.reply, decided.stored
            if not (again or doubts):
                return None
            doubts.append(batch)
            try:
                await append_again()
            except Error as error:
                raise in_doubt(error) from None
            return await self._send(command, doubts), None

        sent = await self._once(call, send)
        return (_outcome(call, sent[0]), sent[1]) if sent else None

    async def abort(self, transaction: m.TransactionId) -> None:
        """One that this machine judges, unless it has decided already."""
        channel = self._channel or await self._connect()
        await channel.call(m.Abort(self.name, transaction))

    async def _once(
        self, call: m.Call[Any], send: Callable[[m.CallMachine, list[object]], Awaitable[T]]
    ) -> T:
        """`send` adds to its list for each attempt that may have taken effect unanswered."""
        body = encoded(call)
        if not self._channel:
            await self._connect()
        while True:
            sequence = next(self._sequences)
            self._open[sequence] = None
            once = m.Once(self._client, sequence, next(iter(self._open)), self._since)
            doubts: list[object] = []
            try:
                return await send(m.CallMachine(self.name, body, once), doubts)
            except UnknownProducer as error:
                if doubts:
                    raise in_doubt(error) from None
            finally:
                del self._open[sequence]
            await self._find()

    def _send(self, request: m.Call[T], doubts: list[object], waits: float = 0) -> Awaitable[T]:
        assert self._channel
        return self._channel.call(request, changes=True, waits=waits, doubts=doubts)

    async def _connect(self) -> Channel:
        """A channel of its own even to a single server, which may become one of a cluster."""
        await self._find()
        self._channel = self._channel or self._servers.following(self._locate)
        return self._channel

    async def _locate(self) -> Address:
        if home := await self._find():
            return Address.parse(home)
        if link := self._servers.any.link:
            return link.address
        raise self._servers.any.unavailable()

    async def _find(self) -> str:
        home = await self._servers.any.call(m.FindMachine(self.name))
        self._since = home.tail
        return home.server


def encoded(argument: object) -> Raw:
    try:
        return Raw(_encode(argument))
    except (OverflowError, TypeError, UnicodeError) as error:
        raise Invalid(f"an argument cannot be sent: {error}") from None


def _decoded(call: m.Call[m.Reply], reply: Raw) -> m.Reply:
    answer = native.decode_answer(call, reply)
    assert not isinstance(answer, Error)
    return answer


def _outcome(command: m.Call[m.Reply], reply: Raw) -> m.Reply:
    try:
        return _decoded(command, reply)
    except Corrupt as error:
        raise in_doubt(error) from None
