"""Everything that is known as of the last cut. Only applying a cut changes it."""

from operator import attrgetter

import msgspec
from msgspec import Struct, field

from plait.errors import NotFound
from plait.ordering.cut import Head
from plait.storage.index import PARTITION_BITS
from plait.wire.topics import Retention

_end_position: "attrgetter[int]" = attrgetter("end_position")


class Producer(Struct, array_like=True, gc=False):
    """An idempotent producer in one partition. `receipts` packs its last batches: see producers.py."""

    epoch: int
    next_sequence: int
    last_ms: int
    receipts: bytes


class Removal(Struct, array_like=True, frozen=True, gc=False):
    """Records at positions from `first` up to `below` were removed, the last of them by cut `cut`."""

    cut: int = 0
    first: int = 0
    below: int = 0

    def widened(self, other: "Removal") -> "Removal":
        first = min(self.first, other.first) if self.below else other.first
        return Removal(max(self.cut, other.cut), first, max(self.below, other.below))


class Partition(Struct, array_like=True, eq=False):
    key: int
    home: int
    leader_epoch: int = 0  # rises at every move
    start_offset: int = 0  # never above end_offset
    end_offset: int = 0
    start_bytes: int = 0
    end_bytes: int = 0
    first_position: int = 0  # of its first record ever
    end_position: int = 0  # just past its newest record
    peak_timestamp: int = -1
    removal: Removal = Removal()
    producers: dict[int, Producer] = {}

    @property
    def index(self) -> int:
        return self.key & ((1 << PARTITION_BITS) - 1)


class Topic(Struct, eq=False):
    name: str
    id: int  # random, and what clients name it by
    number: int  # never reused, and what files name it by
    retention: Retention
    partitions: list[Partition]
    removal: Removal = Removal()  # spans those of its partitions
    configured: int = 0  # the cut that made it, or last set its retention

    @property
    def end_position(self) -> int:
        return max(map(_end_position, self.partitions))

    def partition(self, index: int) -> Partition:
        if not 0 <= index < len(self.partitions):
            raise NotFound(f"topic {self.name!r} has partitions 0 to {len(self.partitions) - 1}, not {index}")
        return self.partitions[index]


class Shard(Struct, eq=False):
    id: int
    token: int
    length: int = 0  # ordered records
    partitions: int = 0  # that have their home here
    final_cut: int | None = None


class State(Struct, dict=True, eq=False):
    cluster_id: str
    head: Head = field(default_factory=Head)
    layout: int = 0  # the last cut that changed topics or homes
    shards: dict[int, Shard] = {}
    topics: dict[str, Topic] = {}
    topics_created: int = 0
    # By name, oldest first. The name "" stands for all that were too many to list.
    deleted_topics: dict[str, Removal] = {}
    last_removal_cut: int = 0
    # Every producer that has written at or above this position is still remembered.
    producers_known_from: int = 0

    def __post_init__(self) -> None:
        self.topics_by_id: dict[int, Topic] = {topic.id: topic for topic in self.topics.values()}
        self.topics_by_number: dict[int, Topic] = {topic.number: topic for topic in self.topics.values()}
        self.partitions: dict[int, Partition] = {
            partition.key: partition for topic in self.topics.values() for partition in topic.partitions
        }

    def topic(self, name_or_id: str | int) -> Topic:
        if isinstance(name_or_id, str):
            if topic := self.topics.get(name_or_id):
                return topic
            raise NotFound(f"there is no topic {name_or_id!r:.300}")
        if topic := self.topics_by_id.get(name_or_id):
            return topic
        raise NotFound("the topic has been deleted")

    def topic_of(self, key: int) -> Topic:
        return self.topics_by_number[key >> PARTITION_BITS]

    def open_shards(self) -> list[int]:
        return [shard.id for shard in self.shards.values() if shard.final_cut is None]

    def checkpoint(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def restore(cls, checkpoint: memoryview) -> "State":
        return msgspec.msgpack.decode(checkpoint, type=cls)
