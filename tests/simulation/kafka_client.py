"""A small Kafka client for the simulated network. kafka-python's message classes are its codec."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from plait.wire.address import Address
from plait.wire.frames import FrameSplitter
from plait.wire.kafka.codes import Code
from tests.clients import raw
from tests.simulation.history import require
from tests.simulation.host import Host
from tests.simulation.world import World

REQUEST_SECONDS = 2.0
RETRY_SECONDS = 0.1
VERSIONS = {
    "Metadata": 7,
    "FindCoordinator": 2,
    "Produce": 8,
    "Fetch": 11,
    "OffsetFetch": 7,
    "JoinGroup": 5,
    "SyncGroup": 3,
    "Heartbeat": 3,
    "LeaveGroup": 1,
    "InitProducerId": 4,
    "AddPartitionsToTxn": 2,
    "AddOffsetsToTxn": 2,
    "TxnOffsetCommit": 3,
    "EndTxn": 2,
}
RETRIABLE = {
    *(Code.NOT_LEADER_OR_FOLLOWER, Code.UNKNOWN_TOPIC_OR_PARTITION, Code.NOT_ENOUGH_REPLICAS),
    *(Code.REQUEST_TIMED_OUT, Code.NOT_COORDINATOR, Code.COORDINATOR_NOT_AVAILABLE),
    *(Code.COORDINATOR_LOAD_IN_PROGRESS, Code.UNSTABLE_OFFSET_COMMIT),
}
# Where a reply has its codes, if not just at the top.
_PARTS = {
    "Produce": lambda reply: reply.responses[0].partition_responses,
    "Fetch": lambda reply: reply.responses[0].partitions,
    "OffsetFetch": lambda reply: [reply, *(p for topic in reply.topics for p in topic.partitions)],
    "TxnOffsetCommit": lambda reply: reply.topics[0].partitions,
}

Place = tuple[str, int]  # topic and partition


class Refused(Exception):
    """With a code that a client does not retry. `retried` tells whether an earlier attempt was made."""

    def __init__(self, name: str, code: Code, reply, *, retried: bool) -> None:
        super().__init__(f"{name} was refused with {code.name}")
        self.code, self.reply, self.retried = code, reply, retried


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._splitter = FrameSplitter()

    def connection_made(self, transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        for frame in self._splitter.feed(data):
            self.frames.put_nowait(bytes(frame))

    def connection_lost(self, error) -> None:
        self.frames.put_nowait(None)

    def pause_writing(self) -> None:
        pass

    resume_writing = pause_writing


class KafkaClient:
    """For one task. Each call is repeated, wherever its broker now is, until it has a final answer."""

    def __init__(self, world: World, host: Host) -> None:
        self._world = world
        self._host = host
        self._connections: dict[Address, _Connection] = {}
        self._homes: dict[Place | None, Address] = {}  # the leaders, and the coordinator

    async def coordinate(self, name: str, **fields):
        request = _request(name, **fields)
        return await self._insist(name, request, None, self._find_coordinator)

    async def produce(self, place: Place, batch: bytes, transactional_id: str) -> int:
        data = [(place[0], [(place[1], batch)])]
        request = _request("Produce", transactional_id=transactional_id, acks=-1, topic_data=data)
        reply = await self._insist("Produce", request, place, lambda: self._find_leader(place))
        return _PARTS["Produce"](reply)[0].base_offset

    async def fetch(self, place: Place, offset: int, wait_ms: int = 0) -> tuple[list, int]:
        """Committed records from the offset on, and where to go on."""
        size = self._host.random.choice([1, 500, 5000])
        request = raw.fetch_request(
            place[0], offset, partition_max_bytes=size, isolation_level=1, max_wait_ms=wait_ms
        )
        request.topics[0].partitions[0].partition = place[1]
        reply = await self._insist("Fetch", request, place, lambda: self._find_leader(place))
        batches = raw.batches_in(_PARTS["Fetch"](reply)[0].records or b"")
        records = [r for b in batches if not b.is_control_batch for r in b if r.offset >= offset]
        following = batches[-1].next_offset if batches else offset
        require(following > offset or not batches, "a fetch gave only what the consumer had", place, offset)
        return records, following

    def close(self) -> None:
        for connection in self._connections.values():
            connection.transport.abort()

    async def _insist(self, name: str, request, key: Place | None, find: Callable[[], Awaitable]):
        retried = False
        while True:
            if home := self._homes.pop(key, None) or await find():
                reply = await self._exchange(home, request)
                code = next(filter(None, _codes(name, reply)), Code.NONE) if reply is not None else None
                damaged = code == Code.CORRUPT_MESSAGE and self._world.damaged
                if code is not None and code not in RETRIABLE and not damaged:
                    self._homes[key] = home
                    if code:
                        raise Refused(name, Code(code), reply, retried=retried)
                    return reply
                retried = True
            await asyncio.sleep(RETRY_SECONDS)

    async def _find_coordinator(self) -> Address | None:
        reply = await self._ask_any(_request("FindCoordinator", key="any", key_type=0))
        return Address(reply.host, reply.port) if reply is not None and not reply.error_code else None

    async def _find_leader(self, place: Place) -> Address | None:
        reply = await self._ask_any(raw.metadata_request(place[0], version=VERSIONS["Metadata"]))
        if reply is None or reply.topics[0].error_code:
            return None
        leader = reply.topics[0].partitions[place[1]].leader_id
        return next((Address(b.host, b.port) for b in reply.brokers if b.node_id == leader), None)

    async def _ask_any(self, request):
        return await self._exchange(self._host.random.choice(self._world.servers).address, request)

    async def _exchange(self, address: Address, request):
        """The reply, or None."""
        connection, frame = self._connections.pop(address, None), None
        try:
            with suppress(OSError):
                async with asyncio.timeout(REQUEST_SECONDS):
                    if connection is None:
                        await self._host.connect(*address, new := _Connection())
                        connection = new
                    connection.transport.write(raw.framed(raw.encode(request)))
                    frame = await connection.frames.get()
        finally:
            if connection and frame is None:
                connection.transport.abort()
        if frame is None:
            return None
        self._connections[address] = connection
        kind = raw.CLASSES[request.name.replace("Request", "Response")]
        return kind.decode(frame, version=request.version, header=True)


def _request(name: str, **fields):
    return raw.CLASSES[f"{name}Request"](version=VERSIONS[name], **fields)


def _codes(name: str, reply) -> Iterator[int]:
    if name == "AddPartitionsToTxn":
        topics = reply.results_by_topic_v3_and_below
        return (p.partition_error_code for topic in topics for p in topic.results_by_partition)
    return (part.error_code for part in (_PARTS[name](reply) if name in _PARTS else [reply]))
