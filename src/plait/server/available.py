"""The front for available objects and flake ids: clients' calls, and other servers'."""

from functools import partial
from typing import Any

from plait.available import messages as m
from plait.available.service import Available
from plait.errors import Error
from plait.server.access import native as access
from plait.server.connection import Connection
from plait.wire import native
from plait.wire.messages import Call

AVAILABLE_FAMILIES: dict[int, type[Call[Any]]] = {
    m.AvailableCall.API_KEY: m.AvailableCall,
    m.ExchangeCall.API_KEY: m.ExchangeCall,
}
REPLY_ROOM_BYTES = 4 << 20


class AvailableFront:
    def __init__(self, available: Available) -> None:
        self._available = available

    def handle(
        self, connection: Connection, key: int, version: int, correlation: int, frame: memoryview
    ) -> None:
        try:
            connection.permit()
            call = native.decode_request(version, frame, AVAILABLE_FAMILIES[key])
            connection.call(frame, partial(self._serve, connection, correlation, call), exclusive=False)
        except Error as refusal:
            _reply(connection, correlation, refusal)

    async def _serve(self, connection: Connection, correlation: int, call: Call[Any]) -> None:
        try:
            if isinstance(call, m.Apply):
                await self._apply(connection, correlation, call.operations)
            else:
                _reply(connection, correlation, await self._available.exchange.answer(call))
        except Error as refusal:
            _reply(connection, correlation, refusal)

    async def _apply(self, connection: Connection, correlation: int, asked: list[m.Operation]) -> None:
        permit = connection.permit()
        refusals = access.refusals_of(permit, asked)
        allowed = [operation for at, operation in enumerate(asked) if at not in refusals]
        outcomes = await self._available.write(allowed)
        async with connection.room_to_reply(REPLY_ROOM_BYTES):
            reply = await self._available.read(allowed, outcomes)
            _reply(connection, correlation, access.available_results(permit, reply, refusals))


def _reply(connection: Connection, correlation: int, answer: object) -> None:
    connection.send((native.encode_reply(correlation, answer),))
