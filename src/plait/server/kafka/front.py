"""The front for Kafka's calls: decodes each, and hands it to the part that answers it."""

from contextlib import suppress
from functools import partial

from plait.errors import Error, Invalid
from plait.log.log import Log
from plait.log.state import NO_SERVER
from plait.machines.coordinator.transactions import LateCall
from plait.machines.hosts import Hosts
from plait.runtime.seams import Runtime
from plait.server.access import kafka as access
from plait.server.access.gate import Gate
from plait.server.access.permit import Forbidden
from plait.server.connection import Connection
from plait.server.kafka import producing
from plait.server.kafka.brokers import Brokers, is_fresh
from plait.server.kafka.calls import Caller, Handlers
from plait.server.kafka.configs import Configs
from plait.server.kafka.fetching import Fetcher
from plait.server.kafka.groups import Groups
from plait.server.kafka.inspection import Inspection
from plait.server.kafka.membership import Membership
from plait.server.kafka.offsets import Offsets
from plait.server.kafka.sasl import Sasl
from plait.server.kafka.topics import Topics
from plait.server.kafka.transactions import Transactions
from plait.server.kafka.trimming import Trimming
from plait.wire.address import Address
from plait.wire.kafka import fetch, refusals, schemas
from plait.wire.kafka import messages as m
from plait.wire.kafka.apis import ADVERTISED, SERVED, Api
from plait.wire.kafka.codes import Code, Refusal

# Roughly what a reply takes: for each byte of its request, and in a listing for each partition of the log.
REPLY_BYTES_PER_REQUEST_BYTE = 4
SETTINGS_BYTES_PER_REQUEST_BYTE = 40
LISTED_PARTITION_BYTES = 64

# While etcd is away these go on from what the server knows, if it knows the cluster at all.
_SEE_THE_CATALOG = (
    Api.Metadata,
    Api.CreateTopics,
    Api.CreatePartitions,
    Api.DeleteTopics,
    Api.DescribeConfigs,
    Api.AlterConfigs,
    Api.IncrementalAlterConfigs,
    Api.DescribeCluster,
    Api.DescribeLogDirs,
)
_BEFORE_LOGIN = (Api.ApiVersions, Api.SaslHandshake, Api.SaslAuthenticate)
_WAIT_FOR_OTHERS = (Api.JoinGroup, Api.SyncGroup)
_RANGES = [m.ApiRange(api, versions[0], versions[-1]) for api, versions in ADVERTISED.items()]


class KafkaFront:
    def __init__(
        self, log: Log, hosts: Hosts, gate: Gate, runtime: Runtime, advertise: Address | None
    ) -> None:
        self._log = log
        self._state = log.state
        brokers = Brokers(log.state, advertise, runtime.now_ms)
        self._fetcher = Fetcher(log, brokers, runtime.random)
        self._handlers: Handlers = {
            Api.ApiVersions: _list_versions,
            **Sasl(gate).handlers,
            **Topics(log, brokers).handlers,
            **Configs(log, brokers).handlers,
            **Trimming(log, brokers).handlers,
            **Inspection(log, hosts, brokers).handlers,
            **Offsets(log, brokers).handlers,
            **Membership(hosts, brokers, runtime.random).handlers,
            **Groups(log.state, hosts).handlers,
            **Transactions(log, hosts, runtime.random).handlers,
        }

    def handle(
        self, connection: Connection, key: int, version: int, correlation: int, frame: memoryview
    ) -> None:
        if key not in _BEFORE_LOGIN:
            connection.permit()  # or else it is closed, as Kafka would
        if version not in SERVED.get(key, ()):
            run = partial(_refuse, connection, key, version, correlation, frame)
        elif key == Api.Produce:
            producing.serve(self._state, connection, version, correlation, frame)
            return
        elif key == Api.Fetch:
            run = partial(self._fetch, connection, version, correlation, frame)
        else:
            run = partial(self._serve, connection, Api(key), version, correlation, frame)
        connection.call(frame, run, exclusive=True)

    async def _fetch(self, connection: Connection, version: int, correlation: int, frame: memoryview) -> None:
        await self._fetcher.serve(connection, version, correlation, fetch.decode_request(version, frame))

    async def _serve(
        self, connection: Connection, api: Api, version: int, correlation: int, frame: memoryview
    ) -> None:
        room = REPLY_BYTES_PER_REQUEST_BYTE * len(frame)
        if api in (Api.Metadata, Api.DescribeLogDirs):
            room += LISTED_PARTITION_BYTES * len(self._state.partitions)
        elif api in (Api.DescribeConfigs, Api.CreateTopics):
            room += SETTINGS_BYTES_PER_REQUEST_BYTE * len(frame)
        if api in _SEE_THE_CATALOG and not await is_fresh(self._log) and self._state.sequencer == NO_SERVER:
            raise Invalid("this server has not joined its cluster yet")
        answer = partial(self._answer, connection, api, version, correlation, frame)
        if api in _WAIT_FOR_OTHERS:  # for minutes, and those others need room too
            reply = await answer()
        async with connection.room_to_reply(room):
            connection.send((reply if api in _WAIT_FOR_OTHERS else await answer(),))

    async def _answer(
        self, connection: Connection, api: Api, version: int, correlation: int, frame: memoryview
    ) -> bytes:
        request, client_id = schemas.decode_request(api, version, frame)
        try:
            if api not in _BEFORE_LOGIN:
                access.check(connection.permit(), self._state, api, request)
            reply = await self._handlers[api](request, Caller(connection, version, client_id))
            return schemas.encode_reply(api, version, correlation, reply)
        except Forbidden as why:
            if refusal := refusals.refusal(
                api, version, correlation, frame, Refusal(access.code_of(why), str(why))
            ):
                return refusal
            raise
        except LateCall:
            connection.close()  # unlogged, since a client that uses several connections meets this once
            raise Invalid(f"its {api.name} is older than its producer's open transaction") from None


async def _list_versions(request: m.ApiVersionsRequest, _: Caller) -> m.ApiVersionsReply:
    return m.ApiVersionsReply(Code.NONE, _RANGES)


async def _refuse(
    connection: Connection, key: int, version: int, correlation: int, frame: memoryview
) -> None:
    """Where no reply can say so, the connection is closed, which is all that Kafka ever does."""
    if key == Api.ApiVersions:  # a newer client is told in version 0, which all can read, what to use
        offer = m.ApiVersionsReply(Code.UNSUPPORTED_VERSION, _RANGES)
        connection.send((schemas.encode_reply(Api.ApiVersions, 0, correlation, offer),))
        return
    if versions := SERVED.get(key):
        what = f"{Api(key).name} v{version}; Plait serves v{versions[0]} to v{versions[-1]}"
    else:
        what = f"a Kafka request with API key {key}, which Plait does not serve"
    async with connection.room_to_reply(REPLY_BYTES_PER_REQUEST_BYTE * len(frame)):
        with suppress(Error):
            why = Refusal(Code.UNSUPPORTED_VERSION, f"the client sent {what}")
            if reply := refusals.refusal(key, version, correlation, frame, why):
                connection.send((reply,))
                return
    raise Invalid(f"it sent {what}")
