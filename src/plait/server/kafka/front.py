"""The front for Kafka's calls: decodes each, and hands it to the part that answers it."""

from functools import partial

from plait.errors import Invalid
from plait.log.log import Log
from plait.log.state import NO_SERVER
from plait.machines.hosts import Hosts
from plait.runtime.seams import Runtime
from plait.server.connection import Connection
from plait.server.kafka import producing
from plait.server.kafka.brokers import Brokers, is_fresh
from plait.server.kafka.calls import Caller, Handlers
from plait.server.kafka.fetching import Fetcher
from plait.server.kafka.groups import Groups
from plait.server.kafka.membership import Membership
from plait.server.kafka.offsets import Offsets
from plait.server.kafka.topics import Topics
from plait.server.kafka.transactions import Transactions
from plait.wire.address import Address
from plait.wire.kafka import fetch, schemas
from plait.wire.kafka import messages as m
from plait.wire.kafka.apis import ADVERTISED, SERVED, Api
from plait.wire.kafka.codes import Code

# Roughly what a reply takes: for each byte of its request, and in Metadata for each partition of the log.
REPLY_BYTES_PER_REQUEST_BYTE = 4
METADATA_PARTITION_BYTES = 64

# While etcd is away these go on from what the server knows, if it knows the cluster at all.
_SEE_THE_CATALOG = (Api.Metadata, Api.CreateTopics, Api.DeleteTopics)
_RANGES = [m.ApiRange(api, versions[0], versions[-1]) for api, versions in ADVERTISED.items()]


class KafkaFront:
    def __init__(self, log: Log, hosts: Hosts, runtime: Runtime, advertise: Address | None) -> None:
        self._log = log
        self._state = log.state
        brokers = Brokers(log.state, advertise)
        self._fetcher = Fetcher(log, brokers, runtime.random)
        self._handlers: Handlers = {
            Api.ApiVersions: _list_versions,
            **Topics(log, brokers).handlers,
            **Offsets(log, brokers).handlers,
            **Membership(hosts, brokers, runtime.random).handlers,
            **Groups(log.state, hosts).handlers,
            **Transactions(log, hosts, runtime.random).handlers,
        }

    def handle(
        self, connection: Connection, key: int, version: int, correlation: int, frame: memoryview
    ) -> None:
        if version not in SERVED.get(key, ()):
            if key != Api.ApiVersions:
                raise Invalid(_not_served(key, version))
            run = partial(_offer_versions, connection, correlation)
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
        if api is Api.Metadata:
            room += METADATA_PARTITION_BYTES * len(self._state.partitions)
        if api in _SEE_THE_CATALOG and not await is_fresh(self._log) and self._state.sequencer == NO_SERVER:
            raise Invalid("this server has not joined its cluster yet")
        async with connection.room_to_reply(room):
            request, client_id = schemas.decode_request(api, version, frame)
            reply = await self._handlers[api](request, Caller(connection, version, client_id))
            connection.send((schemas.encode_reply(api, version, correlation, reply),))


async def _list_versions(request: m.ApiVersionsRequest, _: Caller) -> m.ApiVersionsReply:
    return m.ApiVersionsReply(Code.NONE, _RANGES)


async def _offer_versions(connection: Connection, correlation: int) -> None:
    """A client that is newer than the server is told in version 0, which all can read, what to use."""
    reply = m.ApiVersionsReply(Code.UNSUPPORTED_VERSION, _RANGES)
    connection.send((schemas.encode_reply(Api.ApiVersions, 0, correlation, reply),))


def _not_served(key: int, version: int) -> str:
    if versions := SERVED.get(key):
        return f"it sent {Api(key).name} v{version}; Plait serves v{versions[0]} to v{versions[-1]}"
    return f"it sent a Kafka request with API key {key}, which Plait does not serve"
