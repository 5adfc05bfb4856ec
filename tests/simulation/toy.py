"""A toy machine, which keeps a list of the tokens that it is given, and work for it."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import msgpack

from plait.client.transaction import Verdict
from plait.errors import Invalid, Unavailable
from plait.machines.service import Service
from plait.wire.messages import Call, Reply, TransactionId
from tests.simulation import topics
from tests.simulation.client import Client
from tests.simulation.history import NEVER, Write, require
from tests.simulation.work import Actor, Work

NAME = "toy"
REFUSED, BUGGY = -1, -2  # tokens


class ToyCall(Call[Reply]):
    pass


class Add(ToyCall[int]):
    """The reply is the token's place in the list. With a transaction, it commits that too."""

    token: int
    transaction: TransactionId | None = None


class Get(ToyCall[list[int]]):
    pass


class Toy:
    def __init__(self) -> None:
        self.tokens: list[int] = []

    def apply(self, command: Add, step) -> int:
        if command.token == REFUSED:
            raise Invalid("not this one")
        if command.token == BUGGY:
            raise ZeroDivisionError
        if command.transaction:
            if not step.transaction:
                raise Unavailable("the transaction has ended")
            step.decide(commit=True)
        self.tokens.append(command.token)
        return len(self.tokens) - 1

    def abandon(self, transaction, step) -> None:
        pass

    def snapshot(self) -> list[bytes]:
        return [msgpack.encode(self.tokens[at : at + 10]) for at in range(0, len(self.tokens), 10)]

    def restore(self, part: memoryview) -> None:
        self.tokens += msgpack.decode(part)


class ToyService(Service):
    CALLS = ToyCall

    def __init__(self, log, runtime, topic) -> None:
        self.machine = Toy()
        super().__init__(log, runtime, topic, self.machine, Add)

    async def answer(self, call: Any, once, cargo=None) -> object:
        if isinstance(call, Get):
            await self.host.fresh()
            return list(self.machine.tokens)
        if call.transaction:
            await self.host.log.order.reach(call.transaction.cut)
        place = await self.host.submit(call, once, call.transaction, cargo)
        if call.transaction and place is not None:
            await self.settle(call.transaction)
        return place

    decide = answer

    async def settle(self, transaction: TransactionId) -> None:
        with suppress(Unavailable):  # the command has had its effect, and the judge goes on by itself
            await self.judge.settle(transaction)

    async def keep_time(self) -> None:
        await asyncio.Event().wait()


def toy_of(client: Client):
    return client.log._live().machine(NAME)


@dataclass
class Adding:
    began: float
    ended: float = NEVER
    place: int | None = None
    refused: bool = False
    writes: tuple[Write, ...] = ()


class ToyWork(Work):
    """Commands take effect once, reads are fresh, and a transaction commits just if its command counts."""

    def __init__(self, world, *, calm: bool) -> None:
        super().__init__(world, calm=calm)
        self.addings: list[Adding] = []  # by token
        self.reads: list[tuple[float, list[int]]] = []  # when each began, and what it gave

    def cast(self, clients: int) -> list[Actor]:
        return [Player(self) for _ in range(clients)]

    async def add(self, client: Client, written: Sequence[str] = ()) -> None:
        token, toy = len(self.addings), toy_of(client)
        self.addings.append(adding := Adding(self.world.now))

        def done(place: int) -> None:
            adding.place, adding.ended = place, self.world.now

        if written:  # what became of its writes is checked, and that its command went the same way
            adding.writes = tuple(client.begin_together([(topic, None, None) for topic in written]))
            await client.commit(adding.writes, Verdict(toy, partial(Add, token), done))
            return
        try:
            done(await toy.command(Add(token)))
        except Unavailable:
            adding.refused = True
            raise

    async def get(self, client: Client) -> list[int]:
        began = self.world.now
        self.reads.append((began, tokens := await toy_of(client).ask(Get())))
        return tokens

    async def conclude(self, client: Client) -> None:
        stored = {record.value for record in (await client.read(*topics.KEPT, position=0)).records}
        final = await self.get(client)
        require(len(set(final)) == len(final), "a command took effect twice", Counter(final).most_common(1))
        for token, adding in enumerate(self.addings):
            require(not (adding.refused and token in final), "a refused command took effect", adding)
            if adding.place is not None:
                require(final[adding.place : adding.place + 1] == [token], "a command was lost", adding)
            for write in adding.writes:
                together = (write.value in stored) == (token in final)
                require(together, "a transaction and its command parted ways", adding)
        for began, tokens in self.reads:
            require(tokens == final[: len(tokens)], "a read gave a state that never was", tokens)
            known = max((a.place + 1 for a in self.addings if a.ended < began), default=0)
            require(len(tokens) >= known, "a read of a machine was stale", began, len(tokens), known)


class Player(Actor):
    async def act(self) -> None:
        work, client = self._work, self._client
        calls = [lambda: work.add(client), lambda: work.add(client), self._be_refused]
        await asyncio.gather(
            self._repeat(calls, 0.1),
            self._repeat([*calls, *(partial(work.add, client, topics.KEPT[n:]) for n in (0, -1))], 0.1),
            self._repeat([lambda: work.get(client)], 0.2),
            self._repeat([self._reshard], 2),
        )

    async def _be_refused(self) -> None:
        with suppress(Invalid):
            require(False, "a refusal was lost", await toy_of(self._client).command(Add(REFUSED)))
