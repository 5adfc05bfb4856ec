"""Reads the committed records of the cluster that is copied."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from plait.cli.mirroring.batches import Batch, unpack
from plait.cli.mirroring.brokers import Brokers, Place, by_topic
from plait.errors import Corrupt, Invalid
from plait.server.kafka.topic_settings import DEFAULTS, retention_of
from plait.wire.address import Address
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code
from plait.wire.topics import Compaction

FETCH_BYTES = 4 << 20
FETCH_WAIT_MS = 500
MAX_EXPANDED_FETCH_BYTES = 16 << 20  # what lies beyond is fetched again
EARLIEST, LATEST = -2, -1
NO_END = 1 << 63
_CONSUMER = -1  # a replica id
_COMMITTED = 1
_TOPIC = 2


class Piece(NamedTuple):
    """What a fetch brought of one partition. It may be only a gap."""

    place: Place
    batches: list[Batch]
    next_offset: int
    stable_offset: int


class OutOfRange(Exception):
    def __init__(self, place: Place) -> None:
        super().__init__(f"the source lacks the next offset of {place}")


class Source:
    def __init__(self, brokers: Brokers) -> None:
        self._brokers = brokers

    async def compaction_of(self, name: str) -> Compaction | None:
        resource = {"resource_type": _TOPIC, "resource_name": name, "configuration_keys": None}
        [result] = (await self._brokers.call(None, Api.DescribeConfigs, resources=[resource])).results
        self._brokers.check(result.error_code, f"tell the settings of {name!r}")
        settings = {s.name: s.value for s in result.configs if s.name in DEFAULTS and s.value is not None}
        return retention_of(settings).compaction

    async def offsets(self, led: dict[Address, list[Place]], which: int) -> dict[Place, int]:
        """The EARLIEST, or the LATEST below which every transaction has ended."""
        found = {}
        for leader, places in led.items():
            topics = [
                {"name": name, "partitions": [{"partition_index": i, "timestamp": which} for i in indexes]}
                for name, indexes in by_topic(places).items()
            ]
            reply = await self._brokers.call(
                leader, Api.ListOffsets, replica_id=_CONSUMER, isolation_level=_COMMITTED, topics=topics
            )
            for topic in reply.topics:
                for partition in topic.partitions:
                    place = Place(topic.name, partition.partition_index)
                    self._brokers.check(partition.error_code, f"tell the offsets of {place}")
                    found[place] = partition.offset
        return found

    async def fetch(self, leader: Address, offsets: dict[Place, int], ends: dict[Place, int]) -> list[Piece]:
        """The partitions that come first in `offsets` are served first."""
        topics = [
            {"topic": name, "partitions": _asking(name, indexes, offsets)}
            for name, indexes in by_topic(offsets).items()
        ]
        reply = await self._brokers.call(
            leader,
            Api.Fetch,
            replica_id=_CONSUMER,
            max_wait_ms=FETCH_WAIT_MS,
            min_bytes=1,
            max_bytes=FETCH_BYTES,
            isolation_level=_COMMITTED,
            topics=topics,
        )
        self._brokers.check(reply.error_code, "serve a fetch")
        pieces, room = [], MAX_EXPANDED_FETCH_BYTES
        for place, found in _parts(reply.responses):
            if found.error_code == Code.OFFSET_OUT_OF_RANGE:
                raise OutOfRange(place)
            self._brokers.check(found.error_code, f"read {place}")
            if not found.records:
                continue
            aborted = ((t.first_offset, t.producer_id) for t in found.aborted_transactions or ())
            try:
                unpacked = unpack(
                    memoryview(found.records), offsets[place], ends.get(place, NO_END), aborted, room
                )
            except (Corrupt, Invalid) as error:
                raise type(error)(f"cannot copy {place} beyond offset {offsets[place]}: {error}") from None
            room -= unpacked.expanded_bytes
            if unpacked.next_offset > offsets[place]:
                pieces.append(Piece(place, unpacked.batches, unpacked.next_offset, found.last_stable_offset))
        return pieces


def _asking(name: str, indexes: Sequence[int], offsets: dict[Place, int]) -> list[dict[str, int]]:
    return [
        {"partition": index, "fetch_offset": offsets[Place(name, index)], "partition_max_bytes": FETCH_BYTES}
        for index in indexes
    ]


def _parts(topics: Iterable[Any]) -> list[tuple[Place, Any]]:
    return [(Place(topic.topic, p.partition_index), p) for topic in topics for p in topic.partitions]
