"""Calls to a machine, wherever its home is."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, TypeVar

from msgspec import Raw, msgpack

from plait.client.servers import Servers
from plait.errors import Error, Invalid, OutcomeUnknown, UnknownProducer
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
        reply, _ = await self._once(call, lambda command: command, waits)
        return _decoded(call, reply)

    async def command_with(
        self, batch: m.OutgoingBatch, call: m.Call[m.Reply]
    ) -> tuple[m.Reply, m.Stored] | None:
        """A transaction's verdict, in one cut with its only batch. None means that neither was stored."""
        decided, repeated = await self._once(call, partial(m.AppendAndDecide, batch))
        if decided is None and repeated:
            raise OutcomeUnknown("the change was sent, and may or may not be made: its repeat was refused")
        return (_decoded(call, decided.reply), decided.stored) if decided else None

    async def abort(self, transaction: m.TransactionId) -> None:
        """One that this machine judges, unless it has decided already."""
        channel = self._channel or await self._connect()
        await channel.call(m.Abort(self.name, transaction))

    async def _once(
        self, call: m.Call[Any], request: Callable[[m.CallMachine], m.Call[T]], waits: float = 0
    ) -> tuple[T, bool]:
        """The reply, and whether an earlier attempt may have had any effect."""
        channel, body, again = self._channel or await self._connect(), encoded(call), False
        while True:
            sequence = next(self._sequences)
            self._open[sequence] = None
            once = m.Once(self._client, sequence, next(iter(self._open)), self._since)
            doubts: list[object] = []
            try:
                command = request(m.CallMachine(self.name, body, once))
                reply = await channel.call(command, changes=True, waits=waits, doubts=doubts)
                return reply, again or bool(doubts)
            except UnknownProducer as error:
                if doubts:
                    raise OutcomeUnknown(
                        f"the change was sent, and may or may not be made: {error}"
                    ) from None
            finally:
                del self._open[sequence]
            again = True
            await self._find()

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
