"""One port, one framing: sends each request to the front that serves it."""

import struct
from functools import cached_property
from typing import TYPE_CHECKING

from plait.cluster.member import Member
from plait.errors import Corrupt
from plait.log.log import Log
from plait.machines.hosts import Hosts
from plait.runtime.seams import Runtime
from plait.server.connection import Connection
from plait.server.native import NativeFront
from plait.server.peer import FAMILIES, PeerFront
from plait.server.settings import Settings
from plait.wire.messages import Request

if TYPE_CHECKING:
    from plait.server.kafka.front import KafkaFront

_HEADER = struct.Struct(">hhi")  # key, version, correlation id


class Router:
    def __init__(
        self, log: Log, hosts: Hosts, member: Member | None, runtime: Runtime, settings: Settings
    ) -> None:
        self._log = log
        self._hosts = hosts
        self._runtime = runtime
        self._settings = settings
        self.address = settings.listen  # its port is known once the server listens
        self._native = NativeFront(log, hosts, lambda: str(settings.advertise or self.address))
        self._peers = member and PeerFront(log, member)

    def handle(self, connection: Connection, frame: memoryview) -> None:
        if len(frame) < _HEADER.size:
            raise Corrupt(f"a frame of {len(frame)} bytes is too short for a request")
        key, version, correlation = _HEADER.unpack_from(frame)
        if key == Request.API_KEY:
            self._native.handle(connection, version, correlation, frame)
        elif key in FAMILIES and self._peers:
            self._peers.handle(connection, key, version, correlation, frame)
        else:
            self._kafka.handle(connection, key, version, correlation, frame)

    @cached_property
    def _kafka(self) -> "KafkaFront":
        # Kafka's message classes take longer to import than the rest of the server takes to start.
        from plait.server.kafka.front import KafkaFront

        return KafkaFront(self._log, self._hosts, self._runtime, self._settings.advertise)
