"""The front for other servers' calls."""

from functools import partial
from typing import Any

from plait.cluster.member import Member
from plait.cluster.messages import PeerCall
from plait.errors import Error
from plait.log.log import Log
from plait.log.queries import Query
from plait.server.connection import Connection
from plait.wire import native
from plait.wire.messages import Call

FAMILIES: dict[int, type[Call[Any]]] = {PeerCall.API_KEY: PeerCall, Query.API_KEY: Query}


class PeerFront:
    def __init__(self, log: Log, member: Member) -> None:
        self._log = log
        self._member = member

    def handle(
        self, connection: Connection, key: int, version: int, correlation: int, frame: memoryview
    ) -> None:
        call = native.decode_request(version, frame, FAMILIES[key])
        if not self._member.hear(call):
            connection.call(frame, partial(self._serve, connection, correlation, call), exclusive=False)

    async def _serve(self, connection: Connection, correlation: int, call: Call[Any]) -> None:
        # A query takes no share of the memory for replies: the read that it serves already holds one on
        # its own server, and two servers that waited for each other's would wait for ever.
        try:
            answer = await (self._log.answer(call) if isinstance(call, Query) else self._member.answer(call))
        except Error as refusal:
            answer = refusal
        connection.send((native.encode_reply(correlation, answer),))
