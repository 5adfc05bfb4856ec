"""One port, one framing: sends each request to the front that serves it."""

import asyncio
import struct
import sys
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from plait.available.messages import ExchangeCall
from plait.available.service import Available
from plait.cluster.member import Member
from plait.errors import Corrupt, Denied
from plait.log.log import Log
from plait.machines.hosts import Hosts
from plait.runtime.seams import Runtime
from plait.runtime.workers import Workers
from plait.server.access.gate import Gate
from plait.server.available import AVAILABLE_FAMILIES, AvailableFront
from plait.server.backups import BackupFront
from plait.server.connection import Connection
from plait.server.native import NativeFront
from plait.server.peer import FAMILIES, PeerFront
from plait.server.settings import Settings
from plait.wire import native
from plait.wire.messages import Request

if TYPE_CHECKING:
    from plait.server.kafka.front import KafkaFront

_HEADER = struct.Struct(">hhi")  # key, version, correlation id
_FOR_MEMBERS = frozenset({*FAMILIES, ExchangeCall.API_KEY})
# Kafka's message classes take longer to import than the rest of the server takes to start.
_KAFKA_FRONT = "plait.server.kafka.front"


class Router:
    def __init__(
        self,
        log: Log,
        hosts: Hosts,
        available: Available,
        member: Member | None,
        gate: Gate,
        runtime: Runtime,
        settings: Settings,
    ) -> None:
        self._log = log
        self._hosts = hosts
        self._gate = gate
        self._runtime = runtime
        self._settings = settings
        self.address = settings.listen  # its port is known once the server listens
        self._native = NativeFront(
            log, hosts, gate, BackupFront(log, available), lambda: str(settings.advertise or self.address)
        )
        self._available = AvailableFront(available)
        self._peers = member and PeerFront(log, member)
        self._kafka: KafkaFront | None = None
        self._importing: asyncio.Future[object] | None = None

    def handle(self, connection: Connection, frame: memoryview) -> None:
        if len(frame) < _HEADER.size:
            raise Corrupt(f"a frame of {len(frame)} bytes is too short for a request")
        key, version, correlation = _HEADER.unpack_from(frame)
        if key == Request.API_KEY:
            self._native.handle(connection, version, correlation, frame)
        elif key in _FOR_MEMBERS and not connection.is_member:
            refusal = Denied("only the cluster's own servers may make this call")
            connection.close_after_reply(str(refusal))
            connection.send((native.encode_reply(correlation, refusal),))
        elif key in FAMILIES and self._peers:
            self._peers.handle(connection, key, version, correlation, frame)
        elif key in AVAILABLE_FAMILIES:
            self._available.handle(connection, key, version, correlation, frame)
        elif self._kafka:
            self._kafka.handle(connection, key, version, correlation, frame)
        else:  # the frame is weighed when it is handled again
            connection.call(frame[:0], partial(self._load_kafka, connection, frame), exclusive=True)

    async def _load_kafka(self, connection: Connection, frame: memoryview) -> None:
        """The import runs on a thread, so that the other clients are served meanwhile."""
        if self._importing is None and _KAFKA_FRONT not in sys.modules:
            importer = Workers(1, "plait-import")
            self._importing = importer.run(partial(import_module, _KAFKA_FRONT))
            self._importing.add_done_callback(lambda _: importer.close())
        if self._importing:
            await asyncio.shield(self._importing)
        from plait.server.kafka.front import KafkaFront

        self._kafka = self._kafka or KafkaFront(
            self._log, self._hosts, self._gate, self._runtime, self._settings.advertise
        )
        self.handle(connection, frame)
