"""Calls to a cluster that speaks Kafka's protocol: aiokafka's connections, with kafka-python's messages."""

import asyncio
import ssl
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from types import SimpleNamespace
from typing import Any, NamedTuple

from aiokafka import conn, errors
from kafka.errors import for_code

from plait.errors import Denied, Error, Invalid, NotFound, Unavailable
from plait.runtime.seams import reason_of
from plait.wire.address import Address
from plait.wire.kafka import schemas
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code

CALL_TIMEOUT_MS = 15_000
CLIENT_ID = "plait-mirror"
# The versions whose fields the mirror knows. The source needs Kafka 1.0, and 2.8 for topic ids.
_VERSIONS = {
    Api.Metadata: range(4, 13),
    Api.ListOffsets: range(2, 6),
    Api.Fetch: range(4, 12),
    Api.DescribeConfigs: range(3),
    Api.FindCoordinator: range(1, 3),
    Api.InitProducerId: range(2),
    Api.AddPartitionsToTxn: range(3),
    Api.Produce: range(8, 9),
    Api.EndTxn: range(3),
}
_LOST = (errors.KafkaError, OSError, TimeoutError)
_TURNED_DOWN = (
    errors.SaslAuthenticationFailed,
    errors.UnsupportedSaslMechanismError,
    errors.IllegalSaslStateError,
    errors.IncompatibleBrokerVersion,
    ssl.SSLCertVerificationError,
)
_open: Any = conn.create_conn
_error_for: Any = for_code


@dataclass(frozen=True)
class Login:
    tls: ssl.SSLContext | None = None
    mechanism: str | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)


class Place(NamedTuple):
    topic: str
    partition: int

    def __str__(self) -> str:
        return f"partition {self.partition} of {self.topic!r}"


class Layout(NamedTuple):
    """A topic as Metadata tells it. An old broker gives no id, and a partition may have no leader."""

    id: str | None
    leaders: list[Address | None]


class Brokers:
    """A connection that breaks stays broken, so that its user checks afresh whom it is talking to."""

    def __init__(self, name: str, seeds: Sequence[Address], login: Login) -> None:
        self.name = name
        self._seeds = seeds
        self._login = login
        self._known: list[Address] = []
        self._first: Address | None = None
        self._connections: dict[tuple[Address, bool], Any] = {}
        self._connecting = asyncio.Lock()

    async def call(self, broker: Address | None, api: Api, **fields: object) -> Any:
        """None is any broker. A fetch has a connection of its own, since it waits."""
        broker = broker or await self._any()
        connection = await self._connect(broker, fetches=api is Api.Fetch)
        try:
            return await connection.send(_Call(api, fields))
        except _LOST as error:
            raise Unavailable(f"lost {self.name} at {broker}: {_reason(error)}") from None

    async def layouts(self, names: Sequence[str] | None) -> tuple[str, dict[str, Layout]]:
        """The cluster's id, and these topics or all."""
        topics = None if names is None else [{"name": name} for name in names]
        reply = await self.call(None, Api.Metadata, topics=topics, allow_auto_topic_creation=False)
        brokers = {broker.node_id: Address(broker.host, broker.port) for broker in reply.brokers}
        self._known = list(brokers.values())
        layouts = {}
        for topic in reply.topics:
            if topic.error_code == Code.UNKNOWN_TOPIC_OR_PARTITION:
                raise NotFound(f"{self.name} has no topic {topic.name!r}")
            self.check(topic.error_code, f"describe {topic.name!r}")
            leaders = {p.partition_index: brokers.get(p.leader_id) for p in topic.partitions}
            layouts[topic.name] = Layout(
                str(topic.topic_id) if topic.topic_id else None, [leaders[i] for i in sorted(leaders)]
            )
        return reply.cluster_id, layouts

    def by_leader(self, layouts: dict[str, Layout]) -> dict[Address, list[Place]]:
        led: dict[Address, list[Place]] = {}
        for name, layout in layouts.items():
            for index, leader in enumerate(layout.leaders):
                if leader is None:
                    raise Unavailable(f"{Place(name, index)} has no leader in {self.name}")
                led.setdefault(leader, []).append(Place(name, index))
        return led

    def check(self, code: int, doing: str) -> None:
        if code:
            lasting = not _error_for(code).retriable or code == Code.CORRUPT_MESSAGE
            raise (Error if lasting else Unavailable)(f"{self.name} could not {doing}: {name_of(code)}")

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._connections, self._first = {}, None

    async def _any(self) -> Address:
        failures = []
        for broker in dict.fromkeys([self._first] if self._first else [*self._seeds, *self._known]):
            try:
                await self._connect(broker, fetches=False)
            except Unavailable as error:
                failures.append(error)
            else:
                self._first = broker
                return broker
        raise failures[0]

    async def _connect(self, broker: Address, *, fetches: bool) -> Any:
        login = self._login
        async with self._connecting:
            if (broker, fetches) not in self._connections:
                try:
                    self._connections[broker, fetches] = await _open(
                        *broker,
                        client_id=CLIENT_ID,
                        request_timeout_ms=CALL_TIMEOUT_MS,
                        security_protocol=("SASL_" if login.user else "")
                        + ("SSL" if login.tls else "PLAINTEXT"),
                        ssl_context=login.tls,
                        sasl_mechanism=login.mechanism,
                        sasl_plain_username=login.user,
                        sasl_plain_password=login.password,
                    )
                except _TURNED_DOWN as error:
                    raise Denied(f"cannot log in to {self.name} at {broker}: {_reason(error)}") from None
                except _LOST as error:
                    raise Unavailable(f"cannot reach {self.name} at {broker}: {_reason(error)}") from None
            return self._connections[broker, fetches]


class _Call:
    """A request of kafka-python's, with the face that aiokafka's connection expects of its own."""

    def __init__(self, api: Api, fields: dict[str, object]) -> None:
        self._api = api
        self._fields = fields

    def prepare(self, offered: dict[int, tuple[int, int]]) -> "_Call":
        least, most = offered.get(self._api, (0, -1))
        self._version = min(most, _VERSIONS[self._api][-1])
        if self._version < max(least, _VERSIONS[self._api][0]):
            raise Invalid(f"the broker has no version of {self._api.name} that the mirror knows")
        self._request = schemas.build_request(self._api.name, self._version, self._fields)
        self._reply = schemas.reply_schema(self._api)
        self.RESPONSE_TYPE = SimpleNamespace(decode=lambda data: self._reply.decode(data, self._version))
        return self

    def build_request_header(self, correlation_id: int, client_id: str) -> SimpleNamespace:
        self._request.with_header(correlation_id, client_id)
        return SimpleNamespace(encode=bytes)  # `encode` includes it

    def encode(self) -> bytes:
        return bytes(self._request.encode(header=True))

    def parse_response_header(self, data: BytesIO) -> object:
        return self._reply.parse_header(data, self._version)


def name_of(code: int) -> str:
    return next((known.name for known in Code if known == code), None) or str(_error_for(code).message)


def _reason(error: Exception) -> str:
    if isinstance(error, errors.KafkaConnectionError | ConnectionResetError):
        return "the connection was closed"
    if isinstance(error, errors.UnsupportedSaslMechanismError):
        return "it does not offer that SASL mechanism"
    if isinstance(error, errors.IllegalSaslStateError | errors.IncompatibleBrokerVersion):
        return "it takes no SASL login at that port"
    return str(error) if isinstance(error, ssl.SSLError | errors.KafkaError) else reason_of(error)


def by_topic(places: Iterable[Place]) -> dict[str, list[int]]:
    indexes: dict[str, list[int]] = {}
    for place in places:
        indexes.setdefault(place.topic, []).append(place.partition)
    return indexes
